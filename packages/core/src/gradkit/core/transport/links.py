"""Moving rows of bytes between the ranks of one group. No arithmetic happens here."""

from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from gradkit.core.team import Team
from gradkit.core.torch_private import all_gather_single
from gradkit.core.transport.bounds import Bounds, row_lengths, row_of
from gradkit.core.transport.channel import Channel
from gradkit.core.transport.memory import Scratch


class Link(Protocol):
    rank: int

    def exchange(self, payload: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
        """Sends row `r` to rank `r`. Returns the rows that arrived, and this rank's own if not among them."""

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        """Fills each row `r`, in place, with what rank `r` has there."""


def link_over(channel: Channel, team: Team, scratch: Scratch) -> Link:
    # On gloo, sends and receives take a third of the time of its all-gather, and spare the copy to itself
    # that its all-to-all makes. They do not take device tensors.
    if channel.backend == "gloo" and channel.device.type == "cpu":
        return PeerLink(channel.group_of(team), channel.group_of(team, "-down"), scratch)
    return CollectiveLink(channel.group_of(team), scratch)


class PeerLink:
    """Rows for higher ranks go through one group, and rows for lower ones through another.

    Two ranks that send to each other over one gloo connection take about a quarter longer than over two.
    """

    def __init__(self, up: dist.ProcessGroup, down: dist.ProcessGroup, scratch: Scratch) -> None:
        self.rank, size = up.rank(), up.size()
        self._peers = [(self.rank + step) % size for step in range(1, size)]  # no two start at the same peer
        self._up, self._down, self._scratch = up, down, scratch

    def exchange(self, payload: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
        own = row_of(payload, bounds, self.rank)
        inbox = self._scratch.take("inbox", len(self._peers) * len(own)).view(len(self._peers), len(own))
        self._swap([row_of(payload, bounds, peer) for peer in self._peers], list(inbox))
        return inbox, own

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        own = row_of(payload, bounds, self.rank)
        self._swap([own] * len(self._peers), [row_of(payload, bounds, peer) for peer in self._peers])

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


class CollectiveLink:
    def __init__(self, group: dist.ProcessGroup, scratch: Scratch) -> None:
        self.rank, self._size = group.rank(), group.size()
        self._group, self._scratch = group, scratch

    def exchange(self, payload: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
        length = bounds[self.rank + 1] - bounds[self.rank]
        inbox = self._scratch.take("inbox", self._size * length)
        received, sent = (
            (None, None) if isinstance(bounds, range) else ([length] * self._size, row_lengths(bounds))
        )
        dist.all_to_all_single(inbox, payload, received, sent, group=self._group)
        return inbox.view(self._size, length), None

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        if isinstance(bounds, range):
            all_gather_single(payload, row_of(payload, bounds, self.rank), self._group)
            return
        for rank, length in enumerate(row_lengths(bounds)):
            if length:
                dist.broadcast(row_of(payload, bounds, rank), group=self._group, group_src=rank)
