"""Joining and splitting in Triton. A call has one tensor, so it needs no table."""

import triton.language as tl
from torch import Tensor

from gradkit.kernels.formats.triton import first_counter, load_value, random_bits, store_value
from gradkit.kernels.triton.launch import DTYPES, device_function, kernel, launch
from gradkit.kernels.triton.tiles import Position, load, operand_at, over_whole_tile, store, tile_of_vector

_TILE = 1024


@device_function
def _convert(at: Position, operands: tl.tuple, counter: tl.tensor, SPLITS: tl.constexpr) -> None:
    values, weights, masters = operands
    if SPLITS:
        _, _, random = random_bits(counter + at.offsets.to(tl.uint32))
        store_value(weights, masters, at, load(values, at, tl.float32), random)
    else:
        store(values, at, load_value(weights, masters, at, tl.float32))


@kernel
def masters_kernel(
    value: tl.int64,
    weight: tl.int64,
    master: tl.int64,
    length: tl.int64,
    step: tl.int64,
    random_offset: tl.int64,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start, count = tile_of_vector(length, TILE)
    values, weights = operand_at(value, tl.float32, start), operand_at(weight, WEIGHT, start)
    masters = operand_at(master, MASTER, start)
    counter = first_counter(
        random_offset + start, tl.load(step.to(tl.pointer_type(tl.float32)), step != 0, other=0)
    )
    over_whole_tile(_convert, (values, weights, masters), (counter, SPLITS), count, TILE)


def join_master(value: Tensor, weight: Tensor, master: Tensor) -> None:
    _launch(value, weight, master, None, 0)


def split_master(
    value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, random_offset: int
) -> None:
    _launch(value, weight, weight if remainder is None else remainder, step, random_offset)


def _launch(value: Tensor, weight: Tensor, master: Tensor, step: Tensor | None, random_offset: int) -> None:
    launch(
        masters_kernel,
        value.device,
        -(-len(value) // _TILE),
        *(value, weight, master, len(value), step, random_offset),
        WEIGHT=DTYPES[weight.dtype],
        MASTER=DTYPES[master.dtype],
        SPLITS=step is not None,
        TILE=_TILE,
    )
