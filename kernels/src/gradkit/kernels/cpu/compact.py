"""Writing compact sums on the CPU, which takes a whole block at a time. `load` reads them as any dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkit.kernels.compact import BLOCK, BLOCK_BITS, LEAST_EXPONENT, TOP
from gradkit.kernels.cpu import vectors
from gradkit.kernels.cpu.intrinsics import from_bits, helper, magnitude_bits
from gradkit.kernels.cpu.memory import store
from gradkit.kernels.cpu.spans import Loop, Span, named_after
from gradkit.kernels.cpu.vectors import LANES, Rest, Whole, add_squares, bits_of, lanes_like, where_less

_FRACTION_BITS, _BIAS = 23, 127
_ZERO = np.float32(0)


def over_blocks(squares: bool = False) -> Callable[[Callable[..., Any]], Loop]:
    """Turns `function(at, dst, *operands)` into `loop(span, dst, *operands, streaming)`.

    The loop stores what the function returns in the compact `dst`. With `squares`, it returns their sum.
    """

    def make_loop(function: Callable[..., Any]) -> Loop:
        values_at = helper(function)

        @helper
        def write(totals: Any, places: Any, operands: Any, streaming: bool) -> Any:
            first, second, third, fourth = places
            a = lanes_like(_ZERO, values_at(first, *operands))
            b = lanes_like(_ZERO, values_at(second, *operands))
            c = lanes_like(_ZERO, values_at(third, *operands))
            d = lanes_like(_ZERO, values_at(fourth, *operands))
            (codes, exponents), exponent = operands[0], _exponent_for(a, b, c, d)
            exponents[first.start >> BLOCK_BITS] = exponent
            power, inverse = _power_of_two(exponent), _power_of_two(2 * _BIAS - exponent)
            a = store(codes, first, a * inverse, streaming) * power
            b = store(codes, second, b * inverse, streaming) * power
            c = store(codes, third, c * inverse, streaming) * power
            d = store(codes, fourth, d * inverse, streaming) * power
            if squares:
                return add_squares(add_squares(add_squares(add_squares(totals, a), b), c), d)
            return totals

        @named_after(function)
        def loop(span: Span, *operands: Any) -> Any:
            totals, left_over = lanes_like(0.0, 0.0), (span.stop - span.start) % BLOCK
            last = span.stop - left_over
            for i in range(span.start, last, BLOCK):
                whole = Whole(i), Whole(i + LANES), Whole(i + 2 * LANES), Whole(i + 3 * LANES)
                totals = write(totals, whole, operands[:-1], operands[-1])
            if left_over:
                rest = _part(last, 0, left_over), _part(last, 1, left_over)
                rests = (*rest, _part(last, 2, left_over), _part(last, 3, left_over))
                totals = write(totals, rests, operands[:-1], False)
            return vectors.sum_lanes(totals)

        return loop

    return make_loop


@helper
def _part(block: int, number: int, length: int) -> Rest:
    return Rest(block + number * LANES, max(0, min(length - number * LANES, LANES)))


@helper
def _exponent_for(a: Any, b: Any, c: Any, d: Any) -> int:
    raised = _larger(_larger(_raised(a), _raised(b)), _larger(_raised(c), _raised(d)))
    largest = magnitude_bits(vectors.largest_magnitude(vectors.with_bits(raised))) >> _FRACTION_BITS
    return int(max(largest - 1 - TOP, LEAST_EXPONENT))


@helper
def _raised(values: Any) -> Any:
    """The bits of each exponent plus one, which for an inf or a NaN wraps to zero."""
    return bits_of(values) + (1 << _FRACTION_BITS) & 0xFF << _FRACTION_BITS


@helper
def _larger(left: Any, right: Any) -> Any:
    return where_less(left, right, right, left)


@helper
def _power_of_two(exponent: int) -> Any:
    return from_bits(np.int32(exponent << _FRACTION_BITS))
