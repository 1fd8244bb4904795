"""Packing and summing rows in Triton. A tile is a matrix with one int8 block, and so one scale, to a line."""

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES, compute_dtype
from gradkit.kernels.triton.launch import (
    DTYPES,
    device_function,
    float_bits,
    kernel,
    launch,
    register_budget,
    warps_for,
)
from gradkit.kernels.triton.sums import MERGE_TILING, THREADS, sum_of_parts, sum_of_powers
from gradkit.kernels.triton.tiles import (
    PIECES,
    ROUNDER,
    is_fast,
    is_finite,
    load,
    magnitude_bits,
    narrow,
    store,
    widen,
)

# 16 values a thread, which is one 128-bit access of int8. The masked path takes a frame at a time.
_TILE, _WARPS = PIECES.value * INT8_FRAME, 8

_BLOCK = tl.constexpr(INT8_BLOCK)
_FRAME = tl.constexpr(INT8_FRAME)
_FRAME_BYTES = tl.constexpr(INT8_FRAME_BYTES)
_FRAME_BLOCKS = tl.constexpr(INT8_FRAME // INT8_BLOCK)


@device_function
def _span(length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The element at which this program's tile starts, and how many it holds."""
    start = tl.program_id(0).to(tl.int64) * TILE
    return start, tl.minimum(length - start, TILE).to(tl.int32)


@device_function
def _bytes_in(count: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The size of `count` values. int8 is counted in whole frames."""
    if tl.int8 == DTYPE:
        size = (count + (_FRAME - 1)) // _FRAME * _FRAME_BYTES
    else:
        size = count * (DTYPE.primitive_bitwidth // 8)
    return size


@device_function
def _offsets(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE // _BLOCK)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]


@device_function
def _frame_offsets(TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where a tile's levels lie in its frames, in bytes, and where its scales do, in fp32 values."""
    lines = tl.arange(0, TILE // _BLOCK)
    frames = lines // _FRAME_BLOCKS * _FRAME_BYTES
    blocks = lines % _FRAME_BLOCKS
    levels = (frames + blocks * _BLOCK)[:, None] + tl.arange(0, _BLOCK)[None, :]
    return levels, (frames + _FRAME) // 4 + blocks


@device_function
def _load_row(
    address: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    if tl.int8 == ROWS:
        level_offsets, scale_offsets = _frame_offsets(TILE)
        size = _bytes_in(count, ROWS)
        block_scales = load(address, scale_offsets, size // 4, tl.float32, WIDE, False)
        values = load(address, level_offsets, size, ROWS, WIDE, FAST) * block_scales[:, None]
    else:
        values = load(address, _offsets(TILE), count, ROWS, WIDE, FAST)
    return values


@device_function
def _sum_tile(
    dst: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    rows_left: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    DST: tl.constexpr,
    ROWS: tl.constexpr,
    OVERWRITE: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    offsets = _offsets(TILE)
    if not OVERWRITE:
        before = load(dst, offsets, count, DST, scale.dtype, FAST)  # early, to travel with the first row
    total = _load_row(first, count, ROWS, scale.dtype, TILE, FAST)
    while rows_left > 0:
        total += _load_row(row, count, ROWS, scale.dtype, TILE, FAST)
        row += stride
        rows_left -= 1
    total *= scale
    if not OVERWRITE:
        total = before + total
    stored = narrow(total, DST)
    store(dst, offsets, count, stored, FAST)
    return stored


@device_function
def _store_squares(parts: tl.tensor, values: tl.tensor, RUN: tl.constexpr) -> None:
    squares = tl.sum(values * values) if values.dtype == tl.float64 else sum_of_powers(values, 2, RUN)
    tl.store(parts.to(tl.pointer_type(tl.float64)) + tl.program_id(0), squares)


@kernel
def sum_rows_kernel(
    parts: tl.int64,
    dst: tl.int64,
    length: tl.int64,
    first: tl.int64,
    others: tl.int64,
    stride: tl.int64,
    other_count: tl.int64,
    scale_bits: tl.int64,
    DST: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERWRITE: tl.constexpr,
    SQUARES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    scale = scale_bits.to(tl.float64, bitcast=True).to(WIDE)
    start, count = _span(length, TILE)
    dst += _bytes_in(start, DST)
    first += _bytes_in(start, ROWS)
    others += _bytes_in(start, ROWS)
    left = other_count.to(tl.int32)
    SQUARED: tl.constexpr = tl.float64 if tl.float64 == DST else tl.float32
    if is_fast(dst | first | others | stride, count, TILE):
        stored = _sum_tile(dst, first, others, stride, left, count, scale, DST, ROWS, OVERWRITE, TILE, True)
        if SQUARES:
            BITS: tl.constexpr = min(DST.primitive_bitwidth, ROWS.primitive_bitwidth)
            _store_squares(parts, widen(stored, SQUARED), 128 // BITS)
    else:
        frame, rest = dst, count
        while rest > 0:
            _sum_tile(frame, first, others, stride, left, rest, scale, DST, ROWS, OVERWRITE, _FRAME, False)
            frame += _bytes_in(_FRAME, DST)
            first += _bytes_in(_FRAME, ROWS)
            others += _bytes_in(_FRAME, ROWS)
            rest -= _FRAME
        if SQUARES:
            # A sum for each frame would widen every fourth value, so the whole tile is read back.
            tl.debug_barrier()  # other threads may have written it
            _store_squares(parts, load(dst, tl.arange(0, TILE), count, DST, SQUARED, False), 1)


@kernel
def total_kernel(total: tl.int64, parts: tl.int64, count: tl.int64, TILE: tl.constexpr) -> None:
    found = sum_of_parts(parts.to(tl.pointer_type(tl.float64)), count.to(tl.int32), TILE)
    tl.store(total.to(tl.pointer_type(tl.float64)), found)


def sum_rows(
    dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool, *, squares: bool = True
) -> Tensor | None:
    """Sums rows of floats, or of int8 frames if they are bytes."""
    wide = compute_dtype(dst, rows)
    tile = _TILE // 2 if wide == torch.float64 else _TILE  # fp64 values take two registers each
    tiles = -(-dst.numel() // tile)
    parts = torch.empty(tiles, dtype=torch.float64, device=dst.device) if squares else None
    first, others = (rows[0], rows[1:]) if own is None else (own, rows)
    launch(
        sum_rows_kernel,
        dst.device,
        tiles,
        0 if parts is None else parts,
        dst,
        dst.numel(),
        first,
        others if len(others) else first,
        others.stride(0) * others.element_size() if len(others) > 1 else 0,  # if unused, it must not misalign
        len(others),
        float_bits(scale),
        DST=DTYPES[dst.dtype],
        ROWS=DTYPES[rows.dtype],
        WIDE=DTYPES[wide],
        OVERWRITE=bool(overwrite),
        SQUARES=squares,
        TILE=tile,
        num_warps=warps_for(THREADS),
        **(register_budget() if wide == torch.float64 else {}),
    )
    if parts is None:
        return None
    total, (merge_tile, merge_warps) = parts.new_empty(()), MERGE_TILING
    launch(total_kernel, dst.device, 1, total, parts, tiles, TILE=merge_tile, num_warps=merge_warps)
    return total


@device_function
def _pack_tile(
    payload: tl.tensor,
    values: tl.tensor,
    residual: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    VALUES: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    offsets = _offsets(TILE)
    exact = load(values, offsets, count, VALUES, tl.float32, FAST) * scale
    if RESIDUAL:
        exact += load(residual, offsets, count, tl.float32, tl.float32, FAST)
    if not FAST:
        exact = tl.where(offsets < count, exact, 0.0)  # padding is zero even under an infinite scale
    block_scales = tl.div_rn(tl.max(magnitude_bits(exact), 1).to(tl.float32, bitcast=True), 127.0)
    finite = is_finite(block_scales)[:, None]
    ratios = tl.div_rn(exact, tl.where(block_scales == 0, 1.0, block_scales)[:, None])
    rounded = tl.where(finite, tl.minimum(tl.maximum(ratios, -127.0), 127.0), 1.0) + ROUNDER
    level_offsets, scale_offsets = _frame_offsets(TILE)
    size = _bytes_in(count, tl.int8)
    store(payload, level_offsets, size, rounded.to(tl.int32, bitcast=True).to(tl.int8), FAST)
    store(payload, scale_offsets, size // 4, block_scales, False)
    if RESIDUAL:
        lost = exact - (rounded - ROUNDER) * block_scales[:, None] + 0.0  # the reference never leaves -0
        store(residual, offsets, count, tl.where(finite, lost, 0.0), FAST)


@kernel
def pack_int8_kernel(
    payload: tl.int64,
    values: tl.int64,
    residual: tl.int64,
    length: tl.int64,
    scale_bits: tl.int64,
    VALUES: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    scale = scale_bits.to(tl.float64, bitcast=True).to(tl.float32)
    start, count = _span(length, TILE)
    payload += _bytes_in(start, tl.int8)
    values += _bytes_in(start, VALUES)
    residual += _bytes_in(start, tl.float32)
    if is_fast(payload | values | residual, count, TILE):
        _pack_tile(payload, values, residual, count, scale, VALUES, RESIDUAL, TILE, True)
    else:
        while count > 0:
            _pack_tile(payload, values, residual, count, scale, VALUES, RESIDUAL, _FRAME, False)
            payload += _bytes_in(_FRAME, tl.int8)
            values += _bytes_in(_FRAME, VALUES)
            residual += _bytes_in(_FRAME, tl.float32)
            count -= _FRAME


def pack_int8(payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
    launch(
        pack_int8_kernel,
        values.device,
        -(-values.numel() // _TILE),
        payload,
        values,
        0 if residual is None else residual,
        values.numel(),
        float_bits(scale),
        VALUES=DTYPES[values.dtype],
        RESIDUAL=residual is not None,
        TILE=_TILE,
        num_warps=_WARPS,
    )
