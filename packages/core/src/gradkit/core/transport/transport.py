"""Asynchronous all-reduce, reduce-scatter and all-gather over one set of ranks."""

import math
import os
import socket
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit import kernels
from gradkit.core.profiling import profiled
from gradkit.core.ranks.exchanges import fingerprint, gather_integers
from gradkit.core.ranks.neighbours import Neighbours
from gradkit.core.ranks.scheduling import has_spare_cores
from gradkit.core.ranks.team import Team
from gradkit.core.transport.algorithms import ALGORITHMS, check_algorithm, default_algorithm
from gradkit.core.transport.channel import Channel, open_channel
from gradkit.core.transport.lanes import Finished, InlineLane, Pending
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.memory import Scratch
from gradkit.core.transport.message import (
    ROW_ALIGNMENT,
    Bounds,
    Message,
    Residuals,
    Target,
    even_bounds,
    in_bytes,
)
from gradkit.core.transport.wires import WireLike, as_wire, identity_of
from gradkit.core.transport.wires.cast import CastWire
from gradkit.core.transport.wires.protocol import Wire, payload_bytes
from gradkit.kernels.internal import (
    FLOATS,
    ArgumentError,
    Compact,
    DtypeError,
    StateError,
    check_dense,
    check_device,
    check_mode,
    holds_own_elements,
    is_fake,
    overlap,
    untraced,
)

T = TypeVar("T")
# How many consecutive ranks each node has, or a label for each rank of the world.
Hosts = int | Sequence[Hashable]

# A job on this many bytes takes a CPU less time than handing it to another thread.
QUICK_BYTES = 4 << 20


class Transport:
    """Collectives that run in the background, in the order of the calls, on a communicator of their own.

    All ranks of `group` must construct it and make the same calls. Tensors are contiguous vectors on
    `device`, and are not to be touched until `wait()` on what the call returned. Sums are fp32 or wider.

    Args:
        dtype: That of the values to be reduced, or a wider one.
        wire: What travels in a reduction: None for `dtype`, a narrower dtype, or a `Wire`.
        algorithm: "native", "direct" or "two_level". None chooses by back end, wire and nodes.
        hosts: The number of ranks on each node, or a label for each rank of the world. None asks the ranks.

    Attributes:
        algorithm: The name of the one that was chosen.

    >>> values = torch.tensor([2.0, 4.0])
    >>> _ = Transport(None, "cpu", wire=torch.bfloat16).all_reduce(values, scale=0.5).wait()
    >>> values
    tensor([1., 2.])
    """

    @untraced
    def __init__(
        self,
        group: dist.ProcessGroup | Team | None,
        device: torch.device | str,
        *,
        dtype: torch.dtype = torch.float32,
        wire: WireLike = None,
        algorithm: str | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        check_device(torch.device(device))
        team = group if isinstance(group, Team) else Team.of(group)
        self._rank, self._ranks = team.index, team.size
        self._device, self._dtype = torch.empty(0, device=device).device, dtype
        if dtype not in FLOATS:
            raise DtypeError(f"dtype must be float64, float32, bfloat16 or float16, not {dtype!r}.")
        self.wire = as_wire(wire, dtype)
        check_algorithm(algorithm, self.wire)
        nodes = None if hosts is None else ranks_by_node(team, hosts)
        self.algorithm = algorithm or "direct"
        self._pack_scale = 1 / team.size if self.wire.divides_first else 1.0
        self._channel: Channel | None = None
        self._closed = False
        if team.size > 1:
            backend = team.backend(self._device)
            check_ranks_agree(team, self.wire, algorithm, nodes)
            nodes = nodes or ranks_by_node(team, None)
            sizes = list(map(len, nodes))
            self.algorithm = algorithm or default_algorithm(backend, self.wire, sizes)
            check_algorithm(algorithm, self.wire, sizes)
            self._channel = open_channel(team, self._device, owner=self)
            route = Route(team, nodes, self._channel, Scratch(self._device))
            self._algorithm = ALGORITHMS[self.algorithm].over(route)
            self._has_spare_cores = self._neighbours is not None and has_spare_cores(team.size)

    @untraced
    def all_reduce(
        self, tensor: Tensor, *, scale: float = 1.0, residuals: Residuals | None = None, squares: bool = True
    ) -> Pending[Tensor | None]:
        """Replaces `tensor` by the sum over the ranks times `scale`, bit-identical on all of them.

        `residuals` carries error feedback from one call on this tensor to the next. The result is the new sum
        of squares, if a kernel had it in passing. `squares=False` saves that work.
        """
        self._check(tensor)
        _check_reducible(tensor, self._dtype)
        _check_residuals(residuals)
        if self._ranks == 1 or not len(tensor):
            return self._without_peers(lambda: kernels.scale_(tensor, scale))
        quantum, ranks = math.lcm(self.wire.block, ROW_ALIGNMENT), self._ranks
        row_length = -(-len(tensor) // (quantum * ranks)) * quantum
        bounds = even_bounds(row_length, ranks)
        takes_uneven_rows = self._algorithm.link.takes_uneven_rows
        if bounds[-1] > len(tensor) and self._travels_as_is(tensor) and takes_uneven_rows:
            bounds = [min(bound, len(tensor)) for bound in bounds]  # a short last row saves a padded copy
        target = self._target(tensor, scale, squares)
        return self._start(
            "reduce", lambda: self._all_reduce(self._pack([tensor], bounds, residuals), target), [tensor]
        )

    @untraced
    def reduce_scatter(
        self,
        out: Tensor,
        tensor: Tensor,
        *,
        scale: float = 1.0,
        residuals: Residuals | None = None,
        squares: bool = True,
    ) -> Pending[Tensor | None]:
        """Cuts `tensor` into one row a rank, and sets `out` to the sum of this rank's row times `scale`."""
        self._check(out, tensor)
        _check_reducible(tensor, self._dtype)
        _check_reducible(out, torch.promote_types(self._dtype, torch.float32))
        _check_residuals(residuals)
        if overlap(out, tensor):
            raise ArgumentError("out shares memory with tensor. Give it memory of its own.")
        ranks = self._ranks
        if len(tensor) != ranks * len(out):
            raise ArgumentError(
                f"tensor has {len(tensor)} elements, but must have {ranks} times out's {len(out)}."
            )
        if ranks == 1 or not len(out):
            return self._without_peers(
                lambda: kernels.cast_scale_accumulate_(out, tensor, scale, overwrite=True)
            )
        padding = -len(out) % self.wire.block
        runs = list(tensor.view(ranks, -1)) if padding else [tensor]
        bounds, target = even_bounds(len(out) + padding, ranks), self._target(out, scale, squares)
        return self._start(
            "reduce",
            lambda: self._algorithm.reduce_scatter(self._pack(runs, bounds, residuals), target),
            [out, tensor],
        )

    @untraced
    def all_gather(self, tensor: Tensor, bounds: Bounds | None = None) -> Pending[None]:
        """Fills `tensor[bounds[r]:bounds[r + 1]]` from rank `r`, exactly. By default the rows are equal."""
        return self.prepare_gather(tensor, bounds)()

    @untraced
    def close(self) -> None:
        """Frees the staging memory and hands the communicator back, as dropping the last reference does."""
        self._closed = True
        if self._channel is not None:
            self._algorithm.close()
            # Its groups must not outlive the world, but jobs that are still queued need them.
            self._channel.after_jobs(partial(vars(self).pop, "_algorithm"))
            self._channel.release()
            self._channel = None

    # For gradkit's other packages.

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise StateError("This transport is closed, or has one rank and so no channel.")
        return self._channel

    @property
    def channels(self) -> set[Channel]:
        return {self._channel} if self._channel else set()

    def prepare_gather(self, tensor: Tensor, bounds: Bounds | None = None) -> Callable[[], Pending[None]]:
        """`all_gather` for a tensor that is gathered again and again: it is checked and cut only here."""
        self._check(tensor)
        length, ranks = len(tensor), self._ranks
        bounds = even_bounds(length // ranks, ranks) if bounds is None else bounds
        _check_bounds(bounds, length, ranks)
        gather, payload = None, tensor
        if ranks > 1 and length:
            with torch.inference_mode(False):  # or the lane's thread could not write to the views
                payload = tensor.view(torch.uint8)
                gather = self._algorithm.prepare_gather(payload, in_bytes(bounds, CastWire(tensor.dtype)))
        storage = tensor.untyped_storage()
        nbytes = storage.nbytes()

        def start() -> Pending[None]:
            self._check()
            if tensor.untyped_storage() is not storage or storage.nbytes() < nbytes:
                raise StateError("This tensor's memory was replaced or freed. Prepare its gather again.")
            return self._start("gather", gather, [payload]) if gather else Finished(None)

        return start

    def sums_in_place(self, out: Tensor) -> bool:
        """Whether a `send` that overwrites all of `out` packs straight into it, so that it must be free."""
        return self._algorithm.sums_in_place and self._travels_as_is(out)

    def send(
        self,
        pack: Callable[[Tensor, Wire, float], None],
        bounds: Bounds,
        out: Tensor,
        *,
        scatter: bool,
        scale: float = 1.0,
        overwrite: bool = True,
        residuals: Residuals | None = None,
        squares: bool = True,
    ) -> Pending[Tensor | None]:
        """Reduce-scatters or all-reduces into `out` what `pack(payload, wire, factor)` writes at once.

        That is `bounds[-1]` values times `factor`. It may first wait for an earlier payload's memory.
        """
        check_mode(out)  # or the payload would be fake, and pass the kernels' checks with fake gradients
        self._check()
        pack_scale, target = self._pack_scale, self._target(out, scale, squares, overwrite)
        if scale and not scatter and self.sums_in_place(out):
            # Ranks may differ in `overwrite`, so both ways send the same values, and neither gives squares.
            pack_scale, target = scale, Target(out, 1.0, overwrite, squares=False)
            if overwrite:
                whole = Message(out.view(torch.uint8), bounds, self.wire, residuals)
                with profiled("pack"):
                    pack(whole.payload, self.wire, pack_scale)
                return self._start("reduce", lambda: self._all_reduce(whole, target), [out])
        outbox, nbytes = self._algorithm.link.outbox, payload_bytes(self.wire, bounds[-1])
        with profiled("reduce"):
            memory = outbox.take(nbytes)
        message = Message(memory[:nbytes], bounds, self.wire, residuals)
        with profiled("pack"):
            pack(message.payload, self.wire, pack_scale)
        reduce = self._algorithm.reduce_scatter if scatter else self._all_reduce
        pending = self._start("reduce", lambda: reduce(message, target), [message.payload, out])
        outbox.sent(memory, pending)
        return pending

    def reclaim(self) -> None:
        """Waits for all that `send` has sent, and takes its memory back. Call it at the end of a step."""
        if self._channel is not None:
            self._algorithm.link.outbox.reclaim()

    @property
    def _neighbours(self) -> Neighbours | None:
        link = self._algorithm.link
        return link.neighbours if link.size == self._ranks else None

    def _start(self, name: str, job: Callable[[], T], tensors: list[Tensor]) -> Pending[T]:
        """On a device, the range holds the job's launches. A CPU's job may go on in another thread."""
        link = self._algorithm.link

        def whole_job() -> T:
            result = job()
            link.end_job()
            return result

        with profiled(name):
            if (neighbours := self._neighbours) is None:
                return self.channel.communicate(whole_job, tensors)
            may_run_here = not self._has_spare_cores or tensors[0].nbytes <= QUICK_BYTES
            return self.channel.communicate_among(neighbours, whole_job, may_run_here)

    def _without_peers(self, job: Callable[[], T]) -> Pending[T]:
        """An empty tensor counts too, since the ranks of another shard may have values in theirs."""
        for channel in self.channels:
            channel.operations += 1
        return InlineLane().submit(job)

    def _check(self, *tensors: Tensor) -> None:
        """Arguments are checked before a job starts, since a job that fails leaves the ranks out of step."""
        if self._closed:
            raise StateError("This transport is closed. Create a new one.")
        for tensor in tensors:
            is_plain = isinstance(tensor, Tensor) and (
                holds_own_elements(type(tensor)) or isinstance(tensor, Compact)
            )
            if not is_plain or tensor.layout is not torch.strided:
                kind = tensor.layout if type(tensor) is Tensor else type(tensor).__name__
                raise DtypeError(f"The transport takes plain, dense tensors, not {kind}.")
            if tensor.dim() != 1 or (len(tensor) and tensor.stride(0) != 1) or tensor.device != self._device:
                raise ArgumentError(
                    f"The transport takes contiguous vectors on {self._device}, not shape "
                    f"{tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}."
                )
            if tensor.is_conj() or tensor.is_neg():
                raise ArgumentError("The transport cannot send a lazy conjugate or negation. Clone it first.")
            check_dense("The tensor", tensor)
            check_mode(tensor)
            if self._ranks > 1 and is_fake(tensor):
                raise ArgumentError(
                    "A fake tensor has no values to send. To count costs, use the meta device."
                )

    def _travels_as_is(self, tensor: Tensor) -> bool:
        return (
            self.wire == CastWire(tensor.dtype) and self._pack_scale == 1 and not isinstance(tensor, Compact)
        )

    def _pack(self, runs: list[Tensor], bounds: Bounds, residuals: Residuals | None) -> Message:
        """A message with the runs at equal distances, and zeros between them."""
        wire = self.wire
        if self._travels_as_is(runs[0]) and len(runs[0]) == bounds[-1]:
            return Message(runs[0].view(torch.uint8), bounds, wire, residuals)
        payload = self._algorithm.link.room(payload_bytes(wire, bounds[-1]))
        message = Message(payload, bounds, wire, residuals)
        for index, (run, room) in enumerate(zip(runs, payload.view(len(runs), -1), strict=True)):
            used = payload_bytes(wire, len(run))
            message.pack(f"send {index}", room[:used], run, self._pack_scale)
            if used < len(room):
                room[used:].zero_()
        return message

    def _target(self, out: Tensor, scale: float, squares: bool, overwrite: bool = True) -> Target:
        return Target(out, float(scale) / self._pack_scale, overwrite, squares)

    def _all_reduce(self, message: Message, target: Target) -> Tensor | None:
        return self._algorithm.all_reduce(message, target, self._rank)


def ranks_by_node(team: Team, hosts: Hosts | None) -> list[list[int]]:
    """For each node, the places in `team` of its ranks. Without `hosts`, the ranks ask each other."""
    labels: Sequence[Hashable]
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if hosts is None:
        # torchrun's node number tells apart containers and network namespaces that share a name.
        ours = fingerprint((socket.gethostname(), os.environ.get("GROUP_RANK")))
        labels = [label for (label,) in gather_integers(team, [ours])]
    elif type(hosts) is int and hosts > 0:
        labels = [rank // hosts for rank in team.ranks]
    elif isinstance(hosts, Sequence) and not isinstance(hosts, str) and len(hosts) == world_size:
        labels = [hosts[rank] for rank in team.ranks]
    else:
        raise ArgumentError(
            f"hosts must be the number of ranks on each node, or one label for each of the "
            f"{world_size} ranks of the world, not {hosts!r}."
        )
    places: dict[Hashable, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    return list(places.values())


def check_ranks_agree(team: Team, wire: Wire, algorithm: str | None, nodes: list[list[int]] | None) -> None:
    """Messages of different lengths would hang, or make gloo abort the process."""
    settings = {"wire": identity_of(wire), "algorithm": algorithm, "hosts": nodes}
    everyone = gather_integers(team, [fingerprint(value) for value in settings.values()])
    for name, seen in zip(settings, zip(*everyone, strict=True), strict=True):
        other = next((rank for rank, value in zip(team.ranks, seen, strict=True) if value != seen[0]), None)
        if other is not None:
            raise ArgumentError(
                f"Ranks {team.ranks[0]} and {other} differ in `{name}`. Give all ranks the same."
            )


def _check_reducible(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype not in FLOATS:
        raise DtypeError(f"The transport reduces real floating-point tensors, not {tensor.dtype}.")
    if torch.promote_types(tensor.dtype, dtype) != dtype:
        raise DtypeError(
            f"This transport is for {dtype}, and would round {tensor.dtype}. Create one with that dtype."
        )


def _check_residuals(residuals: Residuals | None) -> None:
    if residuals is not None and not isinstance(residuals, Residuals):
        raise ArgumentError(f"residuals must be a Residuals() or None, not {type(residuals).__name__}.")


def _check_bounds(bounds: Bounds, length: int, ranks: int) -> None:
    rising = isinstance(bounds, range) or all(
        isinstance(stop, int) and start <= stop for start, stop in pairwise(bounds)
    )
    if len(bounds) != ranks + 1 or bounds[0] != 0 or bounds[-1] != length or not rising:
        raise ArgumentError(
            f"{length} elements do not make {ranks} such rows. Pad them, or pass {ranks + 1} integer bounds "
            f"that rise from 0 to {length}."
        )
