"""The formats inside a Triton kernel. The dtype of what is stored chooses among them."""

import torch
import triton.language as tl

from gradkit.kernels.backend import TINY
from gradkit.kernels.formats import definition
from gradkit.kernels.formats.definition import HALVES, MEAN_CODE, VARIANCE_CODE
from gradkit.kernels.triton.launch import DTYPES, device_function
from gradkit.kernels.triton.tiles import is_finite, load_stored, magnitude_bits, narrow, store, widen

STORED_DTYPES = {**DTYPES, torch.int16: tl.int16, torch.int8: tl.int8, torch.uint8: tl.uint8}

BLOCK, _TINY = tl.constexpr(definition.BLOCK), tl.constexpr(TINY)
_FIRST, _SECOND = tl.constexpr(definition.FIRST_MULTIPLIER), tl.constexpr(definition.SECOND_MULTIPLIER)
_THIRD_PART = tl.constexpr(definition.THIRD_PART_MULTIPLIER)
_NORMAL, _NORMAL_BITS = tl.constexpr(definition.FP16_NORMAL), tl.constexpr(definition.FP16_NORMAL_BITS)
_REBIAS, _LEAST_VARIANCE = tl.constexpr(definition.FP16_REBIAS), tl.constexpr(definition.LEAST_VARIANCE)
(_BF16_DROPPED, _BF16_INF, _BF16_NAN), (_FP16_DROPPED, _FP16_INF, _FP16_NAN) = (
    map(tl.constexpr, half) for half in HALVES.values()
)
_MEAN_TOP, _VARIANCE_TOP = (tl.constexpr(float(code.top**code.power)) for code in (MEAN_CODE, VARIANCE_CODE))


@device_function
def first_counter(origin: tl.tensor, step: tl.tensor) -> tl.tensor:
    return origin.to(tl.uint32) + _hashed(step.to(tl.uint32))


@device_function
def random_bits(counters: tl.tensor) -> tuple[tl.tensor, ...]:
    """For the mean, the variance and the weight."""
    word = _hashed(counters)
    return (word & 0xFFFF).to(tl.int32), (word >> 16).to(tl.int32), (word * _THIRD_PART >> 16).to(tl.int32)


@device_function
def _hashed(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * _FIRST
    word = (word ^ word >> 15) * _SECOND
    return word ^ word >> 15


@device_function
def _with_master(weight: tl.tensor, master: tl.tensor) -> tl.tensor:
    """The fp32 value of a 16-bit weight and its master, both as they are stored."""
    rounded = widen(weight, tl.float32)
    if master.dtype == tl.float32:
        value = tl.where(widen(narrow(master, weight.dtype), tl.float32) == rounded, master, rounded)
    else:
        DROPPED: tl.constexpr = _FP16_DROPPED if weight.dtype == tl.float16 else _BF16_DROPPED
        bits = weight.to(tl.uint16, bitcast=True).to(tl.int32)
        count = (bits & 0x7FFF) << DROPPED
        count = tl.maximum(count + (master.to(tl.int32) << DROPPED - master.dtype.primitive_bitwidth), 0)
        if weight.dtype == tl.float16:
            small = (count + _NORMAL_BITS).to(tl.float32, bitcast=True) - _NORMAL
            count = tl.where(count < 1 << 23, small.to(tl.int32, bitcast=True), count + _REBIAS)
        value = tl.where(is_finite(rounded), (count | bits >> 15 << 31).to(tl.float32, bitcast=True), rounded)
    return value


@device_function
def _split(
    value: tl.tensor, random: tl.tensor, DTYPE: tl.constexpr, KEPT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A 16-bit weight, and an int32 whose lowest `KEPT` bits are its remainder."""
    DROPPED: tl.constexpr = _FP16_DROPPED if tl.float16 == DTYPE else _BF16_DROPPED
    INF: tl.constexpr = _FP16_INF if tl.float16 == DTYPE else _BF16_INF
    NAN: tl.constexpr = _FP16_NAN if tl.float16 == DTYPE else _BF16_NAN
    count = magnitude_bits(value)
    if tl.float16 == DTYPE:
        small = (tl.abs(value) + _NORMAL).to(tl.int32, bitcast=True) - _NORMAL_BITS
        count = tl.where(count < _NORMAL_BITS, small, count - _REBIAS)
    count = tl.minimum(count, INF << DROPPED) + (random >> 16 - DROPPED + KEPT) >> DROPPED - KEPT
    signed = count + (1 << KEPT >> 1) >> KEPT | value.to(tl.int32, bitcast=True) >> 16 & 0x8000
    return tl.where(value == value, signed, NAN).to(tl.uint16).to(DTYPE, bitcast=True), count


@device_function
def load_value(
    weights: tl.tensor,
    masters: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    WIDE: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """What an update starts from. `MASTER` is `WEIGHT` where there is none."""
    weight = load_stored(weights, offsets, count, WEIGHT, FAST)
    if MASTER == WEIGHT:
        value = widen(weight, WIDE)
    else:
        value = _with_master(weight, load_stored(masters, offsets, count, MASTER, FAST))
    return value


@device_function
def store_value(
    weights: tl.tensor,
    masters: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    value: tl.tensor,
    random: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    if value.dtype == MASTER:
        weight, master = narrow(value, WEIGHT), value
    else:
        weight, master = _split(value, random, WEIGHT, 0 if MASTER == WEIGHT else MASTER.primitive_bitwidth)
    store(weights, offsets, count, weight, FAST)
    if MASTER != WEIGHT:
        store(masters, offsets, count, master.to(MASTER), FAST)


@device_function
def load_moment(
    stored: tl.tensor, scales: tl.tensor, offsets: tl.tensor, count: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    """`scales` is the address of the tile's first, and `offsets` are whole blocks of it."""
    if stored.dtype.primitive_bitwidth == 8:
        level = stored.to(tl.float32)
        power = level * tl.abs(level)
        share = power * (1 / _MEAN_TOP) if stored.dtype == tl.int8 else power * power * (1 / _VARIANCE_TOP)
        pointers, exist = _scales_of(scales, offsets, count)
        values = tl.reshape(_in_blocks(share) * tl.load(pointers, exist, other=0)[:, None], (stored.numel,))
    else:
        values = widen(stored, WIDE)
    return values


@device_function
def store_moment(
    address: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    random: tl.tensor,
    DTYPE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    if DTYPE.primitive_bitwidth == 8:
        largest = tl.max(_in_blocks(magnitude_bits(values)), 1).to(tl.float32, bitcast=True)
        largest = tl.where(is_finite(largest), tl.where(largest < _TINY, 0.0, largest), float("nan"))
        inverse = tl.where(largest > 0, tl.div_rn(1.0, largest), 0.0)
        share = tl.reshape(_in_blocks(tl.abs(values)) * inverse[:, None], (values.numel,))
        stored = _encoded(values, tl.where(share < 1, share, 1.0), random, DTYPE)
        pointers, exist = _scales_of(scales, offsets, count)
        tl.debug_barrier()  # several threads read each scale, and one of them writes it
        tl.store(pointers, largest, exist)
    elif tl.uint16 == DTYPE:
        stored, _ = _split(values, random, DTYPE, 0)
    else:
        stored = values
    store(address, offsets, count, stored, FAST)


@device_function
def _encoded(values: tl.tensor, share: tl.tensor, random: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    chance = random.to(tl.float32) * 2.0**-16
    if tl.int8 == DTYPE:
        level = (tl.sqrt_rn(tl.maximum(share * _MEAN_TOP - chance * (1 - chance), 0.0)) + chance).to(tl.int32)
        level = tl.where(values < 0, -level, level)
    else:
        level = (tl.sqrt_rn(tl.sqrt_rn(share * _VARIANCE_TOP)) + chance).to(tl.int32)
        level = tl.maximum(level, tl.where(values > 0, _LEAST_VARIANCE, 0))
    return level.to(DTYPE)


@device_function
def _in_blocks(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.numel // BLOCK, BLOCK))


@device_function
def _scales_of(scales: tl.tensor, offsets: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    firsts = tl.min(_in_blocks(offsets), 1)
    return scales.to(tl.pointer_type(tl.float32)) + firsts // BLOCK, firsts < count
