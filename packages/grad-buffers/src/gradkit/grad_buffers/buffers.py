"""The public face of the gradient buffers."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import (
    Axes,
    Hosts,
    MeshLike,
    Team,
    WireLike,
    as_mesh,
    as_wire,
    attach_layout,
    distinct_tensors,
)
from gradkit.grad_buffers.interop.ddp import answer_hook, take_over
from gradkit.grad_buffers.interop.pipeline import follow_schedule
from gradkit.grad_buffers.layout.members import (
    Chosen,
    Member,
    Members,
    Model,
    SharedSum,
    named_tensors,
    shared_sums_of,
)
from gradkit.grad_buffers.layout.settings import Settings, Split, reducing_axes
from gradkit.grad_buffers.layout.startup import all_or_none
from gradkit.grad_buffers.store import Buffers, buffers_among
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    backward_id,
    can_overlap_gather,
    check_buffers_can_work,
)
from gradkit.kernels.internal import untraced


class GradBuffers:
    """Accumulates a model's gradients in flat buffers, and reduces them while backward still runs.

    The result is the sum over microbatches, averaged over the reducing ranks, times `scale`. `.grad`
    stands for it, and means what it does under DDP. The buffers live as long as their parameters, or until
    `close()`.

    Args:
        model: A module, or its parameters (with names or without). Frozen ones cost nothing.
        mesh: By default the world, as one axis "dp".
        replicate: Axes to all-reduce over. The default on a mesh of one axis; `()` reduces over none.
        shard: Axes to reduce-scatter over, so that each rank keeps and updates only a shard.
        zero_stage: 1 keeps a full accumulator. 2 reduce-scatters every microbatch and keeps only the shard.
        split: "elements" cuts anywhere. "tensors" gives each parameter whole to one rank, for optimizers
            that need the matrix. A callable takes a parameter and returns one of the two.
        dtype: That of the accumulator and the result.
        wire: What travels: None for `dtype`, `torch.bfloat16`, `torch.float16`, `torch.int8`, or a `Wire`.
        average: False sums over the ranks instead.
        broadcast: Start every rank from the first one's weights and module buffers.
        bucket_bytes: The size of a bucket in `dtype`. A parameter is never cut between buckets.
        overlap: False sends nothing while backward runs.
        overlap_gather: Let the next forward start while updated weights are still being gathered. A torch
            operation on a weight waits for it. Before any other reader, call `wait_for_weights()`.
        algorithm, hosts: As for `gradkit.core.Transport`.
        broadcast_buffers: True starts a forward from the first rank's module buffers, as DDP does. False
            leaves them alone, at set-up too. None is True, but under a DDP its own flag counts.
        static_graph: Promises that every rank runs the same backward passes, and that every step uses the
            same parameters. The hosts then exchange nothing in a step, and a broken promise is an error.
        compact_sums: Keep the accumulator and the result in two bytes an element: fp16, with a power of two
            for each 64 neighbours. They still read and write as fp32.

    >>> model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    >>> buffers = GradBuffers(model)
    >>> for _ in range(1000):
    ...     model(torch.ones(1, dtype=torch.bfloat16)).backward()
    >>> buffers.full_grad(model.weight)
    tensor([[1000.]])
    """

    def __init__(
        self,
        model: Model,
        mesh: MeshLike | None = None,
        *,
        replicate: Axes | None = None,
        shard: Axes | None = None,
        zero_stage: int = 1,
        split: Split = "elements",
        dtype: torch.dtype = torch.float32,
        wire: WireLike = None,
        scale: float = 1.0,
        average: bool = True,
        broadcast: bool = True,
        bucket_bytes: int | None = None,
        overlap: bool = True,
        overlap_gather: bool = False,
        algorithm: str | None = None,
        hosts: Hosts | None = None,
        broadcast_buffers: bool | None = None,
        static_graph: bool = False,
        compact_sums: bool = False,
    ) -> None:
        check_buffers_can_work()
        mesh = as_mesh(mesh)
        replicate, shard = reducing_axes(mesh, replicate, shard)
        reducing, root = mesh.team(replicate + shard), model if isinstance(model, torch.nn.Module) else None
        sums: list[SharedSum] = []  # filled inside, since even listing the parameters can fail
        with all_or_none(reducing, sums):
            chosen = self._choose(named_tensors(model), reducing)
            sums += shared_sums_of(chosen.named.values(), reducing)
            if root is None and overlap_gather:
                raise ArgumentError(
                    "overlap_gather hooks into each module's forward. Pass the module itself."
                )
            if root is None and broadcast_buffers:
                raise ArgumentError("broadcast_buffers sends the module's buffers. Pass the module itself.")
            settings = Settings(
                mesh=mesh,
                replicate=replicate,
                shard=shard,
                zero_stage=zero_stage,
                split=split,
                dtype=dtype,
                wire=as_wire(wire, dtype),
                scale=float(scale),
                average=average,
                broadcast=broadcast,
                bucket_bytes=bucket_bytes,
                overlap=overlap,
                overlap_gather=overlap_gather and can_overlap_gather(),
                algorithm=algorithm,
                hosts=hosts,
                broadcast_buffers=broadcast_buffers,
                static_graph=bool(static_graph),
                compact_sums=bool(compact_sums),
            )
            members = Members(root, chosen, settings)
        self._store: Buffers | None = Buffers(members, settings, self)

    @untraced
    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside only accumulate. It saves traffic; ZeRO-2 has to ignore it."""
        return store_behind(self).no_sync()

    @untraced
    def add(
        self, parameters: Tensor | Iterable[Tensor], gradients: Tensor | Iterable[Tensor | None] | None
    ) -> None:
        """Accumulates gradients that no hook saw, such as those of `torch.autograd.grad`. None is skipped."""
        owners = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        values = [gradients] if gradients is None or isinstance(gradients, Tensor) else list(gradients)
        if len(owners) != len(values):
            raise ArgumentError(
                f"Got {len(owners)} parameters and {len(values)} gradients. Pass one for each."
            )
        store = store_behind(self)
        store.add([(store.members.find(p), g) for p, g in zip(owners, values, strict=True) if g is not None])

    @untraced
    def finish(self) -> None:
        """Completes the reduction. All ranks must call it; norms, clipping and the step do so themselves."""
        store_behind(self).finish()

    @untraced
    def zero(self) -> None:
        """Discards all gradients, even if some ranks have failed in this batch. All ranks must call it."""
        store_behind(self).zero()

    @untraced
    def discard(self, parameters: torch.nn.Module | Tensor | Iterable[Tensor]) -> None:
        """Drops these parameters' gradients, as `p.grad = None` does in torch. All ranks must call it.

        Unless they get new ones, norms leave them out and the optimizer leaves them alone.
        """
        store = store_behind(self)
        if backward_id() != NO_BACKWARD:
            raise StateError("discard() was called during backward. Call it before or after.")
        frozen, given = set(map(id, store.members.frozen.values())), distinct_tensors(parameters)
        store.discard(sorted(store.members.find(p).number for p in given if id(p) not in frozen))
        for table in store.tables_among(given):
            table.parameter.grad = None

    @untraced
    def local_grad(self, parameter: Tensor) -> Tensor:
        """This rank's shard of the finished gradient: a view that carries its layout.

        It has the parameter's shape where it is all of it. Otherwise it is a flat, possibly empty, run of
        the parameter's elements in memory order. A parameter that no rank used has zeros.
        """
        member = self._finished(parameter)
        view = member.shard.detach()  # the caller may do anything to it, such as assign to its `.data`
        attach_layout(view, member.shard_layout)
        return view

    @untraced
    @torch.no_grad()
    def full_grad(self, parameter: Tensor) -> Tensor:
        """A copy of the finished gradient, gathered from all shards. All ranks must call it.

        Of a tensor-parallel parameter, it is the gradient of this rank's slice.
        """
        store, member = store_behind(self), self._finished(parameter)
        if store.reduction.settings.sharded:
            full, gathering = store.reduction.gather(member, member.shard)
            gathering.wait()
        else:
            full = member.shard.clone()
        attach_layout(full, replace(member.shard_layout, cuts=member.layout.cuts))
        return full

    @untraced
    def wait_for_weights(self) -> None:
        """With `overlap_gather`, makes all weights safe to read and write."""
        store_behind(self).weights.wait()

    @untraced
    def close(self) -> None:
        """Discards the gradients, and releases the hooks and the memory. `.grad` then works as before."""
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _choose(self, named: dict[str, Tensor], reducing: Team) -> Chosen:
        """`compose` chooses otherwise."""
        return Chosen(named)

    def _finished(self, parameter: Tensor) -> Member:
        store = store_behind(self)
        member = store.members.find(parameter)
        store.finish(only_for=member)
        return member


def attach_schedule(schedule: Any) -> None:
    """Makes the gradient buffers of a pipeline schedule's stages follow it. Call it once, on every rank.

    The buffers then reduce once a `schedule.step()`, during each stage's last backward, and not in every one.

    Args:
        schedule: Any schedule of `torch.distributed.pipelining`. Its stages may have buffers of their own,
            share some, or have none.
    """
    follow_schedule(schedule, lambda parameters: [each.backward for each in buffers_among(parameters)])


def store_behind(buffers: GradBuffers) -> Buffers:
    if buffers._store is None:
        raise StateError("These buffers are closed. Build new ones.")
    return buffers._store


def reduce_for(ddp: Any, buffers: GradBuffers) -> None:
    """Until they close, the DDP keeps no gradients and sends none."""
    take_over(ddp, store_behind(buffers).backward)
    store_behind(buffers).before_forward.remove_if_needless()


def serve_ddp(buffers: Sequence[GradBuffers]) -> None:
    """From now on, only a backward pass that DDP would reduce communicates."""
    for each in buffers:
        store_behind(each).backward.is_hooked_into_ddp = True


def sync_in_place_of(bucket: Any, buffers: Sequence[GradBuffers]) -> Future[Tensor]:
    """The body of a communication hook of DDP's."""
    return answer_hook(bucket, [store_behind(each).backward for each in buffers])
