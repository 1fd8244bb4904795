"""The loops that cast, scale and add. The scalar has the dtype of the arithmetic, and widens the rest."""

from typing import Any

from gradkit.kernels.cpu.compiling import Span
from gradkit.kernels.cpu.formats import load, store
from gradkit.kernels.cpu.intrinsics import like


def accumulate(span: Span, dst: Any, src: Any, scale: float, overwrite: bool) -> None:
    if overwrite:
        for i in range(span.start, span.stop):
            store(dst, i, load(src, i) * scale)
    else:
        for i in range(span.start, span.stop):
            store(dst, i, load(dst, i) + load(src, i) * scale)


def add_cast(span: Span, dst: Any, first: Any, second: Any, scale: float) -> None:
    for i in range(span.start, span.stop):
        store(dst, i, (like(scale, load(first, i)) + load(second, i)) * scale)


def scale(span: Span, tensor: Any, factor: float) -> None:
    for i in range(span.start, span.stop):
        store(tensor, i, load(tensor, i) * factor)
