"""Power sums in two launches: a part for each tile, then one program a group to merge them in a fixed order.

`ORDER` is "0", "1", "2", "inf", "-inf", or "p" for any other. A tile leaves a total, an extreme, or, if its
powers could leave the range of fp64 (`SCALED`), its largest magnitude and the total relative to that.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import compute_dtype
from gradkit.kernels.calls.column import OneEach
from gradkit.kernels.float_bits import float_bits
from gradkit.kernels.triton import tiles
from gradkit.kernels.triton.launch import device_function, kernel, launch, register_budget, warps_for
from gradkit.kernels.triton.sums import MERGE_TILING, THREADS, sum_of_parts, sum_of_powers
from gradkit.kernels.triton.tables import Table, locate, operands_of
from gradkit.kernels.triton.tiles import Position, is_finite, load, over_whole_tile, pointer_to, wide_for

_ORDERS = {0.0: "0", 1.0: "1", 2.0: "2", math.inf: "inf", -math.inf: "-inf"}

# Large tiles leave few parts to merge, but fp64 values and powers need more registers.
_TILE = 8192
_WIDE_TILING = (1024, 4)  # elements and warps

_INF_BITS = tl.constexpr(float_bits(math.inf))
# A NaN that is also the least of the magnitudes' bits, so that a minimum keeps it.
_NAN_BITS = tl.constexpr(-1)


@device_function
def _power(magnitudes: tl.tensor, p: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == "1":
        powers = magnitudes
    elif ORDER == "2":
        powers = magnitudes * magnitudes
    else:
        powers = tl.exp(p * tl.log(magnitudes))
    return powers


@device_function
def _magnitude_from_bits(bits: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return bits.to(WIDE, bitcast=True).to(tl.float64)


@device_function
def _nan_unless(condition: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(condition, value.to(tl.int64, bitcast=True), _NAN_BITS).to(tl.float64, bitcast=True)


@device_function
def _measure(
    at: Position, operands: tl.tuple, part: tl.tensor, p: tl.tensor, ORDER: tl.constexpr, SCALED: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = operands[0].zero.dtype
    WIDE: tl.constexpr = wide_for(DTYPE)
    values = load(operands[0], at, WIDE)
    bits = tiles.magnitude_bits(values)
    top = tl.max(bits, 0)  # compiled away for the orders that do not use it
    largest = _magnitude_from_bits(top, WIDE)
    if SCALED:
        scale = tl.where(is_finite(largest), largest, 1.0)
        ratios = _magnitude_from_bits(bits, WIDE) / tl.where(scale == 0, 1.0, scale)
        tl.store(part + 1, tl.sum(_power(ratios, p, ORDER), 0))
        result = scale
    elif ORDER == "inf":
        result = largest
    elif ORDER == "-inf":
        smallest = _magnitude_from_bits(tl.min(tl.where(at.offsets < at.length, bits, top), 0), WIDE)
        result = _nan_unless(is_finite(largest), smallest)
    elif ORDER == "0":
        result = _nan_unless(is_finite(largest), tl.sum((bits != 0).to(tl.int32), 0).to(tl.float64))
    else:
        # The same runs on both paths, so that a norm does not depend on where its tensor lies.
        result = sum_of_powers(values, 1 if ORDER == "1" else 2, 128 // tiles.bits_in(DTYPE))
    tl.store(part, result)


@kernel
def measure_kernel(
    parts: tl.int64,
    table: tl.int64,
    entries: tl.int64,
    p_bits: tl.int64,
    DTYPES: tl.constexpr,
    ORDER: tl.constexpr,
    SCALED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    p = p_bits.to(tl.float64, bitcast=True)
    part = pointer_to(parts, tl.float64) + tl.program_id(0) * (2 if SCALED else 1)
    tile = locate(table, entries, TILE)
    over_whole_tile(_measure, operands_of(tile, DTYPES), (part, p, ORDER, SCALED), tile.length, TILE)


@device_function
def _extreme_of_parts(
    parts: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, LEAST: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    NEUTRAL: tl.constexpr = _INF_BITS if LEAST else 0
    extremes = tl.full((TILE,), NEUTRAL, tl.int64)
    done = count * 0
    while done < count:
        offsets = done + tl.arange(0, TILE)
        bits = tl.load(parts.to(tl.pointer_type(tl.int64)) + offsets * STRIDE, offsets < count, other=NEUTRAL)
        # A cast may have given a NaN either sign.
        extremes = tl.minimum(extremes, bits) if LEAST else tl.maximum(extremes, bits & 0x7FFFFFFFFFFFFFFF)
        done += TILE
    extreme = tl.min(extremes, 0) if LEAST else tl.max(extremes, 0)
    return extreme.to(tl.float64, bitcast=True)


@device_function
def _rescaled_sum_of_parts(
    parts: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    p: tl.tensor,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    totals = tl.full((TILE,), 0, tl.float64)
    done = count * 0
    while done < count:
        offsets = done + tl.arange(0, TILE)
        weights = _power(tl.load(parts + 2 * offsets, offsets < count, other=0.0) / scale, p, ORDER)
        found = tl.load(parts + 2 * offsets + 1, offsets < count, other=0.0)
        totals += tl.where(is_finite(found), found * weights, found)  # an inf stays one at a weight of 0
        done += TILE
    return tl.sum(totals, 0)


@kernel
def merge_kernel(
    sums: tl.int64,
    parts: tl.int64,
    table: tl.int64,
    bounds_index: tl.int64,
    p_bits: tl.int64,
    ORDER: tl.constexpr,
    SCALED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group = tl.program_id(0)
    bounds = pointer_to(table, tl.int64) + bounds_index + group
    first = tl.load(bounds)
    count = (tl.load(bounds + 1) - first).to(tl.int32)
    own = pointer_to(parts, tl.float64) + first * (2 if SCALED else 1)
    scale = tl.full((), 1, tl.float64)
    total = tl.full((), 1, tl.float64)
    if SCALED:
        largest = _extreme_of_parts(own, count, 2, False, TILE)
        scale = tl.where(largest == 0, scale, largest)
        total = _rescaled_sum_of_parts(own, count, scale, p_bits.to(tl.float64, bitcast=True), ORDER, TILE)
    elif ORDER == "inf" or ORDER == "-inf":
        scale = _extreme_of_parts(own, count, 1, ORDER == "-inf", TILE)
    else:
        total = sum_of_parts(own, count, TILE)
    pair = pointer_to(sums, tl.float64) + 2 * group
    tl.store(pair, scale)
    tl.store(pair + 1, total)


def power_sums(groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
    tensors = groups.column if isinstance(groups, OneEach) else [t for group in groups for t in group]
    wide, order = compute_dtype(tensors[0]), _ORDERS.get(p, "p")
    scaled = order == "p" or (wide == torch.float64 and order in ("1", "2"))
    tile, warps = _WIDE_TILING if scaled or wide == torch.float64 else (_TILE, warps_for(THREADS))
    merge_tile, merge_warps = _WIDE_TILING if scaled else MERGE_TILING
    table = Table([tensors], tile)
    bounds_index = table.append([table.first_tiles[i] for i in accumulate(map(len, groups), initial=0)])
    words = table.upload()
    parts = torch.empty(table.tiles * (2 if scaled else 1), dtype=torch.float64, device=table.device)
    sums = parts.new_empty((len(groups), 2))
    launch(
        measure_kernel,
        table.device,
        table.tiles,
        *(parts, words, table.entries, float_bits(p)),
        DTYPES=table.dtypes,
        ORDER=order,
        SCALED=scaled,
        TILE=tile,
        num_warps=warps,
        **register_budget(),
    )
    launch(
        merge_kernel,
        table.device,
        len(groups),
        *(sums, parts, words, bounds_index, float_bits(p)),
        ORDER=order,
        SCALED=scaled,
        TILE=merge_tile,
        num_warps=merge_warps,
        **(register_budget() if scaled else {}),
    )
    return sums
