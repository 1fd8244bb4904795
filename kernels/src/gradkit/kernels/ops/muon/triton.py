"""Muon's passes in Triton."""

import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.formats.triton import (
    BLOCK,
    STORED_DTYPES,
    first_counter,
    load_moment,
    load_value,
    random_bits,
    store_moment,
    store_value,
)
from gradkit.kernels.ops.muon.tensors import Descent, Momenta
from gradkit.kernels.triton.launch import (
    DTYPES,
    device_function,
    float_bits,
    kernel,
    launch,
    scalar_arguments,
)
from gradkit.kernels.triton.tables import Table, address_of, locate
from gradkit.kernels.triton.tiles import is_fast, load, narrow, read_scalar, store

_TILE = 1024
# The columns of both tables. The second holds scales or masters.
_UPDATED, _BESIDE, _DIRECTIONS, _GRADS, _STEPS, _ORIGINS = map(tl.constexpr, range(6))


@device_function
def _counters(
    table: tl.tensor,
    entries: tl.tensor,
    entry: tl.tensor,
    start: tl.tensor,
    HAS_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    step = start * 0
    if HAS_STEPS:
        step = tl.load(
            address_of(table, entries, entry, 0, _STEPS, tl.float32).to(tl.pointer_type(tl.float32))
        )
    origin = address_of(table, entries, entry, start, _ORIGINS, tl.int8)
    return first_counter(origin, step) + tl.arange(0, TILE).to(tl.uint32)


@device_function
def _push_tile(
    addresses: tl.tuple,
    count: tl.tensor,
    numbers: tl.tuple,
    counters: tl.tensor,
    MOMENTUM: tl.constexpr,
    GRAD: tl.constexpr,
    DIRECTION: tl.constexpr,
    NESTEROV: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    momenta, scales, grads, directions = addresses
    factor, rate, momentum = numbers
    offsets = tl.arange(0, counters.numel)
    grad = load(grads, offsets, count, GRAD, factor.dtype, FAST) * factor
    mean = load_moment(momenta, scales, 0, offsets, count, MOMENTUM, factor.dtype, FAST)
    mean += (grad - mean) * rate
    store(
        directions,
        offsets,
        count,
        narrow(grad + (mean - grad) * momentum if NESTEROV else mean, DIRECTION),
        FAST,
    )
    random, _, _ = random_bits(counters)
    store_moment(momenta, scales, 0, offsets, count, mean, random, MOMENTUM, FAST)


@kernel
def push_momenta_kernel(
    table: tl.int64,
    entries: tl.int64,
    factor_word: tl.int64,
    factor_size: tl.int64,
    momentum_bits: tl.int64,
    skip: tl.int64,
    MOMENTUM: tl.constexpr,
    GRAD: tl.constexpr,
    DIRECTION: tl.constexpr,
    WIDE: tl.constexpr,
    NESTEROV: tl.constexpr,
    HAS_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(skip.to(tl.pointer_type(tl.int8)), skip != 0, other=0) != 0:
        return
    entry, start, count = locate(table, entries, TILE)
    momenta = address_of(table, entries, entry, start, _UPDATED, MOMENTUM)
    grads = address_of(table, entries, entry, start, _GRADS, GRAD)
    directions = address_of(table, entries, entry, start, _DIRECTIONS, DIRECTION)
    addresses = (
        momenta,
        address_of(table, entries, entry, start // BLOCK, _BESIDE, tl.float32),
        grads,
        directions,
    )
    momentum = momentum_bits.to(tl.float64, bitcast=True)
    numbers = read_scalar(factor_word, factor_size).to(WIDE), (1 - momentum).to(WIDE), momentum.to(WIDE)
    counters = _counters(table, entries, entry, start, HAS_STEPS, TILE)
    if is_fast(momenta | grads | directions, count, TILE):
        _push_tile(addresses, count, numbers, counters, MOMENTUM, GRAD, DIRECTION, NESTEROV, True)
    else:
        _push_tile(addresses, count, numbers, counters, MOMENTUM, GRAD, DIRECTION, NESTEROV, False)


@device_function
def _descend_tile(
    addresses: tl.tuple,
    count: tl.tensor,
    numbers: tl.tuple,
    counters: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    DIRECTION: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    weights, masters, directions = addresses
    decay, lr = numbers
    offsets = tl.arange(0, counters.numel)
    value = load_value(weights, masters, offsets, count, WEIGHT, MASTER, lr.dtype, FAST)
    value = value * decay - load(directions, offsets, count, DIRECTION, lr.dtype, FAST) * lr
    _, _, random = random_bits(counters)
    store_value(weights, masters, offsets, count, value, random, WEIGHT, MASTER, FAST)


@kernel
def descend_kernel(
    table: tl.int64,
    entries: tl.int64,
    lr_word: tl.int64,
    lr_size: tl.int64,
    weight_decay_bits: tl.int64,
    skip: tl.int64,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    DIRECTION: tl.constexpr,
    WIDE: tl.constexpr,
    HAS_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(skip.to(tl.pointer_type(tl.int8)), skip != 0, other=0) != 0:
        return
    entry, start, count = locate(table, entries, TILE)
    weights = address_of(table, entries, entry, start, _UPDATED, WEIGHT)
    masters = address_of(table, entries, entry, start, _BESIDE, MASTER)
    directions = address_of(table, entries, entry, start, _DIRECTIONS, DIRECTION)
    lr = read_scalar(lr_word, lr_size)
    numbers = (1 - lr * weight_decay_bits.to(tl.float64, bitcast=True)).to(WIDE), lr.to(WIDE)
    counters = _counters(table, entries, entry, start, HAS_STEPS, TILE)
    if is_fast(weights | masters | directions, count, TILE):
        _descend_tile(
            (weights, masters, directions), count, numbers, counters, WEIGHT, MASTER, DIRECTION, True
        )
    else:
        _descend_tile(
            (weights, masters, directions), count, numbers, counters, WEIGHT, MASTER, DIRECTION, False
        )


def push_momenta(
    tensors: Momenta, momentum: float, nesterov: bool, factor: Scalar, skip: Tensor | None
) -> None:
    grads, momenta, scales, directions, steps, origins = tensors
    table = Table([momenta, scales or momenta, directions, grads, steps or momenta], _TILE)
    table.append(origins)
    launch(
        push_momenta_kernel,
        table.device,
        table.tiles,
        *(table.upload(), table.entries, *scalar_arguments(factor), float_bits(momentum)),
        0 if skip is None else skip,
        MOMENTUM=STORED_DTYPES[momenta[0].dtype],
        GRAD=DTYPES[grads[0].dtype],
        DIRECTION=DTYPES[directions[0].dtype],
        WIDE=DTYPES[compute_dtype(momenta[0])],
        NESTEROV=bool(nesterov),
        HAS_STEPS=bool(steps),
        TILE=_TILE,
    )


def descend(tensors: Descent, lr: Scalar, weight_decay: float, skip: Tensor | None) -> None:
    weights, masters, directions, steps, origins = tensors
    table = Table([weights, masters or weights, directions, weights, steps or weights], _TILE)
    table.append(origins)
    launch(
        descend_kernel,
        table.device,
        table.tiles,
        *(table.upload(), table.entries, *scalar_arguments(lr), float_bits(weight_decay)),
        0 if skip is None else skip,
        WEIGHT=DTYPES[weights[0].dtype],
        MASTER=STORED_DTYPES[(masters or weights)[0].dtype],
        DIRECTION=DTYPES[directions[0].dtype],
        WIDE=DTYPES[compute_dtype(weights[0])],
        HAS_STEPS=bool(steps),
        TILE=_TILE,
    )
