"""The back end's own reductions. They sum in the wire's dtype, so the wire must be fp32 or wider."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.torch_private import reduce_scatter_single
from gradkit.core.transport.bounds import Bounds, row_lengths, row_of
from gradkit.core.transport.direct import Message, Target
from gradkit.core.transport.links import CollectiveLink
from gradkit.core.transport.memory import Scratch
from gradkit.core.transport.wires import CastWire, Wire


def sums_natively(wire: Wire) -> bool:
    return isinstance(wire, CastWire) and wire.dtype.itemsize >= 4


class Native:
    def __init__(self, group: dist.ProcessGroup, scratch: Scratch) -> None:
        self._group, self._scratch = group, scratch
        self._link = CollectiveLink(group, scratch)

    def reduce_scatter(self, message: Message, target: Target) -> Tensor:
        values, bounds = _values(message), message.bounds
        own = row_of(values, bounds, self._link.rank)
        total = self._scratch.take("inbox", len(own), values.dtype)
        if isinstance(bounds, range):
            reduce_scatter_single(total, values, self._group)
        else:
            for rank, length in enumerate(row_lengths(bounds)):
                if length:
                    dist.reduce(row_of(values, bounds, rank), group=self._group, group_dst=rank)
            total = own
        return target.store(message.wire, total.view(torch.uint8)[None])

    def all_reduce(self, message: Message) -> None:
        dist.all_reduce(_values(message), group=self._group)

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        self._link.gather(payload, bounds)


def _values(message: Message) -> Tensor:
    assert isinstance(message.wire, CastWire)
    return message.payload.view(message.wire.dtype)
