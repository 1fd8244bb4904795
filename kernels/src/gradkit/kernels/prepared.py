"""An operation that comes back every step is checked, and sorted into its launch, only once.

What is prepared holds no tensor, so it keeps no memory alive. Each call brings its own tensors, and runs on
the addresses that they have now: there is no stale one to write through.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import add, eq, le, mul

from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.kernels.checks import has_memory
from gradkit.kernels.column import Column
from gradkit.kernels.launches import Launch, is_one_launch, launches
from gradkit.kernels.selection import backend_of
from gradkit.kernels.torch_private import form_check

Lists = Mapping[str, Sequence[Tensor]]


class Prepared:
    """`check(lists, written)` turns a call's lists into columns, or raises. The last `read` are only read.

    Those may move from call to call, as autograd's gradients do. Any other change prepares again. With
    `once`, there will be no second call to prepare for.
    """

    def __init__(self, check: Callable[[Lists, int], list[Column]], read: int, *, once: bool = False) -> None:
        self._check, self._read, self._once = check, read, once
        self._names: list[str] | None = None  # of the lists that are prepared

    def bind(self, lists: Lists) -> tuple[list[Column], Iterable[Launch]]:
        """The columns of this call, and its launches. Run each launch before taking the next."""
        written = len(lists) - self._read
        columns = self._rebound(lists, written) if self._names == list(lists) else None
        if columns is None:
            if not self._once:  # a Column that the caller has kept would pass unchecked, with old addresses
                lists = {name: list(tensors) for name, tensors in lists.items()}
            self._names, columns = None, self._check(lists, written)
            if self._once or not self._prepare(columns, written):
                return columns, launches(columns, written)
            self._names = list(lists)
        # Not inherited, and not passed on by a wrapper, whose own kernels expect what `Backend` promises.
        if self._plain or vars(type(backend_of(columns[0][0]))).get("uses_only_addresses"):
            return columns, _one_launch(columns, written)
        return columns, launches(columns, written)

    def _prepare(self, columns: list[Column], written: int) -> bool:
        if not is_one_launch(columns):
            return False
        self._starts, self._ends = [0], [0]  # of the written memory, sorted
        for column in columns[:written]:
            starts, ends = _spans(column)
            self._starts += starts
            self._ends += ends
        self._starts.sort()
        self._ends.sort()
        apart = all(map(le, self._ends, self._starts[1:])) and all(map(self._is_apart, columns[written:]))
        if not (apart or columns[0][0].is_meta):
            return False
        self._plain = all(column.contiguous and all(column.lengths) for column in columns)
        for column in columns:
            _ = column.length_words, column.address_words  # made now, to be kept
        self._known = [(column.holding(()), form_check(column)) for column in columns]
        return True

    def _rebound(self, lists: Lists, written: int) -> list[Column] | None:
        columns = []
        for index, tensors in enumerate(lists.values()):
            known, has_same_form = self._known[index]
            if not has_same_form(tensors):
                return None
            addresses = list(map(Tensor.data_ptr, tensors))
            moved = addresses != known.addresses
            columns.append(column := known.holding(tensors, addresses if moved else None))
            if moved and (index < written or not (has_memory(column) and self._is_apart(column))):
                return None
        return columns

    def _is_apart(self, column: Column) -> bool:
        """Whether no written memory begins or ends inside one of these tensors, or surrounds it."""
        starts, ends = _spans(column)
        over = map(bisect_right, repeat(self._ends), starts)
        begun = map(bisect_left, repeat(self._starts), ends)
        return all(map(eq, over, begun))


def _spans(column: Column) -> tuple[list[int], Iterable[int]]:
    starts = list(compress(column.addresses, column.lengths))
    return starts, map(add, starts, map(mul, filter(None, column.lengths), repeat(column[0].element_size())))


def _one_launch(columns: list[Column], written: int) -> Iterator[Launch]:
    yield Launch(columns, range(len(columns[0])))
    for column in columns[:written]:
        increment_version(column)
