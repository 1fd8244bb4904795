"""What the bits of narrow optimizer state mean. Checkpoints hold them, so none of this may change.

**Remainders.** A 16-bit weight's magnitude, read as an integer, counts its representable values. A remainder
of 8 or 16 bits is a signed fraction of one such count. Ties round away from zero, since ties to even would
need one value more than the bits have, and a weight that crept up to the missing one would stay there.

**Scales.** Each `BLOCK` neighbours in memory share an fp32 scale, which is their largest magnitude, or NaN if
one of them is not finite. The scales are a vector in the order of the blocks, of which the last may be short.

**Codes.** A code `c` stands for `scale * (c / top) ** power`, with the sign of `c`. For a magnitude of
`scale * x / top ** power`, and a uniform random `u`:

- a mean's code is `floor(sqrt(x - u * (1 - u)) + u)`, whose square is `x` on average;
- a variance's is `floor(x ** 0.25 + u)`. That is a little high on average, by about as much as its noise
  would otherwise lengthen the step.

**Random bits** are a hash of a counter: the tensor's `random_offset`, plus the element's place, plus the hash
of the step count. The hash has three 16-bit parts: for the mean, the variance and the weight.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

BLOCK = 64


class Code(NamedTuple):
    dtype: torch.dtype
    top: int
    power: int


MEAN_CODE = Code(torch.int8, 127, 2)
VARIANCE_CODE = Code(torch.uint8, 255, 4)
# No variance but 0 gets a lower code. Its root is four times a mean's first level, so that a tiny mean which
# rounds up makes no huge step. With 1, steps reached 28 times the rate.
LEAST_VARIANCE = 4
CODES = {code.dtype: code for code in (MEAN_CODE, VARIANCE_CODE)}


class Half(NamedTuple):
    """A 16-bit float."""

    dropped: int  # how many fewer bits of precision it has than fp32
    inf: int
    nan: int


HALVES = {torch.bfloat16: Half(16, 0x7F80, 0x7FC0), torch.float16: Half(13, 0x7C00, 0x7E00)}
REMAINDER_BITS = {torch.int16: 16, torch.int8: 8, None: 0}

# Below this, fp16's values are evenly spaced, as they are in the binade above it.
FP16_NORMAL = 2.0**-14
FP16_NORMAL_BITS, FP16_REBIAS = 113 << 23, 112 << 23

# Two rounds of xor-shift and multiply, with multipliers from Chris Wellons's hash-prospector.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
THIRD_PART_MULTIPLIER = 0x2C9277B5


def block_count(numel: int) -> int:
    return -(-numel // BLOCK)


def block_counts(lengths: Iterable[int]) -> list[int]:
    """For every step's check, which cannot afford a call for each tensor."""
    return [-(-length // BLOCK) for length in lengths]


def blocks_of(run: slice) -> slice:
    """Where the scales lie of elements that start a block."""
    return slice(run.start // BLOCK, block_count(run.stop))
