"""The share of one tensor that a thread takes at a time, and the order in which its vectors are visited."""

import functools
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkit.kernels.cpu.intrinsics import helper
from gradkit.kernels.cpu.vectors import LANES, Rest, Whole, add_squares, lanes_like, sum_lanes

# Reductions keep one result a span, so a fixed size makes them independent of the number of threads. It is a
# whole number of int8 frames, and small enough for a second pass to find it in the cache.
SPAN_ELEMENTS = 1 << 15

Loop = Callable[..., Any]


class Span(NamedTuple):
    number: int  # counted over all entries of the launch
    start: int
    stop: int


@functools.lru_cache(maxsize=1024)
def spans_of_each(length_words: bytes) -> tuple[int, ...]:
    return tuple(-(-length // SPAN_ELEMENTS) for length in array("q", length_words))


def count_spans(length_words: bytes) -> int:
    return sum(spans_of_each(length_words))


def named_after(function: Loop) -> Callable[[Loop], Loop]:
    """The disk cache tells loops apart by name. `functools.wraps` would show Numba the wrong signature."""

    def rename(loop: Loop) -> Loop:
        loop.__name__ = loop.__qualname__ = function.__name__
        loop.__module__ = function.__module__
        return loop

    return rename


def over_span(streams: int = 1, turn: int = LANES, zero: Any = 0.0) -> Callable[[Callable[..., Any]], Loop]:
    """Turns `function(at, *operands)` into `loop(span, *operands)`, which calls it at every place.

    A full span is visited as `streams` equal parts, `turn` elements from each in turn. If the function
    returns vectors, the loop returns the sum of their squares, in the type of `zero`.
    """
    stride = SPAN_ELEMENTS // streams

    def make_loop(function: Callable[..., Any]) -> Loop:
        visit = helper(function)

        @named_after(function)
        def loop(span: Span, *operands: Any) -> Any:
            totals, length = lanes_like(zero, 0.0), span.stop - span.start
            left_over = length % LANES
            if streams > 1 and length == SPAN_ELEMENTS:
                for first in range(span.start, span.start + stride, turn):
                    for stream in range(streams):
                        for offset in range(0, turn, LANES):
                            totals = add_squares(
                                totals, visit(Whole(first + stream * stride + offset), *operands)
                            )
            else:
                for start in range(span.start, span.stop - left_over, LANES):
                    totals = add_squares(totals, visit(Whole(start), *operands))
            if left_over:
                totals = add_squares(totals, visit(Rest(span.stop - left_over, left_over), *operands))
            return sum_lanes(totals)

        return loop

    return make_loop


def keeping_sums(inner: Loop) -> Loop:
    """`loop(span, *operands, sums)`, which puts what `inner(span, *operands)` returns in the span's place."""
    sum_over = helper(inner)

    @named_after(inner)
    def loop(span: Span, *operands: Any) -> None:
        operands[-1][span.number] = sum_over(span, *operands[:-1])

    return loop
