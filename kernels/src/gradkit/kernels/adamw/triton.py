"""AdamW in two launches: each tensor's coefficients in fp64, then the update.

Tensors have step counts of their own, and most GPUs are too slow in fp64 to take powers in every program.
"""

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar
from gradkit.kernels.triton.launch import (
    DTYPES,
    device_function,
    float_bits,
    kernel,
    launch,
    scalar_arguments,
)
from gradkit.kernels.triton.tables import Table, address_of, locate
from gradkit.kernels.triton.tiles import PIECES, is_fast, load, narrow, piece, read_scalar, store, widen

# 8 values a thread: one 128-bit access of a 16-bit tensor, with up to six tensors in registers.
_TILE = 1024
_ENTRIES_A_PROGRAM = 128

_WEIGHTS, _GRADS, _MEANS, _VARIANCES, _MASTERS, _PEAKS, _STEPS = map(tl.constexpr, range(7))

_COEFFICIENTS = tl.constexpr(8)
_FACTOR, _MEAN_RATE, _BETA2, _VARIANCE_RATE, _DECAY, _STEP_SIZE, _CORRECTION, _EPS = map(
    tl.constexpr, range(8)
)


@kernel
def coefficients_kernel(
    coefficients: tl.int64,
    table: tl.int64,
    entries: tl.int64,
    lr_word: tl.int64,
    lr_size: tl.int64,
    factor_word: tl.int64,
    factor_size: tl.int64,
    sign: tl.int64,
    beta1_bits: tl.int64,
    beta2_bits: tl.int64,
    eps_bits: tl.int64,
    weight_decay_bits: tl.int64,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    lr = read_scalar(lr_word, lr_size)
    beta1 = beta1_bits.to(tl.float64, bitcast=True)
    beta2 = beta2_bits.to(tl.float64, bitcast=True)
    # Lanes past the end repeat the last entry, and so write the same values again.
    entry = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), entries - 1)
    step = address_of(table, entries, entry, 0, _STEPS, tl.float32)
    count = tl.load(step.to(tl.pointer_type(tl.float32))).to(tl.float64) + 1
    own = coefficients.to(tl.pointer_type(WIDE)) + entry * _COEFFICIENTS
    tl.store(own + _FACTOR, read_scalar(factor_word, factor_size) * sign.to(tl.float64))
    tl.store(own + _MEAN_RATE, 1 - beta1)
    tl.store(own + _BETA2, beta2)
    tl.store(own + _VARIANCE_RATE, 1 - beta2)
    tl.store(own + _DECAY, 1 - lr * weight_decay_bits.to(tl.float64, bitcast=True))
    tl.store(own + _STEP_SIZE, lr / (1 - tl.exp(count * tl.log(beta1))))
    tl.store(own + _CORRECTION, 1 / tl.sqrt(1 - tl.exp(count * tl.log(beta2))))
    tl.store(own + _EPS, eps_bits.to(tl.float64, bitcast=True))


@device_function
def _change(mean: tl.tensor, variance: tl.tensor, own: tl.tensor) -> tl.tensor:
    step_size, correction, eps = tl.load(own + _STEP_SIZE), tl.load(own + _CORRECTION), tl.load(own + _EPS)
    if mean.dtype == tl.float64:
        change = step_size * mean / (tl.sqrt(variance) * correction + eps)
    else:  # in fp32 the plain forms are approximate, and flush tiny values to zero
        change = tl.div_rn(step_size * mean, tl.sqrt_rn(variance) * correction + eps)
    return change


@device_function
def _update_tile(
    addresses: tl.tuple,
    offsets: tl.tensor,
    count: tl.tensor,
    own: tl.tensor,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    WIDE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    weights, grads, means, variances, masters, peaks = addresses
    # All loads come first: the compiler cannot move one above a store that might alias it.
    value = load(weights, offsets, count, WEIGHT, WIDE, FAST)
    grad = load(grads, offsets, count, GRAD, WIDE, FAST)
    mean = load(means, offsets, count, WIDE, WIDE, FAST)
    variance = load(variances, offsets, count, WIDE, WIDE, FAST)
    if AMSGRAD:
        peak = load(peaks, offsets, count, WIDE, WIDE, FAST)
    if WEIGHT != WIDE:
        master = load(masters, offsets, count, WIDE, WIDE, FAST)
        value = tl.where(widen(narrow(master, WEIGHT), WIDE) == value, master, value)

    grad *= tl.load(own + _FACTOR)
    mean += (grad - mean) * tl.load(own + _MEAN_RATE)
    variance = variance * tl.load(own + _BETA2) + grad * tl.load(own + _VARIANCE_RATE) * grad
    peak = tl.maximum(peak, variance, propagate_nan=tl.PropagateNan.ALL) if AMSGRAD else variance
    value = value * tl.load(own + _DECAY) - _change(mean, peak, own)

    store(weights, offsets, count, narrow(value, WEIGHT), FAST)
    store(means, offsets, count, mean, FAST)
    store(variances, offsets, count, variance, FAST)
    if AMSGRAD:
        store(peaks, offsets, count, peak, FAST)
    if WEIGHT != WIDE:
        store(masters, offsets, count, value, FAST)


@kernel
def adamw_kernel(
    table: tl.int64,
    entries: tl.int64,
    coefficients: tl.int64,
    skip: tl.int64,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    WIDE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(skip.to(tl.pointer_type(tl.int8)), skip != 0, other=0) != 0:
        return
    entry, start, count = locate(table, entries, TILE)
    weights = address_of(table, entries, entry, start, _WEIGHTS, WEIGHT)
    grads = address_of(table, entries, entry, start, _GRADS, GRAD)
    means = address_of(table, entries, entry, start, _MEANS, WIDE)
    variances = address_of(table, entries, entry, start, _VARIANCES, WIDE)
    masters = address_of(table, entries, entry, start, _MASTERS, WIDE)
    peaks = address_of(table, entries, entry, start, _PEAKS, WIDE)
    addresses = (weights, grads, means, variances, masters, peaks)
    own = coefficients.to(tl.pointer_type(WIDE)) + entry * _COEFFICIENTS
    if is_fast(weights | grads | means | variances | masters | peaks, count, TILE):
        _update_tile(addresses, tl.arange(0, TILE), count, own, WEIGHT, GRAD, WIDE, AMSGRAD, True)
    else:
        done = count * 0
        while done < count:
            _update_tile(addresses, piece(done, TILE), count, own, WEIGHT, GRAD, WIDE, AMSGRAD, False)
            done += TILE // PIECES


def adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    weights, grads, means, variances = tensors.weights, tensors.grads, tensors.exp_avgs, tensors.exp_avg_sqs
    masters, peaks = tensors.masters or weights, tensors.max_exp_avg_sqs or variances
    table = Table([weights, grads, means, variances, masters, peaks, tensors.steps], _TILE)
    words, wide = table.upload(), means[0].dtype
    coefficients = torch.empty((table.entries, _COEFFICIENTS.value), dtype=wide, device=table.device)
    launch(
        coefficients_kernel,
        table.device,
        -(-table.entries // _ENTRIES_A_PROGRAM),
        coefficients,
        words,
        table.entries,
        *scalar_arguments(settings.lr),
        *scalar_arguments(factor),
        -1 if settings.maximize else 1,
        *map(float_bits, (settings.beta1, settings.beta2, settings.eps, settings.weight_decay)),
        WIDE=DTYPES[wide],
        TILE=_ENTRIES_A_PROGRAM,
    )
    launch(
        adamw_kernel,
        table.device,
        table.tiles,
        words,
        table.entries,
        coefficients,
        0 if skip is None else skip,
        WEIGHT=DTYPES[weights[0].dtype],
        GRAD=DTYPES[grads[0].dtype],
        WIDE=DTYPES[wide],
        AMSGRAD=tensors.max_exp_avg_sqs is not None,
        TILE=_TILE,
    )
