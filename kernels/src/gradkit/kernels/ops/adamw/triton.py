"""AdamW in two launches: each tensor's coefficients in fp64, then the update.

Tensors have step counts of their own, and most GPUs are too slow in fp64 to take powers in every program.
"""

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.formats import triton as formats
from gradkit.kernels.formats.triton import scales_of
from gradkit.kernels.ops.adamw.api import LeanTensors
from gradkit.kernels.triton.launch import DTYPES, device_function, kernel, launch, register_budget
from gradkit.kernels.triton.scalars import float_bits, read_flag, read_scalar, scalar_arguments
from gradkit.kernels.triton.tables import Table, Tile, locate, operands_of, word_of
from gradkit.kernels.triton.tiles import Position, load, over_tile, pointer_to, wide_for

# 8 values a thread: one 128-bit access of a 16-bit tensor, with up to six tensors in registers. 8-bit
# state gets 64-bit accesses, since 16 values a thread would take 200 registers.
_TILE = 1024
_ENTRIES_A_PROGRAM = 128
_REGISTERS_FOR_CODES = 128  # left alone, ptxas stops at 64 on sm_80, and spills

# The table's columns after those of weights, gradients, means, variances, masters and peaks.
_STEPS, _SCALES, _ORIGINS = map(tl.constexpr, (6, 7, 10))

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
    step = word_of(Tile(pointer_to(table, tl.int64), entries, entry), _STEPS)
    count = tl.load(pointer_to(step, tl.float32)).to(tl.float64) + 1
    own = pointer_to(coefficients, WIDE) + entry * _COEFFICIENTS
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
def _update(at: Position, operands: tl.tuple, scales: tl.tuple, own: tl.tensor, counter: tl.tensor) -> None:
    weights, grads, means, variances, masters = operands[:5]
    AMSGRAD: tl.constexpr = len(operands) > 5
    WIDE: tl.constexpr = own.dtype.element_ty
    # All loads come first: the compiler cannot move one above a store that might alias it.
    value = formats.load_value(weights, masters, at, WIDE)
    grad = load(grads, at, WIDE)
    mean = formats.load_moment(means, scales[0], at, WIDE)
    variance = formats.load_moment(variances, scales[1], at, WIDE)
    if AMSGRAD:
        peak = formats.load_moment(operands[5], scales[2], at, WIDE)

    grad *= tl.load(own + _FACTOR)
    mean += (grad - mean) * tl.load(own + _MEAN_RATE)
    variance = variance * tl.load(own + _BETA2) + grad * tl.load(own + _VARIANCE_RATE) * grad
    peak = tl.maximum(peak, variance, propagate_nan=tl.PropagateNan.ALL) if AMSGRAD else variance
    value = value * tl.load(own + _DECAY) - _change(mean, peak, own)

    for_mean, for_variance, for_weight = formats.random_bits(counter + at.offsets.to(tl.uint32))
    formats.store_value(weights, masters, at, value, for_weight)
    formats.store_moment(means, scales[0], at, mean, for_mean)
    formats.store_moment(variances, scales[1], at, variance, for_variance)
    if AMSGRAD:
        formats.store_moment(operands[5], scales[2], at, peak, for_variance)


@kernel
def adamw_kernel(
    table: tl.int64,
    entries: tl.int64,
    coefficients: tl.int64,
    skip: tl.int64,
    DTYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if read_flag(skip):
        return
    tile = locate(table, entries, TILE)
    operands = operands_of(tile, DTYPES)
    scales = scales_of(tile, _SCALES), scales_of(tile, _SCALES + 1), scales_of(tile, _SCALES + 2)
    step = tl.load(pointer_to(word_of(tile, _STEPS), tl.float32))
    counter = formats.first_counter(word_of(tile, _ORIGINS) + tile.start, step)
    own = pointer_to(coefficients, wide_for(DTYPES[0])) + tile.entry * _COEFFICIENTS
    over_tile(_update, operands, (scales, own, counter), tile.length, TILE)


def adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    weights, means, variances = tensors.weights, tensors.exp_avgs, tensors.exp_avg_sqs
    lean, steps, peaks = LeanTensors.of(tensors), tensors.steps, tensors.max_exp_avg_sqs
    columns = [weights, tensors.grads, means, variances, tensors.masters or weights, peaks or variances]
    scales = [column or steps for column in lean.scales]  # the steps only fill columns that are not read
    table = Table([*columns, steps, *scales], _TILE)
    table.append(lean.random_offsets)
    words, wide = table.upload(), compute_dtype(weights[0])
    coefficients = torch.empty((table.entries, _COEFFICIENTS.value), dtype=wide, device=table.device)
    launch(
        coefficients_kernel,
        table.device,
        -(-table.entries // _ENTRIES_A_PROGRAM),
        *(coefficients, words, table.entries, *scalar_arguments(settings.lr), *scalar_arguments(factor)),
        -1 if settings.maximize else 1,
        *map(float_bits, (settings.beta1, settings.beta2, settings.eps, settings.weight_decay)),
        WIDE=DTYPES[wide],
        TILE=_ENTRIES_A_PROGRAM,
    )
    has_two_codes = means[0].dtype is torch.int8 and peaks is None  # a third needs more
    launch(
        adamw_kernel,
        table.device,
        table.tiles,
        *(words, table.entries, coefficients, skip),
        DTYPES=table.dtypes[: 6 if peaks else 5],
        TILE=_TILE,
        **(register_budget(_REGISTERS_FOR_CODES) if has_two_codes else {}),
    )
