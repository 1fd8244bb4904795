"""Muon's first pass in Triton."""

import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.float_bits import float_bits
from gradkit.kernels.formats import triton as formats
from gradkit.kernels.ops.muon.api import Momenta
from gradkit.kernels.triton.launch import device_function, kernel, launch
from gradkit.kernels.triton.scalars import read_flag, read_scalar, scalar_arguments
from gradkit.kernels.triton.tables import Table, Tile, locate, operands_of, word_of
from gradkit.kernels.triton.tiles import Position, load, over_whole_tile, pointer_to, store, wide_for

_TILE = 1024
# The columns of the table, after three that have a value for each element.
_SCALES, _STEPS, _ORIGINS = map(tl.constexpr, (3, 4, 5))


@device_function
def _counters(tile: Tile, HAS_STEPS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    step = tl.load(pointer_to(word_of(tile, _STEPS), tl.float32)) if HAS_STEPS else tile.start * 0
    first = formats.first_counter(word_of(tile, _ORIGINS) + tile.start, step)
    return first + tl.arange(0, TILE).to(tl.uint32)


@device_function
def _push(
    at: Position, operands: tl.tuple, scales: tl.tensor, numbers: tl.tuple, NESTEROV: tl.constexpr
) -> None:
    momenta, grads, directions = operands
    factor, rate, momentum, counters = numbers
    grad = load(grads, at, factor.dtype) * factor
    mean = formats.load_moment(momenta, scales, at, factor.dtype)
    mean += (grad - mean) * rate
    store(directions, at, grad + (mean - grad) * momentum if NESTEROV else mean)
    random, _, _ = formats.random_bits(counters)
    formats.store_moment(momenta, scales, at, mean, random)


@kernel
def push_momenta_kernel(
    table: tl.int64,
    entries: tl.int64,
    factor_word: tl.int64,
    factor_size: tl.int64,
    momentum_bits: tl.int64,
    skip: tl.int64,
    DTYPES: tl.constexpr,
    NESTEROV: tl.constexpr,
    HAS_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if read_flag(skip):
        return
    WIDE: tl.constexpr = wide_for(DTYPES[0])
    tile = locate(table, entries, TILE)
    operands, scales = operands_of(tile, DTYPES), formats.scales_of(tile, _SCALES)
    momentum = momentum_bits.to(tl.float64, bitcast=True)
    factor = read_scalar(factor_word, factor_size).to(WIDE)
    numbers = factor, (1 - momentum).to(WIDE), momentum.to(WIDE), _counters(tile, HAS_STEPS, TILE)
    over_whole_tile(_push, operands, (scales, numbers, NESTEROV), tile.length, TILE)


def push_momenta(
    tensors: Momenta, momentum: float, nesterov: bool, factor: Scalar, skip: Tensor | None
) -> None:
    grads, momenta, scales, directions, steps, random_offsets = tensors
    table = Table([momenta, grads, directions, scales or momenta, steps or momenta], _TILE)
    table.append(random_offsets)
    launch(
        push_momenta_kernel,
        table.device,
        table.tiles,
        *(table.upload(), table.entries, *scalar_arguments(factor), float_bits(momentum), skip),
        DTYPES=table.dtypes[:3],
        NESTEROV=bool(nesterov),
        HAS_STEPS=bool(steps),
        TILE=_TILE,
    )
