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
_MOST = 2, 3, 1  # tensors that are read, updated and written
_ORDERS = (1, 256), (2, 16), (2, 256), (4, 16), (4, 256), (8, 16), (8, 256)  # streams and turns
_ZERO = np.float32(0)


def ways_to_move(elements: int, *sizes: Sequence[int]) -> list[Callable[[], None]]:
    """`sizes` are the bytes of an element in the tensors that are only read, updated, and only written."""
    length = -(-elements // SPAN_ELEMENTS) * SPAN_ELEMENTS
    columns: list[list[torch.Tensor] | None] = []
    for kind, most in zip(sizes, _MOST, strict=True):
        columns += [[torch.ones(length, dtype=_DTYPES[size])] for size in kind]  # zeros move faster
        columns += [None] * (most - len(kind))
    lead, sink = next(filter(None, columns)), np.zeros(length // SPAN_ELEMENTS)
    # Each order takes a second to compile, and within the cache they hardly differ.
    orders = _ORDERS if outgrows_cache(lead) else _ORDERS[:1]
    return [
        functools.partial(run, _moving(*order), lead, columns, streaming, sink)
        for order in orders
        for streaming in ((True, False) if sizes[-1] else (False,))
    ]


@functools.cache
def _moving(streams: int, turn: int) -> Loop:
    def move(at: Position, _: Any, *operands: Any) -> Any:
        value = _plus(_plus(lanes_like(_ZERO, _ZERO), operands[0], at), operands[1], at)
        _update(operands[2], at, value)
        _update(operands[3], at, value)
        _update(operands[4], at, value)
        _write(operands[5], at, value, operands[6])
        return value  # or its loads would be left out

    move.__name__ = f"move_{streams}_{turn}"  # the disk cache tells loops apart by name
    return keeping_sums(over_span(streams, turn, _ZERO)(move))


@helper
def _plus(value: Any, tensor: Any, at: Position) -> Any:
    return value if tensor is None else value + load(tensor, at)


@helper
def _update(tensor: Any, at: Position, value: Any) -> None:
    if tensor is not None:
        store(tensor, at, load(tensor, at) + value, False)


@helper
def _write(tensor: Any, at: Position, value: Any, streaming: bool) -> None:
    if tensor is not None:
        store(tensor, at, value, streaming)
