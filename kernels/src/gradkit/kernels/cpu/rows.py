"""The loops at the two ends of a wire. Rows add up a block at a time in scratch memory."""

import math
from typing import Any

import numpy as np

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES
from gradkit.kernels.cpu.compiling import Span, helper
from gradkit.kernels.cpu.elementwise import write_block
from gradkit.kernels.cpu.formats import load, store
from gradkit.kernels.cpu.intrinsics import (
    BLOCK_ELEMENTS,
    add_square,
    floats_at,
    from_bits,
    like,
    prefetch,
    scratch_like,
    size_bits,
)

Writing = tuple[bool, bool]  # whether to overwrite, and whether to do so past the cache

_LEVELS = np.float32(127)
_ZERO, _ONE = np.float32(0), np.float32(1)


def sum_rows(
    span: Span, dst: Any, first: Any, rows: Any, offsets: Any, scale: float, writing: Writing, squares: Any
) -> None:
    """Adds the rows that start at `rows[offset]` to the row `first`."""
    total, block, span_squares = scratch_like(scale), scratch_like(dst), 0.0
    second, row_count, stride = offsets
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        count = min(BLOCK_ELEMENTS, span.stop - start)
        prefetch(first, start)
        if second == row_count:
            for i in range(count):
                total[i] = load(first, start + i)
        else:
            prefetch(rows, second * stride + start)
            for i in range(count):
                total[i] = like(scale, load(first, start + i)) + load(rows, second * stride + start + i)
        for row in range(second + 1, row_count):
            prefetch(rows, row * stride + start)
            for i in range(count):
                total[i] += load(rows, row * stride + start + i)
        span_squares += _store_sum(dst, start, count, total, scale, writing, block)
    squares[span.number] = span_squares


def sum_int8(
    span: Span, dst: Any, first: Any, rows: Any, offsets: Any, scale: float, writing: Writing, squares: Any
) -> None:
    total, block, span_squares = scratch_like(scale), scratch_like(dst), 0.0
    for start in range(span.start, span.stop, INT8_BLOCK):
        levels_at, step_at = _locate(start)
        prefetch(first, levels_at)
        step = floats_at(first, step_at)[0]
        for i in range(INT8_BLOCK):
            total[i] = np.float32(first[levels_at + i]) * step
        for row in range(offsets[0], offsets[1]):
            prefetch(rows, row * offsets[2] + levels_at)
            step = floats_at(rows, row * offsets[2] + step_at)[0]
            for i in range(INT8_BLOCK):
                total[i] += np.float32(rows[row * offsets[2] + levels_at + i]) * step
        span_squares += _store_sum(
            dst, start, min(INT8_BLOCK, span.stop - start), total, scale, writing, block
        )
    squares[span.number] = span_squares


def pack_int8(span: Span, values: Any, payload: Any, residual: Any, scale: float) -> None:
    exact = scratch_like(scale)
    frames_end = (span.stop + INT8_FRAME - 1) // INT8_FRAME * INT8_FRAME
    for start in range(span.start, frames_end, INT8_BLOCK):
        count = max(0, min(INT8_BLOCK, span.stop - start))
        prefetch(values, start)
        if residual is not None:
            prefetch(residual, start)
        largest = size_bits(_ZERO)
        for i in range(count):
            value = load(values, start + i) * scale
            if residual is not None:
                value += residual[start + i]
            exact[i] = value
            largest = max(largest, size_bits(value))
        for i in range(count, INT8_BLOCK):
            exact[i] = _ZERO
        levels_at, step_at = _locate(start)
        step = from_bits(largest) / _LEVELS
        floats_at(payload, step_at)[0] = step
        _quantize(payload, levels_at, exact, step)
        if residual is not None:
            for i in range(count):
                residual[start + i] = exact[i]


@helper
def _quantize(payload: Any, levels_at: int, exact: Any, step: Any) -> None:
    """Writes the levels of one block, and leaves what they miss in `exact`."""
    prefetch(payload, levels_at)
    if not math.isfinite(step):
        for i in range(INT8_BLOCK):
            payload[levels_at + i], exact[i] = 1, _ZERO
        return
    divisor = step if step else _ONE
    for i in range(INT8_BLOCK):
        level = min(max(np.rint(exact[i] / divisor), -_LEVELS), _LEVELS)
        payload[levels_at + i] = np.int32(level)
        exact[i] -= level * step


@helper
def _locate(start: int) -> tuple[int, int]:
    """The byte offsets of the levels and of the step of the block that begins at value `start`."""
    frame, within = start // INT8_FRAME * INT8_FRAME_BYTES, start % INT8_FRAME
    return frame + within, frame + INT8_FRAME + 4 * (within // INT8_BLOCK)


@helper
def _store_sum(
    dst: Any, start: int, count: int, total: Any, scale: float, writing: Writing, block: Any
) -> float:
    overwrite, streaming = writing
    squares = 0.0
    for i in range(count):
        value = total[i] * scale
        store(block, i, value if overwrite else load(dst, start + i) + value)
        stored = np.float64(load(block, i))
        squares = add_square(squares, stored)
    write_block(dst, start, block, count, overwrite and streaming)
    return squares
