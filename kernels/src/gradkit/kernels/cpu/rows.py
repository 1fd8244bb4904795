"""The loops at the two ends of a wire."""

import math
from typing import Any

import numpy as np

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES
from gradkit.kernels.cpu.intrinsics import floats_at, helper, scratch_for_block
from gradkit.kernels.cpu.memory import load, shifted, store
from gradkit.kernels.cpu.spans import Span, over_span
from gradkit.kernels.cpu.vectors import (
    LANES,
    Place,
    Rest,
    Whole,
    lanes_like,
    larger_size,
    largest_size,
    rounded_within,
)

Offsets = tuple[int, int, int]  # the first row to add, the number of rows, and their stride
Writing = tuple[bool, bool]  # whether to overwrite, and whether to do so past the cache

# Shifts, since Python's rules for dividing negative numbers would cost as much as the unpacking.
_FRAME_BITS, _BLOCK_BITS = int(math.log2(INT8_FRAME)), int(math.log2(INT8_BLOCK))
_LEVELS = np.float32(127)
_ZERO, _ONE = np.float32(0), np.float32(1)


def sum_rows(
    span: Span,
    dst: Any,
    first: Any,
    rows: Any,
    offsets: Offsets,
    scale: float,
    writing: Writing,
    squares: Any,
) -> None:
    """Adds `rows` to the row `first`."""
    squares[span.number] = _sum_rows(span, dst, first, rows, offsets, scale, writing)


def sum_int8(
    span: Span,
    dst: Any,
    first: Any,
    rows: Any,
    offsets: Offsets,
    scale: float,
    writing: Writing,
    squares: Any,
) -> None:
    squares[span.number] = _sum_int8(span, dst, first, rows, offsets, scale, writing)


def pack_int8(span: Span, values: Any, payload: Any, residual: Any, scale: float) -> None:
    exact = scratch_for_block()
    frames_end = (span.stop + INT8_FRAME - 1) // INT8_FRAME * INT8_FRAME
    for start in range(span.start, frames_end, INT8_BLOCK):
        count, largest = span.stop - start, lanes_like(_ZERO, _ZERO)
        for i in range(0, INT8_BLOCK, LANES):
            if i + LANES <= count:
                value = _to_send(Whole(start + i), values, residual, scale)
            else:
                left = max(0, count - i)
                value = _to_send(Rest(start + i, left), values, residual, scale)
                value = store(exact, Rest(i, left), value, False)  # pads with zeros, whatever the scale
            largest = larger_size(largest, store(exact, Whole(i), value, False))
        levels_at, step_at = _locate(start)
        step = floats_at(payload, step_at)[0] = largest_size(largest) / _LEVELS
        for i in range(0, INT8_BLOCK, LANES):
            missed = _quantize(payload, Whole(levels_at + i), load(exact, Whole(i)), step)
            if residual is not None:
                if i + LANES <= count:
                    store(residual, Whole(start + i), missed, False)
                else:
                    store(residual, Rest(start + i, max(0, count - i)), missed, False)


@helper
@over_span()
def _sum_rows(
    at: Place, dst: Any, first: Any, rows: Any, offsets: Offsets, scale: float, writing: Writing
) -> Any:
    total = lanes_like(scale, load(first, at))
    second, row_count, stride = offsets
    if second < row_count:  # outside the loop, whose set-up would cost a sum of two rows 6%
        total = total + load(shifted(rows, second * stride), at)
    for row in range(second + 1, row_count):
        total = total + load(shifted(rows, row * stride), at)
    return _write_sum(dst, at, total * scale, writing)


@helper
@over_span()
def _sum_int8(
    at: Place, dst: Any, first: Any, rows: Any, offsets: Offsets, scale: float, writing: Writing
) -> Any:
    total = lanes_like(scale, _unpacked(first, at.start))
    for row in range(offsets[0], offsets[1]):
        total = total + _unpacked(shifted(rows, row * offsets[2]), at.start)
    return _write_sum(dst, at, total * scale, writing)


@helper
def _write_sum(dst: Any, at: Place, total: Any, writing: Writing) -> Any:
    overwrite, streaming = writing
    return store(dst, at, total if overwrite else load(dst, at) + total, overwrite and streaming)


@helper
def _unpacked(payload: Any, start: int) -> Any:
    """A payload is whole frames, so a whole vector can be read even at the end of the values."""
    levels_at, step_at = _locate(start)
    return load(payload, Whole(levels_at)) * floats_at(payload, step_at)[0]


@helper
def _to_send(at: Place, values: Any, residual: Any, scale: float) -> Any:
    value = load(values, at) * scale
    return value if residual is None else value + load(residual, at)


@helper
def _quantize(payload: Any, at: Whole, exact: Any, step: Any) -> Any:
    """Writes the levels, and returns what they miss."""
    if not math.isfinite(step):
        store(payload, at, _ONE, False)
        return lanes_like(_ZERO, _ZERO)
    levels = rounded_within(exact / (step if step else _ONE), _LEVELS)
    store(payload, at, levels, False)
    return exact - levels * step


@helper
def _locate(start: int) -> tuple[int, int]:
    """The byte offsets of the level of value `start`, and of its block's step."""
    frame, within = (start >> _FRAME_BITS) * INT8_FRAME_BYTES, start & INT8_FRAME - 1
    return frame + within, frame + INT8_FRAME + 4 * (within >> _BLOCK_BITS)
