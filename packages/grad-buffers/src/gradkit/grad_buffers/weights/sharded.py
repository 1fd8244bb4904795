"""Sharded updates: each rank updates its row of the weights in place, and the rows are gathered."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradkit.core import StateError, Transport
from gradkit.core.internal import Pending, local_tensor, local_tensors, profiled, warn_caller
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.layout.weak import weakly
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.torch_private import is_being_compiled
from gradkit.grad_buffers.weights.forward_overlap import ForwardOverlap, Tripwire
from gradkit.kernels.internal import is_capturing

_OVERLAP_ENDS = (
    "Compiled code used a weight that was still being gathered, outside the module that holds it. A graph "
    "cannot wait, so from now on step() waits for all weights. To keep overlap_gather's effect, compile the "
    "modules of the model itself, or call buffers.wait_for_weights() before that code."
)


class FlatWeights:
    """One bucket's weights, moved into one flat tensor so that they are gathered with no copy."""

    def __init__(self, bucket: Bucket, transport: Transport, on_use: Callable[[], None]) -> None:
        self._members, first = bucket.members, bucket.members[0]
        self._flat = torch.zeros(bucket.plan.numel, dtype=first.dtype, device=first.device)
        self._addresses = [self._home(member).data_ptr() for member in bucket.members]
        row = self._flat[bucket.row.start : bucket.row.stop]
        self.shards = [bucket.shard_in(row, member) for member in bucket.members]
        self._start_gather = transport.prepare_gather(self._flat, bucket.plan.bounds)
        self._gather: Pending[Any] | None = None
        self.tripwire = Tripwire(on_use)

    @torch.no_grad()
    def adopt(self) -> None:
        """Moves in any weight that lives elsewhere, as after `parameter.data = ...`."""
        for member, local in self._strays():
            member.check_unchanged()  # or a later cast of the model would be undone
            # A new home each time, since share_memory_() moves the storage of the old one.
            local.data = self._home(member).copy_(local)

    @torch.no_grad()
    def isolate_strays(self) -> None:
        """Copies each weight that left its home, since it may now lie in another's."""
        for _, local in self._strays():
            local.data = local.clone()

    def gather(self) -> None:
        self._gather = self._start_gather()

    def wait(self) -> None:
        if self._gather is not None:
            with profiled("gather"):
                self._gather.wait()
            self._gather = None
            self.tripwire.disarm()

    def watch(self) -> None:
        """Until the gather is waited for, any use of a weight calls `on_use` first."""
        if self._gather is not None:
            self.tripwire.arm([member.parameter for member in self._members])

    def _strays(self) -> Iterator[tuple[Member, Tensor]]:
        for member, address in zip(self._members, self._addresses, strict=True):
            if (local := local_tensor(member.parameter)).data_ptr() != address:
                yield member, local

    def _home(self, member: Member) -> Tensor:
        offset = member.offset
        if self._flat.is_meta or not member.shape.numel():
            return member.view_in(self._flat, offset)
        # Its own storage over the same memory, so torch.save and safetensors see a weight, not a bucket.
        size = member.dtype.itemsize
        storage = self._flat.untyped_storage()[offset * size : (offset + member.shape.numel()) * size]
        return self._flat.new_empty(0).set_(storage, 0, member.shape, member.strides)


class ShardedWeights:
    """What an optimizer needs of the buffers to update only this rank's shard of each weight."""

    def __init__(self, reduction: Reduction) -> None:
        self._members, self._buckets, settings = reduction.members, reduction.buckets, reduction.settings
        self._transport, self._sharded = reduction.transport, settings.sharded
        self._addresses: list[int] = []  # of the weights' homes
        # For each bucket that is gathered, the mean length of a row.
        self.row_lengths = [b.plan.numel // settings.shard_team.size for b in self._buckets if self._sharded]
        self._flats: list[FlatWeights] = []
        self._overlap = None
        if settings.overlap_gather and settings.sharded:
            self._overlap = ForwardOverlap(self._members, weakref.WeakMethod(self.wait))
        self._overlaps = self._overlap is not None
        self._met_compiled_code = False

    def adopt(self) -> None:
        """Makes `shard` current. The first call moves the weights; without an optimizer they stay put."""
        self.wait()
        if not self._sharded or self._current_addresses() == self._addresses:
            return
        for flat in self._flats:
            flat.isolate_strays()
        for index, bucket in enumerate(self._buckets):
            if index == len(self._flats):  # only now, so that the weights never exist twice
                self._flats.append(FlatWeights(bucket, self._transport, partial(weakly(self._on_use), index)))
            self._flats[index].adopt()
        self._addresses = self._current_addresses()

    def shard(self, parameter: Tensor) -> Tensor:
        """The elements of a weight that this rank's shard of the gradient is for."""
        member = self._members.by_id[id(parameter)]
        return self._flats[member.bucket].shards[member.position]

    def gather(self, bucket: int) -> None:
        """Starts to gather a bucket whose shards have been updated."""
        self._flats[bucket].gather()

    def end_step(self) -> None:
        if self._overlap is None or not self._overlaps:
            self.wait()
        elif self._met_compiled_code:
            self._overlaps = False
            self.wait()
            if self._overlap.runs_eagerly:  # otherwise the model is one graph, and there was nothing to lose
                warn_caller(_OVERLAP_ENDS)
        else:
            for flat in self._flats:
                flat.watch()
            self._overlap.expect_forward()

    def wait(self, buckets: Sequence[int] | None = None) -> None:
        """Waits for the gathers of these buckets, or of all."""
        flats = self._flats
        if self._overlap is not None and self._overlaps and is_capturing():
            raise StateError(
                "A CUDA graph cannot leave a gather running for the next replay. Build the buffers without "
                "overlap_gather."
            )
        if flats and buckets is not None:
            flats = [flats[bucket] for bucket in buckets]
        for flat in flats:
            flat.wait()

    def remove_hooks(self) -> None:
        for flat in self._flats:
            flat.tripwire.disarm()
        if self._overlap is not None:
            self._overlap.remove_hooks()
            self._overlap = None

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, local_tensors(self._members.parameters)))

    def _on_use(self, bucket: int) -> None:
        """A weight is used that no hook has waited for."""
        if is_being_compiled():
            # That graph will not wait when it runs, and would be compiled again after every step.
            self._met_compiled_code = True
            self.wait()
        self._flats[bucket].wait()
