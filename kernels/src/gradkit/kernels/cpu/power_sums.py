"""The loops behind each norm order. Each writes the power sum `(scale, total)` of its span."""

import math
from typing import Any

import numpy as np

from gradkit.kernels.cpu.intrinsics import add_in_any_order, from_bits, helper, polynomial, size_bits
from gradkit.kernels.cpu.memory import load
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.spans import Loop, Span, over_span
from gradkit.kernels.cpu.vectors import Place

_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SMALLEST_NORMAL = 2.0**-1022
# Taylor series, cut where the next term is below 1e-14: log2((1 + s) / (1 - s)) / s in s * s, and 2 ** x.
_LOG2_SERIES = tuple(2 / math.log(2) / (2 * k + 1) for k in range(9))
_EXP2_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(12))


def loop_for(p: float, is_fp64: bool) -> Loop:
    if p in (1, 2):
        return _scaled_low_powers if is_fp64 else _low_powers
    if math.isinf(p):
        return _largest if p > 0 else _smallest
    return _nonzeros if p == 0 else _any_power


def _low_powers(span: Span, values: Any, p: float, sums: Any) -> None:
    """Squares of fp32 values neither overflow nor underflow in fp64."""
    sums[span.number, 0], sums[span.number, 1] = 1.0, _sum_low_powers(span, values, p, None)


def _scaled_low_powers(span: Span, values: Any, p: float, sums: Any) -> None:
    # A power of two near the largest value, whose inverse is exact and normal too.
    exponent = min(max(size_bits(_largest_size(span, values)) >> _FRACTION_BITS, 1), 2 * _BIAS - 1)
    scale = from_bits(exponent << _FRACTION_BITS)
    sums[span.number, 0], sums[span.number, 1] = scale, _sum_low_powers(span, values, p, 1 / scale)


def _largest(span: Span, values: Any, p: float, sums: Any) -> None:
    sums[span.number, 0], sums[span.number, 1] = _largest_size(span, values), 1.0


def _smallest(span: Span, values: Any, p: float, sums: Any) -> None:
    smallest = largest = size_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        size = size_bits(load(values, i))
        smallest, largest = min(smallest, size), max(largest, size)
    sums[span.number, 0] = from_bits(smallest) if math.isfinite(from_bits(largest)) else math.nan
    sums[span.number, 1] = 1.0


def _nonzeros(span: Span, values: Any, p: float, sums: Any) -> None:
    count, largest = 0, size_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        size = size_bits(load(values, i))
        count, largest = count + (size != 0), max(largest, size)
    sums[span.number, 0] = 1.0
    sums[span.number, 1] = count if math.isfinite(from_bits(largest)) else math.nan


def _any_power(span: Span, values: Any, p: float, sums: Any) -> None:
    largest = _largest_size(span, values)
    if largest == 0 or not math.isfinite(largest):
        sums[span.number, 0], sums[span.number, 1] = 1.0, largest
        return
    total, top = 0.0, _log2(largest)
    for i in range(span.start, span.stop):
        size = abs(np.float64(load(values, i)))
        power = _exp2(p * (_log2(size) - top))
        total = add_in_any_order(total, power if size else 0.0)
    sums[span.number, 0], sums[span.number, 1] = largest, total


@helper
def _sum_low_powers(span: Span, values: Any, p: float, inverse: float | None) -> float:
    if p == 2:
        squares: float = _sum_squares(span, values, inverse)
        return squares
    total = 0.0
    for i in range(span.start, span.stop):
        size = abs(np.float64(load(values, i)))
        total = add_in_any_order(total, size if inverse is None else size * inverse)
    return total


@helper
@over_span(FETCHING.reducing_streams)
def _sum_squares(at: Place, values: Any, inverse: float | None) -> Any:
    return load(values, at) if inverse is None else load(values, at) * inverse


@helper
def _largest_size(span: Span, values: Any) -> float:
    largest = size_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        largest = max(largest, size_bits(load(values, i)))
    return np.float64(from_bits(largest))


# libm's pow is a call for each element. These two have no branch, so the loop around them vectorises.


@helper
def _log2(size: float) -> Any:
    denormal = size < _SMALLEST_NORMAL
    bits = size_bits(size * (2.0**64 if denormal else 1.0))
    exponent = (bits - _ROOT_HALF_BITS) >> _FRACTION_BITS
    near_one = from_bits(bits - (exponent << _FRACTION_BITS))
    s = (near_one - 1) / (near_one + 1)
    return np.int32(exponent - 64 * denormal) + s * polynomial(s * s, _LOG2_SERIES)


@helper
def _exp2(x: float) -> Any:
    """`2 ** x` for x up to 0. Below 2 ** -1000, which no sum with 1 in it can show, it stays there."""
    x = min(max(x, -1000.0), 0.0)
    whole = np.rint(x)
    power_of_two = from_bits((np.int32(whole) + _BIAS) << _FRACTION_BITS)
    return polynomial(x - whole, _EXP2_SERIES) * power_of_two
