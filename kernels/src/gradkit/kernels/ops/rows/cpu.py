"""Packing and summing rows on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES
from gradkit.kernels.compact import Compact
from gradkit.kernels.cpu import vectors
from gradkit.kernels.cpu.compact import over_blocks
from gradkit.kernels.cpu.intrinsics import floats_at, helper, scratch_of, shifted
from gradkit.kernels.cpu.launch import operand, outgrows_cache, run
from gradkit.kernels.cpu.memory import fetch_ahead, load, recall, stash, store
from gradkit.kernels.cpu.spans import SPAN_ELEMENTS, Span, keeping_sums, named_after, over_span
from gradkit.kernels.cpu.vectors import LANES, Position, Rest, Whole, lanes_like

Offsets = tuple[int, int, int]  # the first row to add, the number of rows, and their stride


# Shifts, since Python's rules for dividing negative numbers would cost as much as the unpacking.
_FRAME_BITS, _BLOCK_BITS = int(math.log2(INT8_FRAME)), int(math.log2(INT8_BLOCK))
_scratch_for_block = scratch_of(INT8_BLOCK)
_LEVELS = np.float32(127)
_ZERO, _ONE = np.float32(0), np.float32(1)


def _summing(total: Callable[..., Any]) -> Callable[..., Tensor | None]:
    """The kernel that stores the rows' `total` at every place, and returns the sum of squares."""
    total_at = helper(total)

    def new_value(
        at: Position, dst: Any, first: Any, rows: Any, offsets: Offsets, scale: float, overwrite: bool
    ) -> Any:
        value = total_at(at, first, rows, offsets, scale) * scale
        return value if overwrite else load(dst, at) + value

    value_at = helper(new_value)

    def write(at: Position, *operands: Any) -> Any:
        return store(operands[0], at, value_at(at, *operands[:-1]), operands[-1])

    write_at = helper(write)

    def only_write(at: Position, *operands: Any) -> None:
        write_at(at, *operands)

    # By whether `dst` is compact, and whether the squares are wanted.
    loops = {
        (False, True): keeping_sums(over_span()(write)),
        (False, False): over_span()(only_write),
        (True, True): keeping_sums(over_blocks(squares=True)(new_value)),
        (True, False): over_blocks()(new_value),
    }
    for loop in loops.values():
        named_after(total)(loop)

    def launch(
        dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool, *, squares: bool = True
    ) -> Tensor | None:
        first, offsets = rows if own is None else own, (int(own is None), rows.shape[0], rows.stride(0))
        arguments = (
            offsets,
            operand(scale, dst, rows),
            bool(overwrite),
            bool(overwrite) and outgrows_cache([dst]),
        )
        # A lone row gets a loop of its own, with no test for more.
        columns = [[first], [rows] if offsets[0] < offsets[1] else None]
        loop = loops[isinstance(dst, Compact), bool(squares)]
        if not squares:
            run(loop, [dst], columns, *arguments)
            return None
        parts = np.empty(-(-dst.numel() // SPAN_ELEMENTS))
        run(loop, [dst], columns, *arguments, parts)
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.asarray(parts.sum()))

    return launch


@_summing
def sum_rows(at: Position, first: Any, rows: Any, offsets: Offsets, scale: float) -> Any:
    total = lanes_like(scale, load(first, at))
    if rows is not None:
        second, row_count, stride = offsets
        # Outside the loop, whose set-up would cost a sum of two rows 6%.
        total = total + load(shifted(rows, second * stride), at)
        for row in range(second + 1, row_count):
            total = total + load(shifted(rows, row * stride), at)
    return total


@_summing
def sum_int8(at: Position, first: Any, rows: Any, offsets: Offsets, scale: float) -> Any:
    total = lanes_like(scale, _unpacked(first, at.start))
    if rows is not None:
        for row in range(offsets[0], offsets[1]):
            total = total + _unpacked(shifted(rows, row * offsets[2]), at.start)
    return total


@helper
def _unpacked(payload: Any, start: int) -> Any:
    """A payload is whole frames, so a whole vector can be read even at the end of the values."""
    levels_at, scale_at = _locate(start)
    return load(payload, Whole(levels_at)) * floats_at(payload, scale_at)[0]


def pack_int8(payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
    run(_pack_int8, [values], [[payload], None if residual is None else [residual]], operand(scale, values))


def _pack_int8(span: Span, values: Any, payload: Any, residual: Any, scale: float) -> None:
    if span.stop - span.start == SPAN_ELEMENTS:
        return _pack_whole_span(span, values, payload, residual, scale)
    exact = _scratch_for_block()
    frames_end = (span.stop + INT8_FRAME - 1) // INT8_FRAME * INT8_FRAME
    for start in range(span.start, frames_end, INT8_BLOCK):
        count, largest = span.stop - start, lanes_like(_ZERO, _ZERO)
        for i in range(0, INT8_BLOCK, LANES):
            value = _padded(exact, start, i, count, values, residual, scale)
            largest = vectors.larger_magnitude(largest, store(exact, Whole(i), value, False))
        levels_at, scale_at = _locate(start)
        block_scale = floats_at(payload, scale_at)[0] = vectors.largest_magnitude(largest) / _LEVELS
        for i in range(0, INT8_BLOCK, LANES):
            missed = _quantize(payload, Whole(levels_at + i), load(exact, Whole(i)), block_scale)
            if residual is not None and i + LANES <= count:
                store(residual, Whole(start + i), missed, False)
            elif residual is not None:
                store(residual, Rest(start + i, max(0, count - i)), missed, False)


@helper
def _pack_whole_span(span: Span, values: Any, payload: Any, residual: Any, scale: float) -> None:
    """It reads the next block while it rounds this one, or memory would idle half of the time."""
    exact, largest = _scratch_for_block(), lanes_like(_ZERO, _ZERO)
    for i in range(0, INT8_BLOCK, LANES):
        value = _to_send(Whole(span.start + i), values, residual, scale)
        stash(exact, i, value)
        largest = vectors.larger_magnitude(largest, value)
    for start in range(span.start, span.stop, INT8_BLOCK):
        following = min(start + INT8_BLOCK, span.stop - INT8_BLOCK)  # the last is read once more, for nothing
        levels_at, scale_at = _locate(start)
        block_scale = floats_at(payload, scale_at)[0] = vectors.largest_magnitude(largest) / _LEVELS
        largest = lanes_like(_ZERO, _ZERO)
        for i in range(0, INT8_BLOCK, LANES):
            value = _to_send(Whole(following + i), values, residual, scale)
            fetch_ahead(payload, levels_at + i)
            missed = _quantize(payload, Whole(levels_at + i), recall(exact, i), block_scale)
            stash(exact, i, value)
            largest = vectors.larger_magnitude(largest, value)
            if residual is not None:
                store(residual, Whole(start + i), missed, False)


@helper
def _padded(exact: Any, start: int, i: int, count: int, values: Any, residual: Any, scale: float) -> Any:
    """Vector `i` of a block. From value `count` on it is zero, whatever the scale."""
    if i + LANES <= count:
        return _to_send(Whole(start + i), values, residual, scale)
    left = max(0, count - i)
    return store(exact, Rest(i, left), _to_send(Rest(start + i, left), values, residual, scale), False)


@helper
def _to_send(at: Position, values: Any, residual: Any, scale: float) -> Any:
    value = load(values, at) * scale
    return value if residual is None else value + load(residual, at)


@helper
def _quantize(payload: Any, at: Whole, exact: Any, block_scale: Any) -> Any:
    """Writes the levels, and returns what they miss."""
    if not math.isfinite(block_scale):
        store(payload, at, _ONE, False)
        return lanes_like(_ZERO, _ZERO)
    levels = vectors.rounded_within(exact / (block_scale if block_scale else _ONE), _LEVELS)
    store(payload, at, levels, False)
    return exact - levels * block_scale


@helper
def _locate(start: int) -> tuple[int, int]:
    """The byte offsets of the level of value `start`, and of its block's scale."""
    frame, within = (start >> _FRAME_BITS) * INT8_FRAME_BYTES, start & INT8_FRAME - 1
    return frame + within, frame + INT8_FRAME + 4 * (within >> _BLOCK_BITS)
