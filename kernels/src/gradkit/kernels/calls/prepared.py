"""An operation that comes back every step is checked, and sorted into its launch, only once.

What is prepared holds no tensor, so it keeps no memory alive. Each call brings its own tensors, and runs on
the addresses that they have now: there is no stale one to write through.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import add, le
from typing import NamedTuple

from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.calls.checks import has_memory
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.launches import Launch, is_one_launch, launches
from gradkit.kernels.calls.overlap import are_apart
from gradkit.kernels.calls.unchanged import Unchanged, Views
from gradkit.kernels.selection import backend_of, uses_only_addresses
from gradkit.kernels.torch_private import form_check

Lists = Mapping[str, Sequence[Tensor]]
Bound = tuple[list[Column], Iterable[Launch]]  # run each launch before taking the next


class StepScalars(NamedTuple):
    """What all launches of one step on one device share. Tensors are as a `Backend` takes them."""

    factor: Scalar
    skip: Tensor | None
    advance: Scalar  # what the step counts gain

    @classmethod
    def of(cls, factor: Scalar, skip: Tensor | None) -> "StepScalars":
        return cls(factor, skip, 1.0 if skip is None else (~skip).float())


class Prepared:
    """`check(lists, written)` turns a call's lists into columns, or raises. The last `read` are only read.

    Those may move from call to call, as autograd's gradients do. Any other change prepares again. With
    `once`, there will be no second call to prepare for. Without it, the caller bumps the versions.
    """

    def __init__(self, check: Callable[[Lists, int], list[Column]], read: int, *, once: bool = False) -> None:
        self._check, self._read, self._once = check, read, once
        self._names: list[str] | None = None  # of the lists that are prepared

    @property
    def is_prepared(self) -> bool:
        """Whether the last call's tensors lay alike, without gaps, and so took one launch."""
        return self._names is not None

    def bind(self, lists: Lists) -> Bound:
        """The columns of this call, and its launches."""
        if bound := self.rebind(lists):
            return bound
        written, self._names = len(lists) - self._read, None
        # A Column that the caller has kept would pass unchecked, with old addresses.
        columns = self._check(
            lists if self._once else {name: list(each) for name, each in lists.items()}, written
        )
        if self._once or not self._prepare(columns, written):
            return columns, launches(columns, written)
        self._names = list(lists)
        self._is_unchanged = [
            Unchanged(tensors) if index < written or isinstance(tensors, Views) else None
            for index, tensors in enumerate(lists.values())
        ]
        return self._bound(columns)

    def rebind(self, lists: Lists) -> Bound | None:
        """As `bind`, if what is prepared still holds."""
        if self._names != list(lists):
            return None
        columns = []
        for tensors, (known, has_same_form), is_unchanged in zip(
            lists.values(), self._known, self._is_unchanged, strict=True
        ):
            if is_unchanged is not None and is_unchanged(tensors):
                columns.append(known.holding(tensors))
                continue
            if len(columns) < len(lists) - self._read or not has_same_form(tensors):
                return None
            if (column := known.at_addresses_of(tensors)) is None:
                return None
            if column.addresses is not known.addresses and not (
                has_memory(column) and self._is_apart(column)
            ):
                return None
            columns.append(column)
        return self._bound(columns)

    def _bound(self, columns: list[Column]) -> Bound:
        if self._plain or uses_only_addresses(backend_of(columns[0][0], columns[-1][0])):
            return columns, [Launch(columns, range(len(columns[0])))]
        return columns, launches(columns, len(columns) - self._read)

    def _prepare(self, columns: list[Column], written: int) -> bool:
        if not is_one_launch(columns):
            return False
        starts, ends = list[int](), list[int]()
        for column in columns[:written]:
            starts += compress(column.addresses, column.lengths)  # an empty tensor has no address
            ends += compress(map(add, column.addresses, column.extents), column.lengths)
        # Of the written memory, with spans that touch joined.
        self._starts, self._ends = [*sorted({*starts} - {*ends}), math.inf], sorted({*ends} - {*starts})
        begin_storages = not any(any(map(Tensor.storage_offset, column)) for column in columns[:written])
        self._firsts = set(starts if begin_storages else ())
        is_apart = are_apart(starts, ends) and all(map(self._is_apart, columns[written:]))
        if not (is_apart or columns[0][0].is_meta):
            return False
        self._plain = all(column.contiguous and all(column.lengths) for column in columns)
        for column in columns:
            _ = column.length_words, column.address_words, column.extents  # made now, to be kept
        self._known = [(column.holding(()), form_check(column)) for column in columns]
        return True

    def _is_apart(self, column: Column) -> bool:
        """Whether no tensor meets written memory."""
        if self._firsts and not any(map(Tensor.storage_offset, column)):
            return self._firsts.isdisjoint(column.addresses)  # tensors that begin their storages meet there
        following = map(self._starts.__getitem__, map(bisect_right, repeat(self._ends), column.addresses))
        return all(map(le, map(add, column.addresses, column.extents), following))
