"""Power sums on the CPU. Each order has a loop that writes the power sum `(scale, total)` of its span."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.calls.column import Column, OneEach
from gradkit.kernels.cpu.intrinsics import add_in_any_order, from_bits, helper, magnitude_bits, polynomial
from gradkit.kernels.cpu.launch import run
from gradkit.kernels.cpu.memory import load
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.spans import Loop, Span, count_spans, over_span, spans_of_each
from gradkit.kernels.cpu.vectors import Position

_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SMALLEST_NORMAL = 2.0**-1022
# Taylor series, cut where the next term is below 1e-14: log2((1 + s) / (1 - s)) / s in s * s, and 2 ** x.
_LOG2_SERIES = tuple(2 / math.log(2) / (2 * k + 1) for k in range(9))
_EXP2_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(12))


def power_sums(groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
    tensors: Sequence[Tensor]
    if isinstance(groups, OneEach):
        tensors, spans = groups.column, spans_of_each(groups.column.length_words)
    else:
        tensors = groups[0] if len(groups) == 1 else list(itertools.chain.from_iterable(groups))
        spans = tuple(count_spans(Column.of(group).length_words) for group in groups)
    sums = np.empty((sum(spans), 2))
    loop = _loop_for(p, tensors[0].dtype == torch.float64)
    run(loop, tensors, [], float(p), sums)
    if len(sums) == len(groups):
        return torch.from_numpy(sums)
    if loop is not _low_powers:
        return torch.from_numpy(_merge_spans(sums, spans, p))
    merged = np.add.reduceat(sums, [0, *itertools.accumulate(spans[:-1])])
    merged[:, 0] = 1.0  # the usual case, which cannot overflow
    return torch.from_numpy(merged)


def _merge_spans(sums: Any, spans: Sequence[int], p: float) -> Any:
    """As `merge_power_sums`, for consecutive runs of `spans[i]` rows."""
    firsts = [0, *itertools.accumulate(spans[:-1])]
    scales, totals = sums.T
    with np.errstate(all="ignore"):
        if math.isinf(p):
            scale = (np.maximum if p > 0 else np.minimum).reduceat(scales, firsts)
        elif (scales == 1).all():
            scale = scales[: len(spans)]
        else:
            scales[totals == 0] = 0.0  # the scale of a span of zeros must not drown a tiny one
            scale = np.maximum.reduceat(scales, firsts)
            scale[scale == 0] = 1.0
            totals = totals * (scales / scale.repeat(spans)) ** p
        return np.stack([scale, np.add.reduceat(totals, firsts)], 1)


def _loop_for(p: float, is_fp64: bool) -> Loop:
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
    exponent = min(max(magnitude_bits(_largest_magnitude(span, values)) >> _FRACTION_BITS, 1), 2 * _BIAS - 1)
    scale = from_bits(exponent << _FRACTION_BITS)
    sums[span.number, 0], sums[span.number, 1] = scale, _sum_low_powers(span, values, p, 1 / scale)


def _largest(span: Span, values: Any, p: float, sums: Any) -> None:
    sums[span.number, 0], sums[span.number, 1] = _largest_magnitude(span, values), 1.0


def _smallest(span: Span, values: Any, p: float, sums: Any) -> None:
    smallest = largest = magnitude_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        magnitude = magnitude_bits(load(values, i))
        smallest, largest = min(smallest, magnitude), max(largest, magnitude)
    sums[span.number, 0] = from_bits(smallest) if math.isfinite(from_bits(largest)) else math.nan
    sums[span.number, 1] = 1.0


def _nonzeros(span: Span, values: Any, p: float, sums: Any) -> None:
    count, largest = 0, magnitude_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        magnitude = magnitude_bits(load(values, i))
        count, largest = count + (magnitude != 0), max(largest, magnitude)
    sums[span.number, 0] = 1.0
    sums[span.number, 1] = count if math.isfinite(from_bits(largest)) else math.nan


def _any_power(span: Span, values: Any, p: float, sums: Any) -> None:
    largest = _largest_magnitude(span, values)
    if largest == 0 or not math.isfinite(largest):
        sums[span.number, 0], sums[span.number, 1] = 1.0, largest
        return
    total, top = 0.0, _log2(largest)
    for i in range(span.start, span.stop):
        magnitude = abs(np.float64(load(values, i)))
        power = _exp2(p * (_log2(magnitude) - top))
        total = add_in_any_order(total, power if magnitude else 0.0)
    sums[span.number, 0], sums[span.number, 1] = largest, total


@helper
def _sum_low_powers(span: Span, values: Any, p: float, inverse: float | None) -> float:
    if p == 2:
        squares: float = _sum_squares(span, values, inverse)
        return squares
    total = 0.0
    for i in range(span.start, span.stop):
        magnitude = abs(np.float64(load(values, i)))
        total = add_in_any_order(total, magnitude if inverse is None else magnitude * inverse)
    return total


@helper
@over_span(FETCHING.reducing_streams)
def _sum_squares(at: Position, values: Any, inverse: float | None) -> Any:
    return load(values, at) if inverse is None else load(values, at) * inverse


@helper
def _largest_magnitude(span: Span, values: Any) -> float:
    largest = magnitude_bits(load(values, span.start))
    for i in range(span.start, span.stop):
        largest = max(largest, magnitude_bits(load(values, i)))
    return np.float64(from_bits(largest))


# libm's pow is a call for each element. These two have no branch, so the loop around them vectorises.


@helper
def _log2(magnitude: float) -> Any:
    denormal = magnitude < _SMALLEST_NORMAL
    bits = magnitude_bits(magnitude * (2.0**64 if denormal else 1.0))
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
