"""Triton's formats take shortcuts. They must give the bits of the definition, for every input.

GRADKIT_LONG=1 tries every level and every int8 remainder.
"""

import os

import numpy as np
import pytest
import torch

from gradkit.kernels.internal import formats

pytest.importorskip("triton")

import triton.language as tl

from gradkit.kernels.formats.triton import _mean_codes, _split, _variance_codes, _with_master
from gradkit.kernels.triton.launch import INTERPRETED, kernel, launch

DEVICE = "cpu" if INTERPRETED else "cuda"
TILE = 2**16 if INTERPRETED else 1024  # the interpreter's time goes by programs
BF16, INT16, INT8 = torch.bfloat16, torch.int16, torch.int8
EVERY_HALF = np.arange(2**16, dtype=np.int32)
ONE_BITS = 0x3F800000

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
each_moment = pytest.mark.parametrize("moment", ["mean", "variance"])


def some_of(numbers):
    """The ends, and those at and beside a power of two, where the spacing of floats changes."""
    if os.environ.get("GRADKIT_LONG") == "1":
        return numbers
    return [number for number in numbers if any(abs(abs(number) - 2**power) <= 1 for power in range(9))]


@kernel
def apply(out: tl.int64, first: tl.int64, second: tl.int64, PIECE: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    bits = tl.load(first.to(tl.pointer_type(tl.int32)) + at)
    other = tl.load(second.to(tl.pointer_type(tl.int32)) + at)
    value = bits.to(tl.float32, bitcast=True)
    if PIECE == "mean":
        result = _mean_codes(value, tl.abs(value), other)
    elif PIECE == "variance":
        result = _variance_codes(value, value, other)
    elif PIECE == "join 8":
        result = _with_master(bits.to(tl.uint16), other.to(tl.int8)).to(tl.int32, bitcast=True)
    elif PIECE == "join 16":
        result = _with_master(bits.to(tl.uint16), other.to(tl.int16)).to(tl.int32, bitcast=True)
    else:  # how many bits a split keeps
        weight, remainder = _split(value, other, tl.uint16, PIECE)
        result = weight.to(tl.int32) << 16 | remainder & (1 << PIECE) - 1
    tl.store(out.to(tl.pointer_type(tl.int32)) + at, result.to(tl.int32))


def run(piece, first, second):
    """Both arguments have 32 bits an element, and whole tiles."""
    first, second = (torch.as_tensor(each).to(DEVICE) for each in (first, second))
    out = torch.empty_like(second)
    launch(apply, out.device, len(out) // TILE, out, first, second, PIECE=piece, TILE=TILE)
    return out.cpu().numpy()


def defined_codes(moment, values, random):
    """For a block whose scale is 1. NumPy's roots are IEEE's, while torch's may be one bit off."""
    chance = random.astype(np.float32) / 2**16
    if moment == "mean":
        wanted = np.abs(values) * np.float32(127**2) - chance * (1 - chance)
        return np.copysign(np.floor(np.sqrt(np.maximum(wanted, 0)) + chance), values)
    return np.maximum(np.floor(np.sqrt(np.sqrt(values * np.float32(255**4))) + chance), 4 * (values > 0))


def least_bits_that_reach(moment, level):
    """For every chance, by bisection."""
    short, least = np.zeros_like(EVERY_HALF), np.full_like(EVERY_HALF, ONE_BITS)
    for _ in range(30):
        half = (least - short) >> 1
        reached = defined_codes(moment, (short + half).view(np.float32), EVERY_HALF) >= level
        short, least = short + half * ~reached, least - (least - short - half) * reached
    return least


@pytest.mark.parametrize(("moment", "levels"), [("mean", range(1, 128)), ("variance", range(4, 256))])
def test_every_code_starts_at_the_defined_float_for_every_chance(moment, levels):
    for level in some_of(levels):
        least = least_bits_that_reach(moment, level)
        assert (run(moment, least, EVERY_HALF) == level).all(), level
        before = 0 if (moment, level) == ("variance", 4) else level - 1
        assert (run(moment, least - 1, EVERY_HALF) == before).all(), level


def wrong_codes(moment):
    """Among values between the edges of levels, of every exponent, and at both ends."""
    generator, size = np.random.default_rng(0), len(EVERY_HALF)
    ends = np.repeat([0, 1e-45, 1e-38, 1e-12, 1], size)
    any_exponent = generator.integers(0, ONE_BITS, 2 * size, dtype=np.int32).view(np.float32)
    values = np.concatenate([ends, any_exponent, generator.random(4 * size) ** 2]).astype(np.float32)
    if moment == "mean":
        values[generator.random(len(values)) < 0.5] *= -1
    random = np.resize(EVERY_HALF, len(values))
    return np.count_nonzero(run(moment, values, random) != defined_codes(moment, values, random))


@each_moment
def test_codes_are_the_defined_ones_between_their_edges(moment):
    assert wrong_codes(moment) == 0


@pytest.mark.slow
@each_moment
@pytest.mark.skipif(not INTERPRETED, reason="steers the interpreter")
@pytest.mark.parametrize(("error", "harmless"), [(-1e-3, True), (1e-3, True), (1e-2, False)])
def test_the_approximate_root_may_be_far_worse_than_a_gpus(moment, error, harmless, monkeypatch):
    """A GPU's is off by about 1e-7, and takes subnormal numbers as zero."""
    from triton.runtime.interpreter import interpreter_builder

    def poor_root(values):
        return np.sqrt(values * (values >= 2.0**-126)) * np.float32(1 + error)

    monkeypatch.setattr(
        interpreter_builder, "create_sqrt", lambda x: interpreter_builder.unary_op(x, poor_root)
    )
    assert (wrong_codes(moment) == 0) == harmless


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "remainders"),
    [(INT8, some_of(range(-128, 128))), (INT16, [-32768, -32767, -1, 0, 1, 255, 32767])],
    ids=str,
)
def test_every_bf16_weight_joins_its_remainder_as_in_the_reference(dtype, remainders):
    weights = torch.from_numpy(EVERY_HALF).short().view(BF16)
    for remainder in remainders:
        found = run(f"join {8 * dtype.itemsize}", EVERY_HALF, np.full_like(EVERY_HALF, remainder))
        expected = formats.joined(weights, torch.full_like(weights, remainder, dtype=dtype))
        assert np.array_equal(found, expected.view(torch.int32)), remainder


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "kept"), [(None, 0), (INT8, 8), (INT16, 16)], ids=str)
def test_values_around_every_bf16_weight_split_as_in_the_reference(dtype, kept):
    for low_half in (0, 1, 0xFF, 0x7EFF, 0x7F01, 0x7FFF, 0x8000, 0xFF00, 0xFFFF):
        values = torch.from_numpy(EVERY_HALF << 16 | low_half).view(torch.float32)
        for random in (0, 0xFF, 0x100, 0x8000, 0xFFFF):
            randoms = torch.full_like(values, random, dtype=torch.int32)
            weight, remainder = formats.split(values, BF16, dtype, randoms)
            expected = weight.view(INT16).int() << 16 | (remainder.int() % 2**kept if dtype else 0)
            assert np.array_equal(run(kept, values, randoms), expected), (low_half, random)
