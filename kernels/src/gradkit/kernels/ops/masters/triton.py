"""Joining and splitting in Triton. A call has one tensor, so it needs no table."""

import triton.language as tl
from torch import Tensor

from gradkit.kernels.formats.triton import STORED_DTYPES, first_counter, load_value, random_bits, store_value
from gradkit.kernels.triton.launch import device_function, kernel, launch
from gradkit.kernels.triton.tiles import is_fast, load_stored, store

_TILE = 1024


@device_function
def _convert(
    addresses: tl.tuple,
    count: tl.tensor,
    counter: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    values, weights, masters = addresses
    offsets = tl.arange(0, TILE)
    if SPLITS:
        _, _, random = random_bits(counter + offsets.to(tl.uint32))
        value = load_stored(values, offsets, count, tl.float32, FAST)
        store_value(weights, masters, offsets, count, value, random, WEIGHT, MASTER, FAST)
    else:
        store(
            values,
            offsets,
            count,
            load_value(weights, masters, offsets, count, WEIGHT, MASTER, tl.float32, FAST),
            FAST,
        )


@kernel
def masters_kernel(
    value: tl.int64,
    weight: tl.int64,
    master: tl.int64,
    length: tl.int64,
    step: tl.int64,
    origin: tl.int64,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`MASTER` is `WEIGHT` where there is none."""
    start = tl.program_id(0).to(tl.int64) * TILE
    count = tl.minimum(length - start, TILE).to(tl.int32)
    addresses = value + start * 4, weight + start * 2, master + start * (MASTER.primitive_bitwidth // 8)
    counter = first_counter(origin + start, tl.load(step.to(tl.pointer_type(tl.float32)), step != 0, other=0))
    if is_fast(value | weight | master, count, TILE):
        _convert(addresses, count, counter, WEIGHT, MASTER, SPLITS, TILE, True)
    else:
        _convert(addresses, count, counter, WEIGHT, MASTER, SPLITS, TILE, False)


def join_master(value: Tensor, weight: Tensor, master: Tensor) -> None:
    _launch(value, weight, master, None, 0)


def split_master(value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, origin: int) -> None:
    _launch(value, weight, weight if remainder is None else remainder, step, origin)


def _launch(value: Tensor, weight: Tensor, master: Tensor, step: Tensor | None, origin: int) -> None:
    launch(
        masters_kernel,
        value.device,
        -(-len(value) // _TILE),
        *(value, weight, master, len(value), 0 if step is None else step, origin),
        WEIGHT=STORED_DTYPES[weight.dtype],
        MASTER=STORED_DTYPES[master.dtype],
        SPLITS=step is not None,
        TILE=_TILE,
    )
