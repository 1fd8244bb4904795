"""Cast, scale and add in Triton."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import TINY, Scalar
from gradkit.kernels.triton.launch import device_function, kernel, launch
from gradkit.kernels.triton.scalars import read_scalar, scalar_arguments
from gradkit.kernels.triton.tables import Table, locate, operands_of
from gradkit.kernels.triton.tiles import Position, load, over_tile, store, wide_for

# Two 128-bit accesses a thread to each 16-bit tensor. `scale` reads one tensor only, so it takes twice that.
_TILE = 2048
_SCALE_TILE = 4096
_TINY = tl.constexpr(TINY)


@device_function
def _accumulate(at: Position, operands: tl.tuple, factor: tl.tensor, OVERWRITE: tl.constexpr) -> None:
    dst, src = operands
    values = load(src, at, factor.dtype) * factor
    store(dst, at, values if OVERWRITE else load(dst, at, factor.dtype) + values)


@kernel
def accumulate_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DTYPES: tl.constexpr,
    OVERWRITE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    factor = read_scalar(scalar, scalar_size).to(wide_for(DTYPES[0], DTYPES[1]))
    tile = locate(table, entries, TILE)
    over_tile(_accumulate, operands_of(tile, DTYPES), (factor, OVERWRITE), tile.length, TILE)


def accumulate(dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool) -> None:
    _launch(accumulate_kernel, [dst, src], scale, _TILE, OVERWRITE=bool(overwrite))


@device_function
def _add_cast(at: Position, operands: tl.tuple, factor: tl.tensor) -> None:
    dst, first, second = operands
    store(dst, at, (load(first, at, factor.dtype) + load(second, at, factor.dtype)) * factor)


@kernel
def add_cast_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DTYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    factor = read_scalar(scalar, scalar_size).to(wide_for(DTYPES[0], DTYPES[1], DTYPES[2]))
    tile = locate(table, entries, TILE)
    over_tile(_add_cast, operands_of(tile, DTYPES), (factor,), tile.length, TILE)


def add_cast(dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar) -> None:
    _launch(add_cast_kernel, [dst, first, second], scale, _TILE)


@device_function
def _scale(at: Position, operands: tl.tuple, first: tl.tensor, rest: tl.tensor) -> None:
    store(operands[0], at, load(operands[0], at, rest.dtype) * first * rest)


@kernel
def scale_kernel(
    table: tl.int64,
    entries: tl.int64,
    scalar: tl.int64,
    scalar_size: tl.int64,
    DTYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = wide_for(DTYPES[0])
    factor = read_scalar(scalar, scalar_size)
    if factor.to(WIDE) == 1:
        return
    is_tiny = (tl.abs(factor) < _TINY) & (tl.float32 == WIDE)
    first = tl.where(is_tiny, _TINY, 1.0).to(WIDE)
    rest = tl.where(is_tiny, factor * (1 / _TINY), factor).to(WIDE)
    tile = locate(table, entries, TILE)
    over_tile(_scale, operands_of(tile, DTYPES), (first, rest), tile.length, TILE)


def scale(tensors: Sequence[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        _launch(scale_kernel, [tensors], factor, _SCALE_TILE)


def _launch(function: Any, columns: list[Sequence[Tensor]], scalar: Scalar, tile: int, **modes: bool) -> None:
    table = Table(columns, tile)
    arguments = (table.upload(), table.entries, *scalar_arguments(scalar))
    launch(function, table.device, table.tiles, *arguments, DTYPES=table.dtypes, TILE=tile, **modes)
