"""Averaging sparse gradients, which stay in `.grad`: SparseAdam updates only the rows that were looked up."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gradkit.core import Transport
from gradkit.core.internal import Team


class SparseTables:
    """As under DDP, each round replaces `.grad` by the ranks' mean."""

    def __init__(self, tables: Sequence[Tensor], team: Team, device: torch.device) -> None:
        self.tables, self._team = tables if team.size > 1 else (), team
        self._transport = Transport(team, device) if self.tables else None

    def average(self) -> None:
        for table in self.tables:
            grad = table.grad
            rows, values = _rows_of((table[:0] if grad is None else grad).detach())
            is_dense = grad is not None and not grad.is_sparse
            ours = torch.tensor([len(rows), grad is not None, is_dense], device=table.device)
            counts, exist, are_dense = self._gather(ours[None], [1] * self._team.size).T.tolist()
            if any(exist):
                rows, values = self._gather(rows, counts), self._gather(values, counts) / self._team.size
                mean = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)
                mean = mean.coalesce().to(table.dtype)
                table.grad = mean.to_dense() if any(are_dense) else mean

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def _gather(self, own: Tensor, counts: list[int]) -> Tensor:
        assert self._transport is not None
        starts, width = list(accumulate(counts, initial=0)), own.shape[1:].numel()
        gathered = own.new_empty((starts[-1], *own.shape[1:]))
        gathered[starts[self._team.index] :][: len(own)] = own
        self._transport.all_gather(gathered.view(-1), [start * width for start in starts]).wait()
        return gathered


def _rows_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A table that is tied to a dense layer has a dense gradient."""
    wide = (grad if grad.is_sparse else grad.to_sparse(1)).to(torch.promote_types(grad.dtype, torch.float32))
    wide = wide.coalesce()
    return wide.indices()[0], wide.values()
