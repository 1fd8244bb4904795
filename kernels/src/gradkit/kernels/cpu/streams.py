"""Loops that only move memory. The fastest of them is the limit of a kernel that moves the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradkit.kernels.cpu.intrinsics import helper
from gradkit.kernels.cpu.launch import outgrows_cache, run
from gradkit.kernels.cpu.memory import load, store
from gradkit.kernels.cpu.spans import SPAN_ELEMENTS, Loop, keeping_sums, over_span
from gradkit.kernels.cpu.vectors import Position, lanes_like

_DTYPES = {1: torch.int8, 2: torch.float16, 4: torch.float32}  # which cost least to widen
_ORDERS = (1, 256), (2, 16), (2, 256), (4, 16), (4, 256), (8, 16), (8, 256)  # streams and turns
_ZERO = np.float32(0)


def ways_to_move(
    elements: int, read: Sequence[int], updated: Sequence[int], written: Sequence[int]
) -> list[Callable[[], None]]:
    """Each list has the bytes of an element, 1, 2 or 4, in any number of tensors."""
    length = -(-elements // SPAN_ELEMENTS) * SPAN_ELEMENTS
    # Zeros would move faster.
    columns = [[torch.ones(length, dtype=_DTYPES[size])] for size in (*read, *updated, *written)]
    lead, sink = columns[0], np.zeros(length // SPAN_ELEMENTS)
    counts = len(read), len(updated), len(written)
    # Each order takes a second to compile, and within the cache they hardly differ.
    orders = _ORDERS if outgrows_cache(lead) else _ORDERS[:1]
    return [
        functools.partial(run, _moving(*order, *counts), lead, columns, streaming, sink)
        for order in orders
        for streaming in ((True, False) if written else (False,))
    ]


@functools.cache
def _moving(streams: int, turn: int, read: int, updated: int, written: int) -> Loop:
    visit_all = _visiting((_read,) * read + (_update,) * updated + (_write,) * written)

    def move(at: Position, _: Any, *operands: Any) -> Any:
        return visit_all(operands, at)  # it returns what it read, or its loads would be left out

    # The disk cache tells loops apart by name.
    move.__name__ = f"move_{streams}_{turn}_{read}_{updated}_{written}"
    return keeping_sums(over_span(streams, turn, _ZERO)(move))


@functools.cache
def _visiting(visits: tuple[Loop, ...]) -> Loop:
    """One visit to each tensor, as a chain of calls: Numba cannot loop over pointers of several types."""
    if not visits:
        return _nothing
    earlier, last, index = _visiting(visits[:-1]), visits[-1], len(visits) - 1

    def visit(operands: Any, at: Position) -> Any:
        return last(operands[index], at, earlier(operands, at), operands[-1])

    return helper(visit)


@helper
def _nothing(operands: Any, at: Position) -> Any:
    return lanes_like(_ZERO, _ZERO)


@helper
def _read(tensor: Any, at: Position, value: Any, streaming: bool) -> Any:
    return value + load(tensor, at)


@helper
def _update(tensor: Any, at: Position, value: Any, streaming: bool) -> Any:
    store(tensor, at, load(tensor, at) + value, False)
    return value


@helper
def _write(tensor: Any, at: Position, value: Any, streaming: bool) -> Any:
    store(tensor, at, value, streaming)
    return value
