"""The link through sends and receives, for gloo."""

from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch import Tensor

from gradkit.core.transport.links.protocol import Link, Route
from gradkit.core.transport.message import Bounds, row_of


class PeerLink(Link):
    """Rows for higher ranks go through one group, and rows for lower ones through another.

    Two ranks that send to each other over one gloo connection take about a quarter longer than over two.
    """

    @staticmethod
    def suits(route: Route) -> bool:
        # On gloo, sends and receives take a third of the time of its all-gather, and spare the copy to itself
        # that its all-to-all makes. They do not take device tensors.
        return route.channel.backend == "gloo" and route.channel.device.type == "cpu"

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._up = self._down = self.group
        self._peers = [(self.rank + n) % self.size for n in range(1, self.size)]  # no two start at one peer
        self._connect(route)

    def _connect(self, route: Route) -> None:
        self._down = route.channel.group_of(route.team, "-down")

    def exchange(self, payload: Tensor, bounds: Bounds, window: slice | None) -> tuple[Tensor, Tensor | None]:
        own = row_of(payload, bounds, self.rank, window)
        inbox = self.scratch.take("inbox", len(self._peers) * len(own)).view(len(self._peers), len(own))
        self._swap([row_of(payload, bounds, peer, window) for peer in self._peers], list(inbox))
        return inbox, own

    def share(self, payload: Tensor) -> Tensor:
        inbox = self.scratch.take("inbox", self.size * len(payload)).view(self.size, -1)
        inbox[self.rank] = payload
        self._swap([payload] * len(self._peers), [inbox[peer] for peer in self._peers])
        return inbox

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        own = row_of(payload, bounds, self.rank)
        rows = [row_of(payload, bounds, peer) for peer in self._peers]
        return partial(self._swap, [own] * len(rows), rows)

    def _swap(self, outgoing: list[Tensor], incoming: list[Tensor]) -> None:
        receives = [
            dist.irecv(row, group=self._up if peer < self.rank else self._down, group_src=peer)
            for peer, row in zip(self._peers, incoming, strict=True)
            if len(row)
        ]
        sends = [
            dist.isend(row, group=self._up if peer > self.rank else self._down, group_dst=peer)
            for peer, row in zip(self._peers, outgoing, strict=True)
            if len(row)
        ]
        for work in receives + sends:
            assert work is not None
            work.wait()
