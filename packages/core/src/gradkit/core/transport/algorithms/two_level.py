"""The two-level algorithm: reduce inside each node, then across nodes, and gather in reverse.

A flat exchange puts each rank's whole message on the network. Here a node sends only its sum, which is as
little as a ring sends. Rank `l` of a node sums its node's rows for all ranks that are `l`-th on theirs.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core.transport.algorithms.direct import Direct
from gradkit.core.transport.algorithms.protocol import Algorithm
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.message import Bounds, Message, Target, even_bounds, in_bytes, row_lengths, row_of
from gradkit.core.transport.wires.protocol import Wire, payload_bytes


class _Levels(NamedTuple):
    rows: Bounds  # all rows, regrouped
    inside: Bounds  # one run of rows for each rank of a node
    across: Bounds  # this rank's run, one row for each node


class TwoLevel(Algorithm):
    sums_by_node = True

    @staticmethod
    def refusal(wire: Wire, sizes: Sequence[int]) -> str | None:
        if len(set(sizes)) <= 1:
            return None
        return (
            f"The two-level algorithm needs equally many ranks on each node, not {sizes}. "
            "Use algorithm='direct'."
        )

    @staticmethod
    def suits(backend: str, sizes: Sequence[int]) -> bool:
        return len(sizes) > 1 and sizes[0] > 1

    @staticmethod
    def bytes_between_nodes(nbytes: int, nodes: int, per_node: int) -> float:
        return nbytes / per_node * (nodes - 1) / nodes

    @staticmethod
    def connections(nodes: int, per_node: int) -> list[tuple[int, int]]:
        return [(per_node - 1, 0), (0, nodes - 1)]

    @classmethod
    def over(cls, route: Route) -> Algorithm:
        """Two levels come to one when either has a single member."""
        return cls(route) if 1 < len(route.nodes) < route.team.size else Direct(route)

    def __init__(self, route: Route) -> None:
        nodes, rank = route.nodes, route.team.index
        own_node = next(node for node in nodes if rank in node)
        self._rank, self._local_rank, self._node = rank, own_node.index(rank), nodes.index(own_node)
        self._nodes, self._per_node = len(nodes), len(own_node)
        self._inside = Direct(route.among(own_node))
        self._across = Direct(route.among(node[self._local_rank] for node in nodes))
        self.link = self._inside.link
        self._order = [node[local] for local in range(len(own_node)) for node in nodes]
        self._undo = sorted(range(route.team.size), key=self._order.__getitem__)
        self._indices = torch.tensor([self._order, self._undo], device=route.channel.device).unbind()

    def reduce_scatter(self, message: Message, target: Target) -> Tensor | None:
        payload, bounds, wire, _ = message
        levels = self._levels(bounds)
        regrouped = self.link.scratch.take("regrouped", len(payload))
        _permute_rows(regrouped, payload, in_bytes(bounds, wire), self._order, self._indices[0])
        sums = self.link.scratch.take("node sums", levels.across[-1], target.sum_dtype)
        inside = message._replace(payload=regrouped, bounds=levels.inside)
        self._inside.reduce_scatter(inside, Target(sums, squares=False))
        payload = regrouped[: payload_bytes(wire, len(sums))]
        message.pack("across nodes", payload, sums)
        return self._across.reduce_scatter(message._replace(payload=payload, bounds=levels.across), target)

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        levels, own = self._levels(bounds), row_of(payload, bounds, self._rank)

        def gather() -> None:
            regrouped = self.link.scratch.take("regrouped", len(payload))
            run = row_of(regrouped, levels.inside, self._local_rank)
            row_of(run, levels.across, self._node).copy_(own)
            self._across.prepare_gather(run, levels.across)()
            self._inside.prepare_gather(regrouped, levels.inside)()
            _permute_rows(payload, regrouped, levels.rows, self._undo, self._indices[1])

        return gather

    def close(self) -> None:
        self._inside.close()
        self._across.close()

    def _levels(self, bounds: Bounds) -> _Levels:
        if isinstance(bounds, range):
            inside = even_bounds(bounds.step * self._nodes, self._per_node)
            return _Levels(bounds, inside, even_bounds(bounds.step, self._nodes))
        lengths = row_lengths(bounds)
        rows = [0, *accumulate(lengths[rank] for rank in self._order)]
        first = self._local_rank * self._nodes
        run = rows[first : first + self._nodes + 1]
        return _Levels(rows, rows[:: self._nodes], [bound - run[0] for bound in run])


def _permute_rows(out: Tensor, payload: Tensor, bounds: Bounds, order: list[int], index: Tensor) -> None:
    if not len(payload):
        return  # a bucket of empty parameters
    if not isinstance(bounds, range):
        torch.cat([row_of(payload, bounds, row) for row in order if bounds[row] < bounds[row + 1]], out=out)
        return
    aligned = all(n % 8 == 0 for n in (bounds.step, out.storage_offset(), payload.storage_offset()))
    word = torch.int64 if aligned else torch.uint8  # a GPU copies one element a thread
    torch.index_select(
        payload.view(word).view(len(order), -1), 0, index, out=out.view(word).view(len(order), -1)
    )
