"""The power sum of each tensor of a list that comes back step after step, as torch's clip asks for."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.calls.checks import FLOATS, has_memory
from gradkit.kernels.calls.column import Column, OneEach
from gradkit.kernels.calls.launches import is_one_launch
from gradkit.kernels.calls.unchanged import Views
from gradkit.kernels.devices import is_capturing
from gradkit.kernels.ops.norms.api import power_sums
from gradkit.kernels.ops.norms.pairs import empty_power_sums
from gradkit.kernels.selection import backend_of, uses_only_addresses
from gradkit.kernels.torch_private import form_check


class PreparedPowerSums:
    """`power_sums` with a group for each tensor. While their forms repeat, only their addresses are read."""

    def __init__(self) -> None:
        self._launches: list[tuple[list[bool], Column]] = []  # one a dtype: whom it takes, and what is known

    def __call__(self, tensors: Sequence[Tensor], p: float) -> Tensor:
        if not (columns := self._rebound(tensors)):
            sums = power_sums([[tensor] for tensor in tensors], p)  # which checks them
            self._prepare(tensors)
            return sums
        parts = [backend_of(column[0]).power_sums(OneEach(column), p) for column in columns]
        if self._order is None:
            return parts[0]
        return torch.cat([*parts, empty_power_sums((1,), p, parts[0].device)])[self._order]

    def _rebound(self, tensors: Sequence[Tensor]) -> list[Column] | None:
        if not (self._launches and tensors and uses_only_addresses(backend_of(tensors[0]))):
            return None
        if isinstance(tensors, Views) and tensors.stamp() == self._stamp:
            return [known.holding(compress(tensors, chosen)) for chosen, known in self._launches]
        if not self._has_same_form(tensors):
            return None
        columns: list[Any] = [
            known.at_addresses_of(list(compress(tensors, chosen))) for chosen, known in self._launches
        ]
        return columns if all(column and has_memory(column) for column in columns) else None

    def _prepare(self, tensors: Sequence[Tensor]) -> None:
        self._launches, launches, order = [], [], list[int]()
        for dtype in sorted({tensor.dtype for tensor in tensors if tensor.numel()}, key=str):
            chosen = [tensor.dtype == dtype and tensor.numel() > 0 for tensor in tensors]
            column = Column(compress(tensors, chosen))
            if dtype not in FLOATS or not is_one_launch([column]):
                return
            _ = column.length_words, column.address_words  # made now, to be kept
            launches.append((chosen, column.holding(())))
            order += compress(range(len(tensors)), chosen)
        if not launches or is_capturing():  # what a graph makes has no value until a replay
            return
        rows = {position: row for row, position in enumerate(order)}
        places = [rows.get(position, len(order)) for position in range(len(tensors))]
        is_in_order = len(launches) == 1 and len(order) == len(tensors)
        self._order = None if is_in_order else torch.tensor(places).to(tensors[0].device, non_blocking=True)
        self._stamp = tensors.stamp() if isinstance(tensors, Views) else None
        self._launches, self._has_same_form = launches, form_check(tensors)
