"""Packing gradients into a payload, whose memory differs from one step to the next."""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.calls.checks import FLOATS, checked_columns, has_memory, has_storage
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.launches import is_one_launch, launches
from gradkit.kernels.compact import addresses_of, format_of, memory_of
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
            if not has_same_form(tensors) or (column := known.at_addresses_of(tensors)) is None:
                return None
            columns.append(column)
        return columns if all(map(has_memory, columns[1:])) else None


class PreparedOne:
    """`part += source * scale` for one dense source at a time, in a few microseconds of Python.

    The part lies in a dense tensor, and is laid out as the source is.
    """

    def __init__(self, strides: tuple[int, ...], numel: int) -> None:
        self._strides, self._numel = strides, numel
        self._known: dict[object, tuple[Any, Any]] = {}

    def __call__(self, whole: Tensor, offset: int, source: Tensor, scale: float, overwrite: bool) -> bool:
        """Returns False, and does nothing, for a source or a back end that needs the longer way."""
        backend: Any = backend_of(whole)
        key = id(backend), format_of(whole), scale, overwrite
        has_same_form, run_at = self._known.get(key, (None, None))
        if has_same_form is None or not has_same_form([source]):
            if not (
                uses_only_addresses(backend)
                and hasattr(backend, "bind_accumulate")
                and self._fits(source, whole)
            ):
                return False
            run_at = backend.bind_accumulate(whole, source, scale, overwrite)
            self._known[key] = form_check([source]), run_at
        part, address = addresses_of(whole, offset), source.data_ptr()
        start, size = part[0], memory_of(whole).element_size()
        is_apart = address >= start + self._numel * size or address + source.nbytes <= start
        if not (is_apart and has_storage(source) and has_storage(whole)):
            return False
        run_at((*part, address), (whole, source))
        return True

    def _fits(self, source: Tensor, whole: Tensor) -> bool:
        is_plain = type(source) is Tensor and source.layout is torch.strided and not source.is_neg()
        is_alike = is_plain and (source.stride(), source.numel()) == (self._strides, self._numel)
        return is_alike and source.dtype in FLOATS and source.device == whole.device


def packs_with_squares(flat: Tensor, *sources: Tensor) -> bool:
    """Whether `PreparedPack` takes `squares` there. A CPU's does, which saves reading the payload back."""
    return flat.element_size() < 8 and hasattr(backend_of(flat, *sources), "pack_with_squares")


def _launch(columns: Sequence[Sequence[Tensor]], scale: float, squares: list[Tensor] | None) -> None:
    backend: Any = backend_of(columns[0][0], columns[1][0])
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
