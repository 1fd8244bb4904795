"""The back end's own reductions. They sum in the wire's dtype, so the wire must be fp32 or wider."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.torch_private import reduce_scatter_single
from gradkit.core.transport.algorithms.protocol import Algorithm
from gradkit.core.transport.links.collective import CollectiveLink
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.message import Message, Target, row_lengths, row_of
from gradkit.core.transport.wires.cast import CastWire
from gradkit.core.transport.wires.protocol import Wire


class Native(Algorithm):
    receives_rows, sums_in_place = False, True

    @staticmethod
    def refusal(wire: Wire, sizes: Sequence[int]) -> str | None:
        if isinstance(wire, CastWire) and wire.dtype.itemsize >= 4:
            return None
        return (
            f"The native collectives would sum in the wire's own precision, and {wire} is narrower than "
            "fp32. Use algorithm='direct', or a full wire."
        )

    @staticmethod
    def suits(backend: str, sizes: Sequence[int]) -> bool:
        return backend != "gloo"  # gloo's are slower than plain sends; NCCL's know the topology

    @staticmethod
    def bytes_between_nodes(nbytes: int, nodes: int, per_node: int) -> float:
        ranks = nodes * per_node  # taken to be a ring that leaves each node once
        return nbytes * (ranks - 1) / ranks / per_node if nodes > 1 else 0.0

    @staticmethod
    def connections(nodes: int, per_node: int) -> list[tuple[int, int]]:
        return [(0, 0)]

    def __init__(self, route: Route) -> None:
        self.link = CollectiveLink(route)
        self.link.takes_uneven_rows = True  # the back end's all-reduce has no rows

    def reduce_scatter(self, message: Message, target: Target) -> Tensor | None:
        values, bounds, link = _values(message), message.bounds, self.link
        total = row_of(values, bounds, link.rank)
        if isinstance(bounds, range):
            total = link.scratch.take("inbox", len(total), values.dtype)
            reduce_scatter_single(total, values, link.group)
        else:
            for rank, length in enumerate(row_lengths(bounds)):
                if length:
                    dist.reduce(row_of(values, bounds, rank), group=link.group, group_dst=rank)
        return target.store(message.wire, total.view(torch.uint8)[None])

    def all_reduce(self, message: Message, target: Target, rank: int) -> Tensor | None:
        dist.all_reduce(_values(message), group=self.link.group)
        return target.store_sum(message)


def _values(message: Message) -> Tensor:
    assert isinstance(message.wire, CastWire)
    return message.payload.view(message.wire.dtype)
