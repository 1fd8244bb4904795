"""Cast, scale and add in Triton."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import TINY, Scalar
from gradkit.kernels.triton.launch import DTYPES, device_function, kernel, launch, scalar_arguments
from gradkit.kernels.triton.tables import Table, address_of, locate
from gradkit.kernels.triton.tiles import PIECES, is_fast, load, narrow, piece, read_scalar, store

# Two 128-bit accesses a thread to each 16-bit tensor. `scale` reads one tensor only, so it takes twice that.
_TILE = 2048
_SCALE_TILE = 4096
_TINY = tl.constexpr(TINY)


@device_function
def _accumulate_tile(
    dst: tl.tensor,
    src: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    DST: tl.constexpr,
    SRC: tl.constexpr,
    OVERWRITE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    values = load(src, offsets, count, SRC, factor.dtype, FAST) * factor
    if not OVERWRITE:
        values = load(dst, offsets, count, DST, factor.dtype, FAST) + values
    store(dst, offsets, count, narrow(values, DST), FAST)


@kernel
def accumulate_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DST: tl.constexpr,
    SRC: tl.constexpr,
    WIDE: tl.constexpr,
    OVERWRITE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    factor = read_scalar(scalar, scalar_size).to(WIDE)
    entry, start, count = locate(table, entries, TILE)
    dst = address_of(table, entries, entry, start, 0, DST)
    src = address_of(table, entries, entry, start, 1, SRC)
    if is_fast(dst | src, count, TILE):
        _accumulate_tile(dst, src, tl.arange(0, TILE), count, factor, DST, SRC, OVERWRITE, True)
    else:
        done = count * 0
        while done < count:
            _accumulate_tile(dst, src, piece(done, TILE), count, factor, DST, SRC, OVERWRITE, False)
            done += TILE // PIECES


def accumulate(dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool) -> None:
    _launch(accumulate_kernel, {"DST": dst, "SRC": src}, scale, _TILE, OVERWRITE=bool(overwrite))


@device_function
def _add_cast_tile(
    dst: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    DST: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    left = load(first, offsets, count, FIRST, factor.dtype, FAST)
    right = load(second, offsets, count, SECOND, factor.dtype, FAST)
    store(dst, offsets, count, narrow((left + right) * factor, DST), FAST)


@kernel
def add_cast_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DST: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    factor = read_scalar(scalar, scalar_size).to(WIDE)
    entry, start, count = locate(table, entries, TILE)
    dst = address_of(table, entries, entry, start, 0, DST)
    first = address_of(table, entries, entry, start, 1, FIRST)
    second = address_of(table, entries, entry, start, 2, SECOND)
    if is_fast(dst | first | second, count, TILE):
        _add_cast_tile(dst, first, second, tl.arange(0, TILE), count, factor, DST, FIRST, SECOND, True)
    else:
        done = count * 0
        while done < count:
            _add_cast_tile(dst, first, second, piece(done, TILE), count, factor, DST, FIRST, SECOND, False)
            done += TILE // PIECES


def add_cast(dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar) -> None:
    _launch(add_cast_kernel, {"DST": dst, "FIRST": first, "SECOND": second}, scale, _TILE)


@device_function
def _scale_tile(
    tensor: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    rest: tl.tensor,
    DTYPE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    values = load(tensor, offsets, count, DTYPE, rest.dtype, FAST) * first * rest
    store(tensor, offsets, count, narrow(values, DTYPE), FAST)


@kernel
def scale_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    factor = read_scalar(scalar, scalar_size)
    if factor.to(WIDE) == 1:
        return
    is_tiny = (tl.abs(factor) < _TINY) & (tl.float32 == WIDE)
    first = tl.where(is_tiny, _TINY, 1.0).to(WIDE)
    rest = tl.where(is_tiny, factor * (1 / _TINY), factor).to(WIDE)
    entry, start, count = locate(table, entries, TILE)
    values = address_of(table, entries, entry, start, 0, DTYPE)
    if is_fast(values, count, TILE):
        _scale_tile(values, tl.arange(0, TILE), count, first, rest, DTYPE, True)
    else:
        done = count * 0
        while done < count:
            _scale_tile(values, piece(done, TILE), count, first, rest, DTYPE, False)
            done += TILE // PIECES


def scale(tensors: Sequence[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        _launch(scale_kernel, {"DTYPE": tensors}, factor, _SCALE_TILE)


def _launch(
    function: Any, lists: dict[str, Sequence[Tensor]], scalar: Scalar, tile: int, **constants: Any
) -> None:
    """Each list is named after the kernel's constant for its dtype."""
    table, wide = Table(list(lists.values()), tile), torch.float32
    for name, tensors in lists.items():
        constants[name] = DTYPES[dtype := tensors[0].dtype]
        wide = dtype if dtype is torch.float64 else wide
    arguments = (table.upload(), table.entries, *scalar_arguments(scalar))
    launch(function, table.device, table.tiles, *arguments, **constants, WIDE=DTYPES[wide], TILE=tile)
