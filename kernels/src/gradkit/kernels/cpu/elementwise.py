"""The loops that cast, scale and add. The scalar has the dtype of the arithmetic, and widens the rest."""

from typing import Any

from gradkit.kernels.cpu.compiling import Span, block_count, block_start, helper
from gradkit.kernels.cpu.formats import load, store
from gradkit.kernels.cpu.intrinsics import (
    BLOCK_ELEMENTS,
    like,
    prefetch,
    scratch_like,
    starts_cache_line,
    stream_block,
)


def accumulate(span: Span, dst: Any, src: Any, scale: float) -> None:
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        prefetch(dst, start)
        prefetch(src, start)
        for i in range(start, min(start + BLOCK_ELEMENTS, span.stop)):
            store(dst, i, load(dst, i) + load(src, i) * scale)


def cast(span: Span, dst: Any, src: Any, scale: float, streaming: bool) -> None:
    block = scratch_like(dst)
    for turn in range(block_count(span)):
        start = block_start(span, turn)
        count = min(BLOCK_ELEMENTS, span.stop - start)
        prefetch(src, start)
        for i in range(count):
            store(block, i, load(src, start + i) * scale)
        write_block(dst, start, block, count, streaming)


def add_cast(span: Span, dst: Any, first: Any, second: Any, scale: float, streaming: bool) -> None:
    block = scratch_like(dst)
    for turn in range(block_count(span)):
        start = block_start(span, turn)
        count = min(BLOCK_ELEMENTS, span.stop - start)
        prefetch(first, start)
        prefetch(second, start)
        for i in range(count):
            store(block, i, (like(scale, load(first, start + i)) + load(second, start + i)) * scale)
        write_block(dst, start, block, count, streaming)


@helper
def write_block(dst: Any, start: int, block: Any, count: int, streaming: bool) -> None:
    if streaming and count == BLOCK_ELEMENTS and starts_cache_line(dst):
        stream_block(dst, start, block)
    else:
        prefetch(dst, start)
        for i in range(count):
            dst[start + i] = block[i]


def scale(span: Span, tensor: Any, factor: float) -> None:
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        prefetch(tensor, start)
        for i in range(start, min(start + BLOCK_ELEMENTS, span.stop)):
            store(tensor, i, load(tensor, i) * factor)
