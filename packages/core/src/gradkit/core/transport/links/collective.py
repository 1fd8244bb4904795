"""The link through a back end's all-to-all and all-gather."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.torch_private import all_gather_single
from gradkit.core.transport.links.protocol import Link
from gradkit.core.transport.message import Bounds, row_lengths, row_of


class CollectiveLink(Link):
    def exchange(self, payload: Tensor, bounds: Bounds, window: slice | None) -> tuple[Tensor, Tensor | None]:
        if window is not None:
            payload, bounds = self._side_by_side(payload, bounds, window)
        length = bounds[self.rank + 1] - bounds[self.rank]
        inbox = self.scratch.take("inbox", self.size * length)
        if isinstance(bounds, range):
            dist.all_to_all_single(inbox, payload, group=self.group)
        else:
            dist.all_to_all_single(
                inbox, payload, [length] * self.size, row_lengths(bounds), group=self.group
            )
        return inbox.view(self.size, length), None

    def share(self, payload: Tensor) -> Tensor:
        inbox = self.scratch.take("inbox", self.size * len(payload))
        all_gather_single(inbox, payload, self.group)
        return inbox.view(self.size, -1)

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        if isinstance(bounds, range):
            own = row_of(payload, bounds, self.rank)
            return lambda: all_gather_single(payload, own, self.group)
        rows = {rank: row_of(payload, bounds, rank) for rank, n in enumerate(row_lengths(bounds)) if n}

        def broadcast() -> None:
            for rank, row in rows.items():
                dist.broadcast(row, group=self.group, group_src=rank)

        return broadcast

    def _side_by_side(self, payload: Tensor, bounds: Bounds, window: slice) -> tuple[Tensor, Bounds]:
        """The window of each row, in the one tensor that an all-to-all takes."""
        lengths = [len(range(length)[window]) for length in row_lengths(bounds)]
        pieces = [row_of(payload, bounds, rank, window) for rank, length in enumerate(lengths) if length]
        if len(pieces) > 1:
            pieces = [torch.cat(pieces, out=self.scratch.take("windows", sum(lengths)))]
        return pieces[0], [0, *accumulate(lengths)]
