"""Sharded updates: each rank updates its row of the weights in place, and the rows are gathered."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import Transport
from gradkit.core.internal import Pending, local_tensor
from gradkit.grad_buffers.bucket import Bucket
from gradkit.grad_buffers.forward_overlap import ForwardOverlap
from gradkit.grad_buffers.members import Members
from gradkit.grad_buffers.settings import Settings


class FlatWeights:
    """One bucket's weights, moved into one flat tensor so that they are gathered with no copy."""

    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        self._bucket, self._transport = bucket, transport
        first = bucket.members[0]
        self._flat = torch.zeros(bucket.plan.numel, dtype=first.dtype, device=first.device)
        self._homes = [self._home(position) for position in range(len(bucket.members))]
        self._addresses = [home.data_ptr() for home in self._homes]
        row = self._flat[bucket.row.start : bucket.row.stop]
        self.parts = [bucket.own_part(row, position)[0] for position in range(len(bucket.members))]
        self._gather: Pending[Any] | None = None

    @torch.no_grad()
    def adopt(self) -> None:
        """Moves in any weight that lives elsewhere, as after `parameter.data = ...`."""
        self.wait()
        for member, home, address in zip(self._bucket.members, self._homes, self._addresses, strict=True):
            local = local_tensor(member.parameter)
            if local.data_ptr() != address:
                member.check_unchanged()  # or a later cast of the model would be undone
                home.copy_(local)
                local.data = home.detach()

    @torch.no_grad()
    def isolate_strays(self) -> None:
        """Copies each weight that left its home, since it may now lie in another's."""
        self.wait()
        for member, address in zip(self._bucket.members, self._addresses, strict=True):
            local = local_tensor(member.parameter)
            if local.data_ptr() != address:
                local.data = local.clone()

    def gather(self) -> None:
        self._gather = self._transport.all_gather(self._flat, self._bucket.plan.bounds)

    def wait(self) -> None:
        if self._gather is not None:
            self._gather.wait()
            self._gather = None

    def _home(self, position: int) -> Tensor:
        member, offset = self._bucket.members[position], self._bucket.plan.offsets[position]
        if self._flat.is_meta or not member.shape.numel():
            return member.view_in(self._flat, offset)
        # Its own storage over the same memory, so torch.save and safetensors see a weight, not a bucket.
        size = member.dtype.itemsize
        storage = self._flat.untyped_storage()[offset * size : (offset + member.shape.numel()) * size]
        return self._flat.new_empty(0).set_(storage, 0, member.shape, member.strides)


class ShardedWeights:
    """What an optimizer needs of the buffers to update only this rank's part of each weight."""

    def __init__(
        self, buckets: Sequence[Bucket], transport: Transport, members: Members, settings: Settings
    ) -> None:
        self._buckets, self._transport, self._sharded = buckets, transport, settings.sharded
        self._bucket_of = {id(m.parameter): index for index, b in enumerate(buckets) for m in b.members}
        self._flats: list[FlatWeights] = []
        self._overlap = None
        if settings.overlap_gather and settings.sharded:
            self._overlap = ForwardOverlap([module for _, module in members.modules], self.wait)

    def adopt(self) -> None:
        """Makes `part` current. The first call moves the weights; without an optimizer they stay put."""
        for flat in self._flats:
            flat.isolate_strays()
        if self._sharded and not self._flats:
            self._flats = [FlatWeights(bucket, self._transport) for bucket in self._buckets]
        for flat in self._flats:
            flat.adopt()

    def part(self, bucket: int, position: int) -> Tensor:
        """The elements of a weight that this rank's part of the gradient is for."""
        if self._sharded:
            return self._flats[bucket].parts[position]
        return local_tensor(self._buckets[bucket].members[position].parameter)

    def publish(self, bucket: int) -> None:
        """Starts to gather a bucket whose parts have been updated."""
        if self._sharded:
            self._flats[bucket].gather()

    def end_step(self) -> None:
        if self._overlap is None:
            self.wait()

    def wait(self, parameters: Sequence[Tensor] | None = None) -> None:
        """Waits for the gathers of these parameters, or of all."""
        indices = (
            range(len(self._flats)) if parameters is None else map(self._bucket_of.get, map(id, parameters))
        )
        for index in indices if self._flats else ():
            if index is not None:
                self._flats[index].wait()

    def remove_hooks(self) -> None:
        for handle in self._overlap.handles if self._overlap else ():
            handle.remove()
