"""The loops that cast, scale and add. The scalar has the dtype of the arithmetic, and widens the rest."""

from typing import Any

from gradkit.kernels.cpu.compiling import Span
from gradkit.kernels.cpu.formats import load, store
from gradkit.kernels.cpu.intrinsics import BLOCK_ELEMENTS, like, prefetch


def accumulate(span: Span, dst: Any, src: Any, scale: float, overwrite: bool) -> None:
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        prefetch(dst, start)
        prefetch(src, start)
        block = range(start, min(start + BLOCK_ELEMENTS, span.stop))
        if overwrite:
            for i in block:
                store(dst, i, load(src, i) * scale)
        else:
            for i in block:
                store(dst, i, load(dst, i) + load(src, i) * scale)


def add_cast(span: Span, dst: Any, first: Any, second: Any, scale: float) -> None:
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        prefetch(dst, start)
        prefetch(first, start)
        prefetch(second, start)
        for i in range(start, min(start + BLOCK_ELEMENTS, span.stop)):
            store(dst, i, (like(scale, load(first, i)) + load(second, i)) * scale)


def scale(span: Span, tensor: Any, factor: float) -> None:
    for start in range(span.start, span.stop, BLOCK_ELEMENTS):
        prefetch(tensor, start)
        for i in range(start, min(start + BLOCK_ELEMENTS, span.stop)):
            store(tensor, i, load(tensor, i) * factor)
