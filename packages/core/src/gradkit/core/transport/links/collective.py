"""The link through a back end's all-to-all and all-gather."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from gradkit.core.torch_private import all_gather_single
from gradkit.core.transport.bounds import Bounds, row_lengths, row_of
from gradkit.core.transport.links.protocol import Link


class CollectiveLink(Link):
    def exchange(self, payload: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor | None]:
        length = bounds[self.rank + 1] - bounds[self.rank]
        inbox = self.scratch.take("inbox", self.size * length)
        received, sent = (
            (None, None) if isinstance(bounds, range) else ([length] * self.size, row_lengths(bounds))
        )
        dist.all_to_all_single(inbox, payload, received, sent, group=self.group)
        return inbox.view(self.size, length), None

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        if isinstance(bounds, range):
            own = row_of(payload, bounds, self.rank)
            return lambda: all_gather_single(payload, own, self.group)
        rows = {rank: row_of(payload, bounds, rank) for rank, n in enumerate(row_lengths(bounds)) if n}

        def broadcast() -> None:
            for rank, row in rows.items():
                dist.broadcast(row, group=self.group, group_src=rank)

        return broadcast
