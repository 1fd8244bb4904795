"""The formats in plain torch. Without `random`, values round to nearest."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit.kernels.backend import TINY
from gradkit.kernels.formats import definition
from gradkit.kernels.formats.definition import BLOCK, CODES, FP16_NORMAL, HALVES, MEAN_CODE, REMAINDER_BITS

_WORD, _HALF_WAY = 0xFFFFFFFF, 0x8000


class RandomBits(NamedTuple):
    """16 bits an element in each, as int32."""

    mean: Tensor
    variance: Tensor
    weight: Tensor


def random_bits(random_offset: int, numel: int, step: Tensor) -> RandomBits:
    places = torch.arange(random_offset, random_offset + numel, device=step.device)
    word = _hashed(places + _hashed(step.long().reshape(())))
    parts = word, word >> 16, word * definition.THIRD_PART_MULTIPLIER >> 16
    return RandomBits._make((part & 0xFFFF).int() for part in parts)


def _hashed(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ word >> 16) * definition.FIRST_MULTIPLIER & _WORD
    word = (word ^ word >> 15) * definition.SECOND_MULTIPLIER & _WORD
    return word ^ word >> 15


def load_master(weight: Tensor, master: Tensor | None) -> Tensor:
    """What an update starts from. A whole master that does not round to its weight gives way to it."""
    if master is None:
        return weight.float() if weight.dtype in HALVES else weight
    if master.dtype in REMAINDER_BITS:
        return joined(weight, master)
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    """The fp32 value of a 16-bit weight with its remainder."""
    dropped = HALVES[weight.dtype].dropped
    count = (weight.view(torch.int16).int() & 0x7FFF) << dropped
    # The remainder may be that of an earlier weight, and must not take a zero or an inf across the edge.
    count = (count + (remainder.int() << dropped - REMAINDER_BITS[remainder.dtype])).clamp(min=0)
    return torch.where(weight.isfinite(), _from_count(count, weight.dtype).copysign(weight), weight)


def split(
    value: Tensor, dtype: torch.dtype, remainder_dtype: torch.dtype | None, random: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The inverse of `joined`."""
    half, kept = HALVES[dtype], REMAINDER_BITS[remainder_dtype]
    lost = half.dropped - kept
    count = _to_count(value, dtype).clamp(max=half.inf << half.dropped)
    count = count + ((_HALF_WAY if random is None else random) >> 16 - lost) >> lost
    rounded = count + (1 << kept >> 1) >> kept
    bits = torch.where(value.isnan(), half.nan, rounded | value.view(torch.int32) >> 16 & -0x8000)
    remainder = None if remainder_dtype is None else (count - (rounded << kept)).to(remainder_dtype)
    return bits.short().view(dtype), remainder


def remainder_beside(weight: Tensor, value: Tensor, remainder_dtype: torch.dtype) -> Tensor:
    """The remainder that brings a given weight closest to `value`."""
    half, limits = HALVES[weight.dtype], torch.iinfo(remainder_dtype)
    lost = half.dropped - REMAINDER_BITS[remainder_dtype]
    gap = _to_count(value, weight.dtype).long() - _to_count(weight.float(), weight.dtype)
    return (gap + (1 << lost >> 1) >> lost).clamp(limits.min, limits.max).to(remainder_dtype)


def _to_count(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The magnitude's bits in `dtype`, followed by those that it drops."""
    magnitude = value.abs()
    if dtype == torch.bfloat16:
        return magnitude.view(torch.int32)
    small = (magnitude + FP16_NORMAL).view(torch.int32) - definition.FP16_NORMAL_BITS
    return torch.where(magnitude < FP16_NORMAL, small, magnitude.view(torch.int32) - definition.FP16_REBIAS)


def _from_count(count: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:
        return count.view(torch.float32)
    small = (count + definition.FP16_NORMAL_BITS).view(torch.float32) - FP16_NORMAL
    return torch.where(count < 1 << 23, small, (count + definition.FP16_REBIAS).view(torch.float32))


def for_each_element(scales: Tensor, numel: int) -> Tensor:
    return scales[:, None].expand(-1, BLOCK).reshape(-1)[:numel]


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """`scales` has one for each element."""
    code, level = CODES[codes.dtype], codes.float()
    level = level * level.abs()
    return (level if code is MEAN_CODE else level * level) * float(code.top**-code.power) * scales


def encoded(values: Tensor, dtype: torch.dtype, random: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes of a vector that starts a block, and the scale of each block."""
    code, magnitudes = CODES[dtype], values.abs()
    scales = pad(magnitudes, (0, -len(values) % BLOCK)).view(-1, BLOCK).amax(1)
    scales = torch.where(scales.isfinite(), torch.where(scales < TINY, 0.0, scales), math.nan)
    share = magnitudes * for_each_element(torch.where(scales > 0, 1 / scales, 0.0), len(values))
    wanted = torch.where(share < 1, share, 1.0) * float(code.top**code.power)
    chance = (_HALF_WAY if random is None else random) * 2.0**-16
    if code is MEAN_CODE:
        level = ((wanted - chance * (1 - chance)).clamp(min=0).sqrt() + chance).trunc().copysign(values)
    else:
        level = (wanted.sqrt().sqrt() + chance).trunc().maximum((values > 0) * definition.LEAST_VARIANCE)
    return level.to(dtype), scales


def load_moment(stored: Tensor, scales: Tensor | None) -> Tensor:
    if scales is not None:
        return decoded(stored, for_each_element(scales, len(stored)))
    return stored.float() if stored.dtype == torch.bfloat16 else stored


def store_moment(
    stored: Tensor, scales: Tensor | None, values: Tensor, random: Tensor | None, skip: Tensor | None
) -> None:
    if scales is not None:
        values, new_scales = encoded(values, stored.dtype, random)
        write_unless(skip, scales, new_scales)
    elif stored.dtype == torch.bfloat16:
        values, _ = split(values, stored.dtype, None, random)
    write_unless(skip, stored, values)


def store_master(
    weight: Tensor, master: Tensor | None, value: Tensor, random: Tensor | None, skip: Tensor | None = None
) -> None:
    rest: Tensor | None = value
    if weight.dtype in HALVES and (master is None or master.dtype in REMAINDER_BITS):
        value, rest = split(value, weight.dtype, None if master is None else master.dtype, random)
    write_unless(skip, weight, value)
    if master is not None and rest is not None:
        write_unless(skip, master, rest)


def write_unless(skip: Tensor | None, target: Tensor, new: Tensor) -> None:
    target.copy_(new if skip is None else torch.where(skip, target, new))
