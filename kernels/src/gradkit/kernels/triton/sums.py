"""A tile's sum of magnitudes or squares, with no fp64 work on each element, and the total of all tiles.

Most GPUs are so slow in fp64 that such work would take longer than reading the memory. So a tile is scaled by
a power of two, which is exact. Each thread adds its values in pairs in fp32, and widens only its sum.

A term is rounded once when it is squared, and once in each round of pairs. No term is negative, so 32 values
a thread give a relative error of at most 6 * 2^-24. What underflows is below 2^-126 of the largest term.
"""

import triton.language as tl

from gradkit.kernels.triton.launch import device_function
from gradkit.kernels.triton.tiles import magnitude_bits

# A program of this many threads has one partial sum in each.
THREADS = 256
_PARTIAL_SUMS = tl.constexpr(THREADS)
MERGE_TILING = (4096, 16)  # the elements and the warps of the program that adds up the tiles' sums


@device_function
def sum_of_powers(values: tl.tensor, POWER: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The fp64 sum of `|values| ** POWER`, for a power of 1 or 2.

    Threads take turns at runs of `RUN` neighbours. Any other power of two is as accurate, but slower.
    """
    bits = magnitude_bits(tl.reshape(values, (values.numel,)))
    # Within these limits both the unit and its inverse are normal numbers. A NaN or inf stays one.
    exponent = tl.minimum(tl.maximum(tl.max(bits, 0) >> 23, 1), 253)
    terms = bits.to(tl.float32, bitcast=True) * _power_of_two(254 - exponent)
    unit = _power_of_two(exponent).to(tl.float64)
    if POWER == 2:
        terms *= terms
        unit *= unit
    return tl.sum(_add_in_pairs(terms, RUN).to(tl.float64), 0) * unit


@device_function
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@device_function
def _add_in_pairs(terms: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """A sum of two has no order to choose, so no compiler changes its bits. Each pair is in one thread."""
    HALF: tl.constexpr = terms.numel // 2
    if HALF >= _PARTIAL_SUMS * RUN:
        terms = _add_in_pairs(tl.sum(tl.reshape(terms, (2, HALF)), 0), RUN)
    elif HALF >= _PARTIAL_SUMS:
        terms = _add_in_pairs(tl.sum(tl.reshape(terms, (HALF, 2)), 1), RUN)
    return terms


@device_function
def sum_of_parts(parts: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    totals = tl.full((TILE,), 0, tl.float64)
    done = count * 0
    while done < count:
        offsets = done + tl.arange(0, TILE)
        totals += tl.load(parts + offsets, offsets < count, other=0.0)
        done += TILE
    return tl.sum(totals, 0)
