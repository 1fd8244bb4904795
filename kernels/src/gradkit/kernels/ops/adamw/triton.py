"""AdamW in two launches: each tensor's coefficients in fp64, then the update.

Tensors have step counts of their own, and most GPUs are too slow in fp64 to take powers in every program.
"""

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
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
from gradkit.kernels.ops.adamw.tensors import LeanTensors
from gradkit.kernels.triton.launch import (
    DTYPES,
    device_function,
    float_bits,
    kernel,
    launch,
    register_budget,
    scalar_arguments,
)
from gradkit.kernels.triton.tables import Table, address_of, locate
from gradkit.kernels.triton.tiles import (
    PIECES,
    is_fast,
    load,
    piece,
    read_scalar,
)

# 8 values a thread: one 128-bit access of a 16-bit tensor, with up to six tensors in registers. 8-bit
# state gets 64-bit accesses, since 16 values a thread would take 200 registers.
_TILE = 1024
_ENTRIES_A_PROGRAM = 128
_REGISTERS_FOR_CODES = 128  # left alone, ptxas stops at 64 on sm_80, and spills

_WEIGHTS, _GRADS, _MEANS, _VARIANCES, _MASTERS, _PEAKS, _STEPS, _SCALES = map(tl.constexpr, range(8))
_ORIGINS = tl.constexpr(10)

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
    scales: tl.tuple,
    first: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    own: tl.tensor,
    counter: tl.tensor,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    MEAN: tl.constexpr,
    VARIANCE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    weights, grads, means, variances, masters, peaks = addresses
    WIDE: tl.constexpr = own.dtype.element_ty
    # All loads come first: the compiler cannot move one above a store that might alias it.
    value = load_value(weights, masters, offsets, count, WEIGHT, MASTER, WIDE, FAST)
    grad = load(grads, offsets, count, GRAD, WIDE, FAST)
    mean = load_moment(means, scales[0], first, offsets, count, MEAN, WIDE, FAST)
    variance = load_moment(variances, scales[1], first, offsets, count, VARIANCE, WIDE, FAST)
    if AMSGRAD:
        peak = load_moment(peaks, scales[2], first, offsets, count, VARIANCE, WIDE, FAST)

    grad *= tl.load(own + _FACTOR)
    mean += (grad - mean) * tl.load(own + _MEAN_RATE)
    variance = variance * tl.load(own + _BETA2) + grad * tl.load(own + _VARIANCE_RATE) * grad
    peak = tl.maximum(peak, variance, propagate_nan=tl.PropagateNan.ALL) if AMSGRAD else variance
    value = value * tl.load(own + _DECAY) - _change(mean, peak, own)

    for_mean, for_variance, for_weight = random_bits(counter + offsets.to(tl.uint32))
    store_value(weights, masters, offsets, count, value, for_weight, WEIGHT, MASTER, FAST)
    store_moment(means, scales[0], first, offsets, count, mean, for_mean, MEAN, FAST)
    store_moment(variances, scales[1], first, offsets, count, variance, for_variance, VARIANCE, FAST)
    if AMSGRAD:
        store_moment(peaks, scales[2], first, offsets, count, peak, for_variance, VARIANCE, FAST)


@kernel
def adamw_kernel(
    table: tl.int64,
    entries: tl.int64,
    coefficients: tl.int64,
    skip: tl.int64,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    WIDE: tl.constexpr,
    MASTER: tl.constexpr,
    MEAN: tl.constexpr,
    VARIANCE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`MASTER` is `WEIGHT` where there is none."""
    if tl.load(skip.to(tl.pointer_type(tl.int8)), skip != 0, other=0) != 0:
        return
    entry, start, count = locate(table, entries, TILE)
    weights = address_of(table, entries, entry, start, _WEIGHTS, WEIGHT)
    grads = address_of(table, entries, entry, start, _GRADS, GRAD)
    means = address_of(table, entries, entry, start, _MEANS, MEAN)
    variances = address_of(table, entries, entry, start, _VARIANCES, VARIANCE)
    masters = address_of(table, entries, entry, start, _MASTERS, MASTER)
    peaks = address_of(table, entries, entry, start, _PEAKS, VARIANCE) if AMSGRAD else variances
    addresses = (weights, grads, means, variances, masters, peaks)
    scales = (
        address_of(table, entries, entry, start // BLOCK, _SCALES, tl.float32),
        address_of(table, entries, entry, start // BLOCK, _SCALES + 1, tl.float32),
        address_of(table, entries, entry, start // BLOCK, _SCALES + 2, tl.float32),
    )
    step = tl.load(address_of(table, entries, entry, 0, _STEPS, tl.float32).to(tl.pointer_type(tl.float32)))
    counter = first_counter(address_of(table, entries, entry, start, _ORIGINS, tl.int8), step)
    own = coefficients.to(tl.pointer_type(WIDE)) + entry * _COEFFICIENTS
    if is_fast(weights | grads | means | variances | masters | peaks, count, TILE):
        offsets = tl.arange(0, TILE)
        _update_tile(
            addresses,
            scales,
            0,
            offsets,
            count,
            own,
            counter,
            WEIGHT,
            GRAD,
            MASTER,
            MEAN,
            VARIANCE,
            AMSGRAD,
            True,
        )
    else:
        done = count * 0
        while done < count:
            part = piece(done, TILE)
            _update_tile(
                addresses,
                scales,
                done,
                part,
                count,
                own,
                counter,
                WEIGHT,
                GRAD,
                MASTER,
                MEAN,
                VARIANCE,
                AMSGRAD,
                False,
            )
            done += TILE // PIECES


def adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    weights, grads, means, variances = tensors.weights, tensors.grads, tensors.exp_avgs, tensors.exp_avg_sqs
    masters, peaks = tensors.masters or weights, tensors.max_exp_avg_sqs or variances
    lean, steps = LeanTensors.of(tensors), tensors.steps
    scales = [column or steps for column in lean.scales]  # the steps only fill columns that are not read
    table = Table([weights, grads, means, variances, masters, peaks, steps, *scales], _TILE)
    table.append(lean.origins)
    words, wide = table.upload(), compute_dtype(weights[0])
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
    has_two_codes = means[0].dtype is torch.int8 and tensors.max_exp_avg_sqs is None  # a third needs more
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
        MASTER=STORED_DTYPES[masters[0].dtype],
        MEAN=STORED_DTYPES[means[0].dtype],
        VARIANCE=STORED_DTYPES[variances[0].dtype],
        AMSGRAD=tensors.max_exp_avg_sqs is not None,
        TILE=_TILE,
        **(register_budget(_REGISTERS_FOR_CODES) if has_two_codes else {}),
    )
