"""Packing gradients into a payload, whose memory differs from one step to the next."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add
from typing import Any

from torch import Tensor

from gradkit.kernels.calls.checks import checked_columns, has_memory
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.launches import is_one_launch, launches
from gradkit.kernels.selection import backend_of, uses_only_addresses
from gradkit.kernels.torch_private import form_check


class PreparedPack:
    """`view = source * scale`, or `(first + second) * scale`, for views of a vector that no source lies in.

    While `key` and the forms repeat, no view is made, which would take longer than packing a small tensor.
    """

    def __init__(self) -> None:
        self._key: object = None

    def __call__(
        self,
        key: object,
        flat: Tensor,
        views: Callable[[], list[Tensor]],
        sources: Sequence[Sequence[Tensor]],
        scale: float,
        squares: list[Tensor] | None = None,
    ) -> None:
        """To `squares` it appends sums that add up to the sum of squares of the values."""
        key = key, flat.dtype, len(flat), len(sources)
        if key == self._key and (columns := self._rebound(flat, sources)):
            return _launch(columns, scale, squares)
        lists = {"dst": views(), **dict(zip(("src", "second"), sources, strict=False))}
        columns, self._key = checked_columns(lists, written=1), None
        if is_one_launch(columns):
            self._offsets = [address - flat.data_ptr() for address in columns[0].addresses]
            _ = columns[0].length_words  # made now, to be kept
            self._known = [column.holding(()) for column in columns]
            self._key, self._have_same_form = key, list(map(form_check, columns[1:]))
        for launch in launches(columns, written=1):
            _launch(launch.columns, scale, squares)

    def _rebound(self, flat: Tensor, sources: Sequence[Sequence[Tensor]]) -> list[Column] | None:
        if not uses_only_addresses(backend_of(flat)):
            return None
        addresses = list(map(add, self._offsets, repeat(flat.data_ptr())))
        columns = [self._known[0].holding([flat] * len(addresses), addresses)]
        for tensors, known, has_same_form in zip(sources, self._known[1:], self._have_same_form, strict=True):
            if not has_same_form(tensors):
                return None
            columns.append(known.holding(tensors, list(map(Tensor.data_ptr, tensors))))
        return columns if all(map(has_memory, columns[1:])) else None


def packs_with_squares(flat: Tensor) -> bool:
    """Whether `PreparedPack` takes `squares` there. A CPU's does, which saves reading the payload back."""
    return flat.element_size() < 8 and hasattr(backend_of(flat), "pack_with_squares")


def _launch(columns: Sequence[Sequence[Tensor]], scale: float, squares: list[Tensor] | None) -> None:
    backend: Any = backend_of(columns[0][0])
    if squares is not None:
        return squares.append(backend.pack_with_squares(columns[0], columns[1:], scale))
    if len(columns) == 2:
        backend.accumulate(columns[0], columns[1], scale, True)
    else:
        backend.add_cast(columns[0], columns[1], columns[2], scale)


def copy_bytes_(dst: Tensor, src: Tensor) -> None:
    """`dst.copy_(src)` for vectors of bytes. A long one is written past a CPU's cache, in 0.6 of the time."""
    copy = getattr(backend_of(dst), "copy_past_cache", None)
    if copy is None or not copy(dst, src):
        dst.copy_(src)
