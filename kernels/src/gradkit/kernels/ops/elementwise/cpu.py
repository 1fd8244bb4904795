"""Cast, scale and add on the CPU. A loop's scalar has the dtype of the arithmetic, and widens the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.backend import TINY, Scalar, compute_dtype
from gradkit.kernels.calls.column import Column
from gradkit.kernels.compact import Compact, format_of
from gradkit.kernels.cpu.compact import over_blocks
from gradkit.kernels.cpu.launch import Bound, bound, operand, outgrows_cache, read_scalar, run
from gradkit.kernels.cpu.memory import load, store
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.spans import count_spans, keeping_sums, over_span
from gradkit.kernels.cpu.vectors import Position, lanes_like

# Stores past the cache are merged in a few buffers, which shorter turns would flush half full.
_TURN = 256


def accumulate(dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool) -> None:
    loop, *options = _accumulation(dst, overwrite)
    run(loop, dst, [src], operand(scale, dst[0], src[0]), *options)


def bind_accumulate(whole: Tensor, src: Tensor, scale: float, overwrite: bool) -> Bound:
    """`accumulate` of one tensor like `src` into a part of one like `whole`, at any addresses."""
    loop, *options = _accumulation([whole], overwrite)
    return bound(loop, (format_of(whole), src.dtype), src.numel(), operand(scale, whole, src), *options)


def _accumulation(dst: Sequence[Tensor], overwrite: bool) -> tuple[Any, ...]:
    """The loop, and whether it writes past the cache, if it asks."""
    if isinstance(dst[0], Compact):
        return (_cast_compact, outgrows_cache(dst)) if overwrite else (_accumulate_compact, False)
    return (_cast, outgrows_cache(dst)) if overwrite else (_accumulate,)


def add_cast(dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar) -> None:
    loop = _add_cast_compact if isinstance(dst[0], Compact) else _add_cast
    run(loop, dst, [first, second], operand(scale, dst[0], first[0], second[0]), outgrows_cache(dst))


def pack_with_squares(dst: Sequence[Tensor], sources: Sequence[Sequence[Tensor]], scale: float) -> Tensor:
    """Writes one source, or the sum of two, times `scale`. Returns the sum of squares before rounding.

    Each span is summed in fp32, which is enough for a statistic, of values from 1e-19 to 1e17.
    """
    dst, (first, second, *_) = Column.of(dst), (*sources, None)
    sums, factor = np.empty(count_spans(dst.length_words)), operand(scale, dst[0], *(s[0] for s in sources))
    run(_pack, dst, [first, second], factor, outgrows_cache(dst), sums)
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(sums.sum()))


def scale(tensors: Sequence[Tensor], factor: Scalar) -> None:
    factor = read_scalar(factor)
    first = TINY if abs(factor) < TINY and compute_dtype(tensors[0]) == torch.float32 else 1.0
    if (rest := operand(factor / first, tensors[0])) == 1 and first == 1:
        return
    if isinstance(tensors[0], Compact):
        run(_scale_compact, tensors, [], type(rest)(first), rest, False)
    else:
        run(_scale, tensors, [], type(rest)(first), rest)


def copy_past_cache(dst: Tensor, src: Tensor) -> bool:
    """Copies bytes, if they are enough to pay and lie in whole words. Says whether it did."""
    if not outgrows_cache([dst]) or (len(dst) | int(dst.storage_offset()) | int(src.storage_offset())) % 4:
        return False
    run(_copy, [dst.view(torch.float32)], [[src.view(torch.float32)]])
    return True


@over_span(FETCHING.casting_streams, _TURN)
def _copy(at: Position, dst: Any, src: Any) -> None:
    store(dst, at, load(src, at), True)  # with no arithmetic, every pattern of bits survives


@over_span(FETCHING.updating_streams, _TURN)
def _accumulate(at: Position, dst: Any, src: Any, scale: float) -> None:
    store(dst, at, load(dst, at) + load(src, at) * scale, False)


@over_span(FETCHING.casting_streams, _TURN)
def _cast(at: Position, dst: Any, src: Any, scale: float, streaming: bool) -> None:
    store(dst, at, load(src, at) * scale, streaming)


@over_span(FETCHING.casting_streams, _TURN)
def _add_cast(at: Position, dst: Any, first: Any, second: Any, scale: float, streaming: bool) -> None:
    store(dst, at, (lanes_like(scale, load(first, at)) + load(second, at)) * scale, streaming)


@keeping_sums
@over_span(FETCHING.casting_streams, _TURN, np.float32(0))  # fp64 squares would add half to its time
def _pack(at: Position, dst: Any, first: Any, second: Any, scale: float, streaming: bool) -> Any:
    total = lanes_like(scale, load(first, at))
    value = (total if second is None else total + load(second, at)) * scale
    store(dst, at, value, streaming)
    return value


@over_span(FETCHING.scaling_streams)
def _scale(at: Position, tensor: Any, first: float, rest: float) -> None:
    store(tensor, at, load(tensor, at) * first * rest, False)


@over_blocks()
def _accumulate_compact(at: Position, dst: Any, src: Any, scale: float) -> Any:
    return load(dst, at) + load(src, at) * scale


@over_blocks()
def _cast_compact(at: Position, dst: Any, src: Any, scale: float) -> Any:
    return load(src, at) * scale


@over_blocks()
def _add_cast_compact(at: Position, dst: Any, first: Any, second: Any, scale: float) -> Any:
    return (lanes_like(scale, load(first, at)) + load(second, at)) * scale


@over_blocks()
def _scale_compact(at: Position, tensor: Any, first: float, rest: float) -> Any:
    return load(tensor, at) * first * rest
