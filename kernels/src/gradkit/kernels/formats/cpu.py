"""The formats on the CPU: for each, a few helpers that an update's loop calls on every vector."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gradkit.kernels.backend import TINY
from gradkit.kernels.cpu import memory, vectors
from gradkit.kernels.cpu.intrinsics import helper, scratch_of
from gradkit.kernels.cpu.memory import load, load_signed, load_unsigned, recall, store, store_words
from gradkit.kernels.cpu.spans import Loop, Span, over_span
from gradkit.kernels.cpu.vectors import (
    Position,
    bits_of,
    counting_from,
    lanes_like,
    root,
    where_less,
    with_bits,
)
from gradkit.kernels.formats import definition
from gradkit.kernels.formats.definition import BLOCK, CODES, HALVES, MEAN_CODE, REMAINDER_BITS

# A processor overlaps only short chains of instructions. So codes are made in several short loops over this
# many elements, which on Zen 4 is nearly twice as fast as one long loop.
RUN = 512
scratch_for_run = scratch_of(RUN)

_MAGNITUDE, _FP32_INF = 0x7FFFFFFF, 0x7F800000
_BLOCK_BITS = int(math.log2(BLOCK))
_ZERO, _ONE, _NAN = np.float32(0), np.float32(1), np.float32(math.nan)
_FP16_NORMAL_BITS = definition.FP16_NORMAL_BITS
_FP16_NORMAL, _CHANCE = np.float32(definition.FP16_NORMAL), np.float32(2.0**-16)


@helper
def first_counters(random_offset: int, step: float) -> Any:
    return counting_from(random_offset, 1) + _hashed(counting_from(int(step), 0))


@helper
def random_words(counters: Any, start: int) -> Any:
    return _hashed(counters + start)


@helper
def _hashed(word: Any) -> Any:
    word = (word ^ word >> 16) * definition.FIRST_MULTIPLIER
    word = (word ^ word >> 15) * definition.SECOND_MULTIPLIER
    return word ^ word >> 15


class Master(NamedTuple):
    load: Loop  # (weight, master, at)
    store: Loop  # (weight, master, at, value, random words)


@functools.cache
def master_format(dtype: torch.dtype, master_dtype: torch.dtype | None) -> Master:
    if dtype in HALVES and master_dtype in REMAINDER_BITS:
        return _remainder(dtype, REMAINDER_BITS[master_dtype])
    return Master(_load_whole, _store_whole)


@helper
def _load_whole(weight: Any, master: Any, at: Position) -> Any:
    return load(weight, at) if master is None else memory.load_unless_rounded(weight, at, load(master, at))


@helper
def _store_whole(weight: Any, master: Any, at: Position, value: Any, random: Any) -> None:
    if master is not None:
        store(master, at, value, False)
    store(weight, at, value, False)


def _remainder(dtype: torch.dtype, kept: int) -> Master:
    dropped, inf, nan = HALVES[dtype]
    lost, is_fp16 = dropped - kept, dtype == torch.float16

    @helper
    def joined(weight: Any, remainder: Any, at: Position) -> Any:
        rounded = load(weight, at)
        if remainder is None:
            return rounded
        own = (load_unsigned(weight, at) & 0x7FFF) << dropped
        count = own + (load_signed(remainder, at) << lost)
        count = where_less(count, 0, 0, count)
        if is_fp16:
            small = with_bits(count + _FP16_NORMAL_BITS) - _FP16_NORMAL
            count = where_less(count, 1 << 23, bits_of(small), count + definition.FP16_REBIAS)
        return where_less(own, inf << dropped, with_bits(count | bits_of(rounded) & ~_MAGNITUDE), rounded)

    @helper
    def split(weight: Any, remainder: Any, at: Position, value: Any, random: Any) -> None:
        count = magnitude = bits_of(value) & _MAGNITUDE
        if is_fp16:
            small = bits_of(with_bits(magnitude) + _FP16_NORMAL) - _FP16_NORMAL_BITS
            count = where_less(magnitude, _FP16_NORMAL_BITS, small, magnitude - definition.FP16_REBIAS)
        count = where_less(count, inf << dropped, count, counting_from(inf << dropped, 0))
        count = count + (random * definition.THIRD_PART_MULTIPLIER >> 16 >> 16 - lost) >> lost
        rounded = count + (1 << kept >> 1) >> kept
        signed = rounded | bits_of(value) >> 16 & 0x8000
        store_words(weight, at, where_less(counting_from(_FP32_INF, 0), magnitude, nan, signed))
        if remainder is not None:
            store_words(remainder, at, count)  # its low bits, which read as signed

    return Master(joined, split)


class Moment(NamedTuple):
    """Floats are stored a vector at a time. Codes need all of a block, so they are stored a run at a time."""

    load: Loop  # (stored, scales, at)
    store: Loop  # (stored, at, value, random words), or (stored, scales, run, values, random words)
    is_coded: bool = False


@functools.cache
def moment_format(dtype: torch.dtype, is_mean: bool) -> Moment:
    if dtype in CODES:
        return _coded(CODES[dtype])
    return Moment(_load_float, _bf16_store(is_mean) if dtype == torch.bfloat16 else _store_wide)


@helper
def _load_float(stored: Any, scales: None, at: Position) -> Any:
    return load(stored, at)


@helper
def _store_wide(stored: Any, at: Position, value: Any, random: Any) -> None:
    store(stored, at, value, False)


def _bf16_store(is_mean: bool) -> Loop:
    @helper
    def store_rounded(stored: Any, at: Position, value: Any, random: Any) -> None:
        bits, nan = bits_of(value), counting_from(_MAGNITUDE, 0)
        raised = bits + (random & 0xFFFF if is_mean else random >> 16)
        store_words(stored, at, where_less(bits & _MAGNITUDE, _FP32_INF + 1, raised, nan) >> 16)

    return store_rounded


def _coded(code: definition.Code) -> Moment:
    is_mean = code is MEAN_CODE
    top, unit = np.float32(code.top**code.power), np.float32(code.top**-code.power)

    @helper
    def load_codes(codes: Any, scales: Any, at: Position) -> Any:
        level = vectors.as_floats(load_signed(codes, at) if is_mean else load_unsigned(codes, at))
        power = level * _magnitude(level) if is_mean else (level * level) * (level * level)
        return power * unit * scales[at.start >> _BLOCK_BITS]

    @helper
    @over_span()
    def encode(at: Position, codes: Any, values: Any, inverses: Any, randoms: Any) -> None:
        i = at.start & RUN - 1
        value, random = recall(values, i), bits_of(recall(randoms, i))
        share = _magnitude(value) * inverses[i >> _BLOCK_BITS]
        wanted = where_less(share, _ONE, share, lanes_like(_ONE, _ONE)) * top
        chance = vectors.as_floats(random & 0xFFFF if is_mean else random >> 16) * _CHANCE
        if is_mean:
            wanted = wanted - chance * (_ONE - chance)
            level = vectors.truncated(root(where_less(wanted, _ZERO, _ZERO, wanted)) + chance)
            store_words(codes, at, where_less(bits_of(value), 0, level * -1, level))
        else:
            level = vectors.truncated(root(root(wanted)) + chance)
            raised = where_less(level, definition.LEAST_VARIANCE, definition.LEAST_VARIANCE, level)
            store_words(codes, at, where_less(lanes_like(_ZERO, _ZERO), value, raised, level))

    @helper
    def store_codes(codes: Any, scales: Any, run: Span, values: Any, randoms: Any) -> None:
        """`clear_last_block` must have prepared the `values`."""
        inverses = scratch_for_run()
        for first in range(0, run.stop - run.start, BLOCK):
            scales[run.start + first >> _BLOCK_BITS] = scale = _scale_of(values, first)
            inverses[first >> _BLOCK_BITS] = _ONE / scale if scale > 0 else _ZERO
        encode(run, codes, values, inverses, randoms)

    return Moment(load_codes, store_codes, is_coded=True)


@helper
def clear_last_block(values: Any, run: Span) -> None:
    """So that what an earlier run has left there does not count in its scale."""
    length = run.stop - run.start
    for i in range(length & -vectors.LANES, length + BLOCK - 1 & -BLOCK, vectors.LANES):
        memory.stash(values, i, lanes_like(_ZERO, _ZERO))


@helper
def _magnitude(values: Any) -> Any:
    return with_bits(bits_of(values) & _MAGNITUDE)


@helper
def _scale_of(values: Any, first: int) -> Any:
    magnitudes = lanes_like(_ZERO, _ZERO)
    for i in range(0, BLOCK, vectors.LANES):
        magnitudes = vectors.larger_magnitude(magnitudes, recall(values, first + i))
    largest = vectors.largest_magnitude(magnitudes)
    return _ZERO if largest < TINY else largest if largest < math.inf else _NAN
