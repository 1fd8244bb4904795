"""Packing and summing rows in Triton. A tile is a matrix with one int8 block, and so one scale, to a line."""

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES, compute_dtype
from gradkit.kernels.compact import addresses_of, format_of
from gradkit.kernels.float_bits import float_bits
from gradkit.kernels.triton import tiles
from gradkit.kernels.triton.launch import DTYPES, device_function, kernel, launch, register_budget, warps_for
from gradkit.kernels.triton.sums import MERGE_TILING, THREADS, sum_of_parts, sum_of_powers
from gradkit.kernels.triton.tiles import ROUNDER, Operand, Position, is_fast, load, operand_at, store

# 16 values a thread, which is one 128-bit access of int8. The masked path takes a frame at a time.
_TILE, _WARPS = tiles.PIECES.value * INT8_FRAME, 8

_BLOCK = tl.constexpr(INT8_BLOCK)
_FRAME = tl.constexpr(INT8_FRAME)
_FRAME_BYTES = tl.constexpr(INT8_FRAME_BYTES)
_FRAME_BLOCKS = tl.constexpr(INT8_FRAME // INT8_BLOCK)


@device_function
def _bytes_in(count: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The size of `count` values. Bytes hold int8 levels, and are counted in whole frames."""
    if tl.uint8 == DTYPE:
        size = (count + (_FRAME - 1)) // _FRAME * _FRAME_BYTES
    else:
        size = count * (tiles.bits_in(DTYPE) // 8)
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
def _load_row(address: tl.tensor, at: Position, ROWS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    if tl.uint8 == ROWS:
        level_offsets, scale_offsets = _frame_offsets(at.offsets.numel)
        size = _bytes_in(at.length, ROWS)
        block_scales = load(operand_at(address, tl.float32), Position(scale_offsets, size // 4, False), WIDE)
        levels = load(operand_at(address, tl.int8), Position(level_offsets, size, at.FAST), WIDE)
        values = levels * block_scales[:, None]
    else:
        values = load(operand_at(address, ROWS), at, WIDE)
    return values


@device_function
def _sum(
    at: Position, dst: Operand, rows: tl.tuple, scale: tl.tensor, ROWS: tl.constexpr, OVERWRITE: tl.constexpr
) -> tl.tensor:
    first, row, stride, rows_left = rows
    if not OVERWRITE:
        before = load(dst, at, scale.dtype)  # early, to travel with the first row
    total = _load_row(first, at, ROWS, scale.dtype)
    while rows_left > 0:
        total += _load_row(row, at, ROWS, scale.dtype)
        row += stride
        rows_left -= 1
    total *= scale
    return store(dst, at, total if OVERWRITE else before + total)


@device_function
def _store_squares(parts: tl.tensor, values: tl.tensor, RUN: tl.constexpr) -> None:
    squares = tl.sum(values * values) if values.dtype == tl.float64 else sum_of_powers(values, 2, RUN)
    tl.store(tiles.pointer_to(parts, tl.float64) + tl.program_id(0), squares)


@kernel
def sum_rows_kernel(
    parts: tl.int64,
    dst: tl.int64,
    exponents: tl.int64,
    length: tl.int64,
    first: tl.int64,
    others: tl.int64,
    stride: tl.int64,
    other_count: tl.int64,
    scale_bits: tl.int64,
    DST: tl.constexpr,
    ROWS: tl.constexpr,
    OVERWRITE: tl.constexpr,
    SQUARES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    scale = scale_bits.to(tl.float64, bitcast=True).to(tiles.wide_for(DST, ROWS))
    start, count = tiles.tile_of_vector(length, TILE)
    target = operand_at(dst, DST, start, exponents)
    first += _bytes_in(start, ROWS)
    others += _bytes_in(start, ROWS)
    left = other_count.to(tl.int32)
    SQUARED: tl.constexpr = tiles.wide_for(DST)
    if is_fast(target.address | first | others | stride, count, TILE):
        rows = first, others, stride, left
        stored = _sum(Position(_offsets(TILE), count, True), target, rows, scale, ROWS, OVERWRITE)
        if SQUARES:
            BITS: tl.constexpr = min(tiles.bits_in(DST), ROWS.primitive_bitwidth)
            _store_squares(parts, tiles.widen(stored, SQUARED), 128 // BITS)
    else:
        rest = count
        while rest > 0:
            rows = first, others, stride, left
            frame = operand_at(target.address, DST, count - rest, target.exponents)
            _sum(Position(_offsets(_FRAME), rest, False), frame, rows, scale, ROWS, OVERWRITE)
            first += _bytes_in(_FRAME, ROWS)
            others += _bytes_in(_FRAME, ROWS)
            rest -= _FRAME
        if SQUARES:
            # A sum for each frame would widen every fourth value, so the whole tile is read back.
            tl.debug_barrier()  # other threads may have written it
            written = load(target, Position(tl.arange(0, TILE), count, False), SQUARED)
            _store_squares(parts, written, 1)


@kernel
def total_kernel(total: tl.int64, parts: tl.int64, count: tl.int64, TILE: tl.constexpr) -> None:
    found = sum_of_parts(tiles.pointer_to(parts, tl.float64), count.to(tl.int32), TILE)
    tl.store(tiles.pointer_to(total, tl.float64), found)


def _addresses(vector: Tensor) -> tuple[int, ...]:
    """Of its elements, and of its exponents or else 0."""
    return (*addresses_of(vector), 0)[:2]


def sum_rows(
    dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool, *, squares: bool = True
) -> Tensor | None:
    """Sums rows of floats, or of int8 frames if they are bytes."""
    wide = compute_dtype(dst, rows)
    tile = _TILE // 2 if wide == torch.float64 else _TILE  # fp64 values take two registers each
    programs = -(-dst.numel() // tile)
    parts = torch.empty(programs, dtype=torch.float64, device=dst.device) if squares else None
    first, others = (rows[0], rows[1:]) if own is None else (own, rows)
    launch(
        sum_rows_kernel,
        dst.device,
        programs,
        *(parts, *_addresses(dst), dst.numel(), first, others if len(others) else first),
        others.stride(0) * others.element_size() if len(others) > 1 else 0,  # if unused, it must not misalign
        len(others),
        float_bits(scale),
        DST=DTYPES[format_of(dst)],
        ROWS=DTYPES[rows.dtype],
        OVERWRITE=bool(overwrite),
        SQUARES=squares,
        TILE=tile,
        num_warps=warps_for(THREADS),
        **(register_budget() if wide == torch.float64 else {}),
    )
    if parts is None:
        return None
    total, (merge_tile, merge_warps) = parts.new_empty(()), MERGE_TILING
    launch(total_kernel, dst.device, 1, total, parts, programs, TILE=merge_tile, num_warps=merge_warps)
    return total


@device_function
def _pack(
    at: Position, values: Operand, addresses: tl.tuple, scale: tl.tensor, RESIDUAL: tl.constexpr
) -> None:
    payload, residual = addresses
    exact = load(values, at, tl.float32) * scale
    if RESIDUAL:
        exact += load(operand_at(residual, tl.float32), at, tl.float32)
    if not at.FAST:
        exact = tl.where(at.offsets < at.length, exact, 0.0)  # padding is zero even under an infinite scale
    block_scales = tl.div_rn(tl.max(tiles.magnitude_bits(exact), 1).to(tl.float32, bitcast=True), 127.0)
    finite = tiles.is_finite(block_scales)[:, None]
    ratios = tl.div_rn(exact, tl.where(block_scales == 0, 1.0, block_scales)[:, None])
    rounded = tl.where(finite, tl.minimum(tl.maximum(ratios, -127.0), 127.0), 1.0) + ROUNDER
    level_offsets, scale_offsets = _frame_offsets(exact.numel)
    size = _bytes_in(at.length, tl.uint8)
    levels = rounded.to(tl.int32, bitcast=True).to(tl.int8)
    store(operand_at(payload, tl.int8), Position(level_offsets, size, at.FAST), levels)
    store(operand_at(payload, tl.float32), Position(scale_offsets, size // 4, False), block_scales)
    if RESIDUAL:
        lost = exact - (rounded - ROUNDER) * block_scales[:, None] + 0.0  # the reference never leaves -0
        store(operand_at(residual, tl.float32), at, tl.where(finite, lost, 0.0))


@kernel
def pack_int8_kernel(
    payload: tl.int64,
    values: tl.int64,
    exponents: tl.int64,
    residual: tl.int64,
    length: tl.int64,
    scale_bits: tl.int64,
    VALUES: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    scale = scale_bits.to(tl.float64, bitcast=True).to(tl.float32)
    start, count = tiles.tile_of_vector(length, TILE)
    payload += _bytes_in(start, tl.uint8)
    source = operand_at(values, VALUES, start, exponents)
    residual += _bytes_in(start, tl.float32)
    if is_fast(payload | source.address | residual, count, TILE):
        _pack(Position(_offsets(TILE), count, True), source, (payload, residual), scale, RESIDUAL)
    else:
        rest = count
        while rest > 0:
            frame = operand_at(source.address, VALUES, count - rest, source.exponents)
            _pack(Position(_offsets(_FRAME), rest, False), frame, (payload, residual), scale, RESIDUAL)
            payload += _bytes_in(_FRAME, tl.uint8)
            residual += _bytes_in(_FRAME, tl.float32)
            rest -= _FRAME


def pack_int8(payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
    launch(
        pack_int8_kernel,
        values.device,
        -(-values.numel() // _TILE),
        *(payload, *_addresses(values), residual, values.numel(), float_bits(scale)),
        VALUES=DTYPES[format_of(values)],
        RESIDUAL=residual is not None,
        TILE=_TILE,
        num_warps=_WARPS,
    )
