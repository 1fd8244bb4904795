"""Cast, scale and add."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.triton.launch import DTYPES, device_function, kernel, launch, scalar_arguments
from gradkit.kernels.triton.tables import Table, address_of, locate
from gradkit.kernels.triton.tiles import PIECES, is_fast, load, narrow, piece, read_scalar, store

# Two 128-bit accesses a thread to each 16-bit tensor. `scale` reads one tensor only, so it takes twice that.
_TILE = 2048
_SCALE_TILE = 4096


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
    table = Table([dst, src], _TILE)
    launch(
        accumulate_kernel,
        table.device,
        table.tiles,
        table.upload(),
        table.entries,
        *scalar_arguments(scale),
        DST=DTYPES[dst[0].dtype],
        SRC=DTYPES[src[0].dtype],
        WIDE=DTYPES[compute_dtype(dst[0], src[0])],
        OVERWRITE=bool(overwrite),
        TILE=_TILE,
    )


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
    table = Table([dst, first, second], _TILE)
    launch(
        add_cast_kernel,
        table.device,
        table.tiles,
        table.upload(),
        table.entries,
        *scalar_arguments(scale),
        DST=DTYPES[dst[0].dtype],
        FIRST=DTYPES[first[0].dtype],
        SECOND=DTYPES[second[0].dtype],
        WIDE=DTYPES[compute_dtype(dst[0], first[0], second[0])],
        TILE=_TILE,
    )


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
    factor = read_scalar(scalar, scalar_size).to(WIDE)
    if factor == 1:
        return
    entry, start, count = locate(table, entries, TILE)
    values = address_of(table, entries, entry, start, 0, DTYPE)
    if is_fast(values, count, TILE):
        _accumulate_tile(values, values, tl.arange(0, TILE), count, factor, DTYPE, DTYPE, True, True)
    else:
        done = count * 0
        while done < count:
            _accumulate_tile(values, values, piece(done, TILE), count, factor, DTYPE, DTYPE, True, False)
            done += TILE // PIECES


def scale(tensors: Sequence[Tensor], factor: Scalar) -> None:
    if not isinstance(factor, Tensor) and factor == 1:
        return
    table = Table([tensors], _SCALE_TILE)
    launch(
        scale_kernel,
        table.device,
        table.tiles,
        table.upload(),
        table.entries,
        *scalar_arguments(factor),
        DTYPE=DTYPES[tensors[0].dtype],
        WIDE=DTYPES[compute_dtype(tensors[0])],
        TILE=_SCALE_TILE,
    )
