"""The formats inside a Triton kernel. The dtype of what is stored chooses among them."""

import torch
import triton.language as tl

from gradkit.kernels.backend import TINY
from gradkit.kernels.formats import definition
from gradkit.kernels.formats.definition import HALVES, MEAN_CODE, VARIANCE_CODE
from gradkit.kernels.triton import tiles
from gradkit.kernels.triton.launch import device_function
from gradkit.kernels.triton.tables import Tile, word_of
from gradkit.kernels.triton.tiles import ROUNDER, Operand, Position, fma, load_stored, narrow, store, widen

BLOCK, _TINY = tl.constexpr(definition.BLOCK), tl.constexpr(TINY)
_FIRST, _SECOND = tl.constexpr(definition.FIRST_MULTIPLIER), tl.constexpr(definition.SECOND_MULTIPLIER)
_THIRD_PART = tl.constexpr(definition.THIRD_PART_MULTIPLIER)
_NORMAL, _NORMAL_BITS = tl.constexpr(definition.FP16_NORMAL), tl.constexpr(definition.FP16_NORMAL_BITS)
_REBIAS, _LEAST_VARIANCE = tl.constexpr(definition.FP16_REBIAS), tl.constexpr(definition.LEAST_VARIANCE)
_BF16_NAN = tl.constexpr(HALVES[torch.bfloat16].nan)
_FP16_DROPPED, _FP16_INF, _FP16_NAN = map(tl.constexpr, HALVES[torch.float16])
_MEAN_TOP, _VARIANCE_TOP = (tl.constexpr(float(code.top**code.power)) for code in (MEAN_CODE, VARIANCE_CODE))

# The last bit of 128.0 is worth 2^-16. So with 16 random bits as its low half, it is 128 plus a chance.
_LIFT, _LIFT_BITS = tl.constexpr(128.0), tl.constexpr(0x43000000)


@device_function
def first_counter(random_offset: tl.tensor, step: tl.tensor) -> tl.tensor:
    return random_offset.to(tl.uint32) + _hashed(step.to(tl.uint32))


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
    elif weight.dtype == tl.float16:
        bits = weight.to(tl.uint16, bitcast=True).to(tl.int32)
        count = (bits & 0x7FFF) << _FP16_DROPPED
        count = tl.maximum(
            count + (master.to(tl.int32) << _FP16_DROPPED - master.dtype.primitive_bitwidth), 0
        )
        small = _as_float(count + _NORMAL_BITS) - _NORMAL
        count = tl.where(count < 1 << 23, _as_bits(small), count + _REBIAS)
        value = tl.where(tiles.is_finite(rounded), _as_float(count | bits >> 15 << 31), rounded)
    else:
        # A bf16 value is the upper half of an fp32 one. The remainder must not move an inf or a NaN, or take
        # a zero's magnitude below zero, which gives the bits of a NaN. Only then is the move not finite.
        moved = _as_float(_as_bits(rounded) + (master.to(tl.int32) << 16 - master.dtype.primitive_bitwidth))
        value = tl.where(tl.abs(moved - rounded) < float("inf"), moved, rounded)
    return value


@device_function
def _split(
    value: tl.tensor, random: tl.tensor, DTYPE: tl.constexpr, KEPT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A 16-bit weight, and an int32 whose lowest `KEPT` bits are its remainder."""
    if tl.float16 == DTYPE:
        count = tiles.magnitude_bits(value)
        small = _as_bits(tl.abs(value) + _NORMAL) - _NORMAL_BITS
        count = tl.where(count < _NORMAL_BITS, small, count - _REBIAS)
        LOST: tl.constexpr = _FP16_DROPPED - KEPT
        count = tl.minimum(count, _FP16_INF << _FP16_DROPPED) + (random >> 16 - LOST) >> LOST
        signed = count + (1 << KEPT >> 1) >> KEPT | _as_bits(value) >> 16 & 0x8000
        weight = tl.where(value == value, signed, _FP16_NAN)
    else:
        # The sign can stay in place, since what is added to an inf or to this NaN carries nothing into it.
        bits = tl.where(value == value, _as_bits(value), _BF16_NAN << 16) + (random >> KEPT)
        count = bits >> 16 - KEPT
        weight = bits + (0x8000 if KEPT else 0) >> 16
    return weight.to(tl.uint16).to(DTYPE, bitcast=True), count


@device_function
def load_value(weights: Operand, masters: Operand, at: Position, WIDE: tl.constexpr) -> tl.tensor:
    """What an update starts from. Where there are no masters, the weights stand in their place."""
    weight = load_stored(weights, at)
    if masters.zero.dtype == weight.dtype:
        value = widen(weight, WIDE)
    else:
        value = _with_master(weight, load_stored(masters, at))
    return value


@device_function
def store_value(
    weights: Operand, masters: Operand, at: Position, value: tl.tensor, random: tl.tensor
) -> None:
    WEIGHT: tl.constexpr = weights.zero.dtype
    MASTER: tl.constexpr = masters.zero.dtype
    if value.dtype == MASTER:
        weight, master = narrow(value, WEIGHT), value
    else:
        weight, master = _split(value, random, WEIGHT, 0 if MASTER == WEIGHT else MASTER.primitive_bitwidth)
    store(weights, at, weight)
    if MASTER != WEIGHT:
        store(masters, at, master.to(MASTER))


@device_function
def scales_of(tile: Tile, COLUMN: tl.constexpr) -> tl.tensor:
    """The address of the scale of the tile's first block."""
    return word_of(tile, COLUMN) + tile.start // BLOCK * 4


@device_function
def load_moment(moments: Operand, scales: tl.tensor, at: Position, WIDE: tl.constexpr) -> tl.tensor:
    """The place must hold whole blocks."""
    stored = load_stored(moments, at)
    if stored.dtype.primitive_bitwidth == 8:
        level = stored.to(tl.float32)
        power = level * tl.abs(level)
        share = power * (1 / _MEAN_TOP) if stored.dtype == tl.int8 else power * power * (1 / _VARIANCE_TOP)
        pointers, exist = _scales_at(scales, at)
        values = tl.reshape(_in_blocks(share) * tl.load(pointers, exist, other=0)[:, None], (stored.numel,))
    else:
        values = widen(stored, WIDE)
    return values


@device_function
def store_moment(
    moments: Operand, scales: tl.tensor, at: Position, values: tl.tensor, random: tl.tensor
) -> None:
    DTYPE: tl.constexpr = moments.zero.dtype
    if DTYPE.primitive_bitwidth == 8:
        largest = _as_float(tl.max(_in_blocks(tiles.magnitude_bits(values)), 1))
        largest = tl.where(largest < float("inf"), tl.where(largest < _TINY, 0.0, largest), float("nan"))
        inverse = tl.where(largest > 0, tl.div_rn(1.0, largest), 0.0)
        share = tl.reshape(_in_blocks(tl.abs(values)) * inverse[:, None], (values.numel,))
        share = tl.where(share < 1, share, 1.0)
        if tl.int8 == DTYPE:
            stored = _mean_codes(values, share, random)
        else:
            stored = _variance_codes(values, share, random)
        pointers, exist = _scales_at(scales, at)
        tl.debug_barrier()  # several threads read each scale, and one of them writes it
        tl.store(pointers, largest, exist)
    elif tl.uint16 == DTYPE:
        stored, _ = _split(values, random, DTYPE, 0)
    else:
        stored = values
    store(moments, at, stored)


# A level is `floor(root + chance)` with IEEE's roots, of which each takes ten instructions. So the encoders
# take an approximate root, which leaves two levels to choose from, and choose by exact comparisons:
#
# - The upper level is reached once the rounded root is `least = upper - chance`, which is a float.
# - With `below` as the float before it, the rounded root of `x` reaches `least` just if `x > below * least`.
#   The root must pass their midpoint, and no float lies between its square and that product.


@device_function
def _mean_codes(values: tl.tensor, share: tl.tensor, random: tl.tensor) -> tl.tensor:
    chance = random.to(tl.float32) * 2.0**-16
    # This rounds as `chance * (1 - chance)` does, since that difference is exact.
    wanted = share * _MEAN_TOP - fma(chance * -1.0, chance, chance)
    # If `wanted` is negative, the upper level is at most 1, and is not reached.
    lower, least = _two_levels(tl.sqrt(tl.abs(wanted)), chance, 0)
    least -= 2.0**-25  # a sum this far below 1 rounds up to it; for higher levels this changes nothing
    level = tl.maximum(lower + _exceeds(wanted, least, _moved(least, -1)), 0)
    return tl.where(values < 0, -level, level).to(tl.int8)


@device_function
def _variance_codes(values: tl.tensor, share: tl.tensor, random: tl.tensor) -> tl.tensor:
    """No variance is negative, so only a zero has a level near 1, and no sum that matters is rounded."""
    wanted = share * _VARIANCE_TOP
    lower, least = _two_levels(tl.sqrt(tl.sqrt(wanted)), _as_float(random + _LIFT_BITS), _LIFT)
    # The first root must exceed `below * least`, and so reach the float after `short`.
    below = _moved(least, -1)
    product = least * below
    short = _moved(product, -_exceeds(product, least, below))
    level = lower + _exceeds(wanted, _moved(short, 1), short)
    return tl.maximum(level, tl.where(values > 0, _LEAST_VARIANCE, 0)).to(tl.uint8)


@device_function
def _two_levels(estimate: tl.tensor, chance: tl.tensor, LIFT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The lower level, which may be -1, and the least root of the upper one.

    `estimate` may be 0.49 away from the root. `chance` comes with `LIFT` added to it.
    """
    SHIFT: tl.constexpr = ROUNDER - LIFT - 1
    rounded = estimate + chance + SHIFT
    return _as_bits(rounded) - _as_bits(ROUNDER), rounded - SHIFT - chance


@device_function
def _moved(values: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The floats that lie `steps` further from zero."""
    return _as_float(_as_bits(values) + steps)


@device_function
def _exceeds(value: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """1 where `value` is above the exact product of the others, and else 0."""
    return _as_bits(fma(left, right, value * -1.0)) >> 31 & 1


@device_function
def _as_bits(values: tl.tensor) -> tl.tensor:
    return tl.cast(values, tl.int32, bitcast=True)


@device_function
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@device_function
def _in_blocks(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.numel // BLOCK, BLOCK))


@device_function
def _scales_at(scales: tl.tensor, at: Position) -> tuple[tl.tensor, ...]:
    blocks = at.first // BLOCK + tl.arange(0, at.offsets.numel // BLOCK)
    return scales.to(tl.pointer_type(tl.float32)) + blocks, at.FAST | (blocks * BLOCK < at.length)
