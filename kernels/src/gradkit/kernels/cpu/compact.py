"""Writing compact sums on the CPU, which takes a whole block at a time. `load` reads them as any dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkit.kernels.compact import BLOCK, BLOCK_BITS, LEAST_EXPONENT, TOP
from gradkit.kernels.cpu import vectors
from gradkit.kernels.cpu.intrinsics import from_bits, helper, magnitude_bits, scratch_of
from gradkit.kernels.cpu.memory import recall, stash, store
from gradkit.kernels.cpu.spans import Loop, Span, named_after
from gradkit.kernels.cpu.vectors import LANES, Rest, Whole, bits_of, lanes_like, where_less

# A block's exponent takes long to find. So this many values wait on the stack, while more are computed.
_RUN = 256
_scratch_for_run = scratch_of(_RUN)
_FRACTION_BITS, _BIAS, _INF_BITS = 23, 127, 0x7F800000
_ZERO = np.float32(0)


def over_blocks(squares: bool = False) -> Callable[[Callable[..., Any]], Loop]:
    """Turns `function(at, dst, *operands)` into `loop(span, dst, *operands, streaming)`.

    The loop stores what the function returns in the compact `dst`. With `squares`, it returns their sum.
    """

    def make_loop(function: Callable[..., Any]) -> Loop:
        values_at = helper(function)

        @helper
        def compute(place: Any, start: int, length: int, operands: Any, room: Any) -> None:
            largest, first = lanes_like(_ZERO, _ZERO), start & _RUN - 1
            for i in range(0, BLOCK, LANES):
                value = lanes_like(_ZERO, values_at(place(start + i, length - i), *operands))
                stash(room, first + i, value)
                largest = vectors.larger_magnitude(largest, value)
            operands[0][1][start >> BLOCK_BITS] = _exponent_for(largest, room, first)

        @helper
        def write(place: Any, start: int, length: int, dst: Any, room: Any, streaming: bool) -> Any:
            (codes, exponents), total = dst, lanes_like(_ZERO, _ZERO)
            exponent = np.int32(exponents[start >> BLOCK_BITS])
            for i in range(0, BLOCK, LANES):
                value = recall(room, (start & _RUN - 1) + i) * _power_of_two(2 * _BIAS - exponent)
                total = vectors.add_squares(
                    total, store(codes, place(start + i, length - i), value, streaming)
                )
            # A code's square is exact in fp32, so only three sums have rounded.
            return total * np.float64(_power_of_two(exponent)) ** 2

        @named_after(function)
        def loop(span: Span, *arguments: Any) -> Any:
            dst, operands, streaming, room = arguments[0], arguments[:-1], arguments[-1], _scratch_for_run()
            totals, left_over = lanes_like(0.0, 0.0), (span.stop - span.start) % BLOCK
            end = span.stop - left_over
            for first in range(span.start, end, _RUN):
                blocks = range(first, min(first + _RUN, end), BLOCK)
                for start in blocks:
                    compute(_whole, start, BLOCK, operands, room)
                for start in blocks:
                    totals = totals + write(_whole, start, BLOCK, dst, room, streaming)
            if left_over:
                compute(_rest, end, left_over, operands, room)
                totals = totals + write(_rest, end, left_over, dst, room, False)
            return vectors.sum_lanes(totals) if squares else 0.0

        return loop

    return make_loop


@helper
def _whole(start: int, length: int) -> Whole:
    return Whole(start)


@helper
def _rest(start: int, length: int) -> Rest:
    return Rest(start, max(0, min(length, LANES)))


@helper
def _exponent_for(largest: Any, room: Any, first: int) -> int:
    bits = magnitude_bits(vectors.largest_magnitude(largest))
    if bits >= _INF_BITS:
        largest = zeros = lanes_like(_ZERO, _ZERO)
        for i in range(0, BLOCK, LANES):
            value = recall(room, first + i)
            finite = where_less(bits_of(value) & _INF_BITS, _INF_BITS, value, zeros)
            largest = vectors.larger_magnitude(largest, finite)
        bits = magnitude_bits(vectors.largest_magnitude(largest))
    return int(max(bits >> _FRACTION_BITS, TOP + LEAST_EXPONENT) - TOP)


@helper
def _power_of_two(exponent: Any) -> Any:
    return from_bits(np.int32(exponent << _FRACTION_BITS))
