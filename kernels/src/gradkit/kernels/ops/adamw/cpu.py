"""AdamW on the CPU. Numba drops the branches on `peak`, and random bits that no format uses."""

import functools
import math
from typing import Any

from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar
from gradkit.kernels.cpu.intrinsics import helper, like
from gradkit.kernels.cpu.launch import operand, read_scalar, run
from gradkit.kernels.cpu.memory import load, recall, stash
from gradkit.kernels.cpu.spans import Loop, Span, over_span
from gradkit.kernels.cpu.vectors import Position, bits_of, lanes_like, larger, root, with_bits
from gradkit.kernels.formats import cpu as formats
from gradkit.kernels.formats.cpu import RUN, random_words, scratch_for_run
from gradkit.kernels.ops.adamw.api import LeanTensors


def adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    if skip is not None and read_scalar(skip):
        return
    weights, masters, lean = tensors.weights, tensors.masters, LeanTensors.of(tensors)
    moments = [tensors.exp_avgs, tensors.exp_avg_sqs, tensors.max_exp_avg_sqs]
    loop = _composed(
        formats.master_format(weights[0].dtype, masters[0].dtype if masters else None),
        formats.moment_format(tensors.exp_avgs[0].dtype, is_mean=True),
        formats.moment_format(tensors.exp_avg_sqs[0].dtype, is_mean=False),
    )
    signed = operand(-read_scalar(factor) if settings.maximize else factor, weights[0])
    numbers = (read_scalar(settings.lr), settings.beta1, settings.beta2, settings.eps, settings.weight_decay)
    columns = [masters, tensors.grads, *moments, *lean.scales, tensors.steps]
    run(loop, weights, columns, signed, tuple(map(float, numbers)), integers=lean.random_offsets)


@helper
def _coefficients(factor: float, settings: tuple[float, float, float, float, float], count: float) -> Any:
    lr, beta1, beta2, eps, weight_decay = settings
    step_size = like(factor, lr / (1 - beta1**count))
    correction = like(factor, 1 / math.sqrt(1 - beta2**count))
    decay, floor = like(factor, 1 - lr * weight_decay), like(factor, eps)
    mean_rate, variance_rate, kept = like(factor, 1 - beta1), like(factor, 1 - beta2), like(factor, beta2)
    return factor, mean_rate, variance_rate, kept, decay, step_size, correction, floor


@functools.cache
def _composed(masters: formats.Master, means: formats.Moment, variances: formats.Moment) -> Loop:
    (load_master, store_master), load_mean, load_variance = masters, means.load, variances.load
    store_mean, store_variance = means.store, variances.store

    @helper
    def new_moments(at: Position, tensors: Any, peak: Any, scales: Any, numbers: Any) -> Any:
        _, _, grad, mean, variance = tensors
        factor, mean_rate, variance_rate, kept = numbers[:4]
        scaled, old_mean = lanes_like(factor, load(grad, at)) * factor, load_mean(mean, scales[0], at)
        spread = load_variance(variance, scales[1], at) * kept + scaled * variance_rate * scaled
        highest = spread if peak is None else larger(load_variance(peak, scales[2], at), spread)
        return old_mean + (scaled - old_mean) * mean_rate, spread, highest

    @helper
    def move_weights(at: Position, tensors: Any, numbers: Any, mean: Any, spread: Any, random: Any) -> None:
        weight, master = tensors[:2]
        decay, step_size, correction, floor = numbers[4:]
        change = step_size * mean / (root(spread) * correction + floor)
        store_master(weight, master, at, load_master(weight, master, at) * decay - change, random)

    @helper
    @over_span()
    def on_floats(at: Position, tensors: Any, peak: Any, scales: Any, numbers: Any, counters: Any) -> None:
        mean, spread, highest = new_moments(at, tensors, peak, scales, numbers)
        random = random_words(counters, at.start)
        move_weights(at, tensors, numbers, mean, highest, random)
        store_mean(tensors[3], at, mean, random)
        store_variance(tensors[4], at, spread, random)
        if peak is not None:
            store_variance(peak, at, highest, random)

    @helper
    @over_span()
    def stash_moments(
        at: Position, tensors: Any, peak: Any, scales: Any, numbers: Any, counters: Any, room: Any
    ) -> None:
        mean, spread, highest = new_moments(at, tensors, peak, scales, numbers)
        stash(room[0], at.start & RUN - 1, mean)
        stash(room[1], at.start & RUN - 1, spread)
        stash(room[2], at.start & RUN - 1, highest)
        stash(room[3], at.start & RUN - 1, with_bits(random_words(counters, at.start)))

    @helper
    @over_span()
    def move_by_stashed(at: Position, tensors: Any, numbers: Any, room: Any) -> None:
        i = at.start & RUN - 1
        move_weights(
            at, tensors, numbers, recall(room[0], i), recall(room[2], i), bits_of(recall(room[3], i))
        )

    @helper
    def on_codes(span: Span, tensors: Any, peak: Any, scales: Any, numbers: Any, counters: Any) -> None:
        room = scratch_for_run(), scratch_for_run(), scratch_for_run(), scratch_for_run()
        for start in range(span.start, span.stop, RUN):
            part = Span(span.number, start, min(start + RUN, span.stop))
            for moment in room[:3]:
                formats.clear_last_block(moment, part)
            stash_moments(part, tensors, peak, scales, numbers, counters, room)
            move_by_stashed(part, tensors, numbers, room)
            store_mean(tensors[3], scales[0], part, room[0], room[3])
            store_variance(tensors[4], scales[1], part, room[1], room[3])
            if peak is not None:
                store_variance(peak, scales[2], part, room[2], room[3])

    update = on_codes if means.is_coded else on_floats

    def _adamw(span: Span, *operands: Any) -> None:
        tensors, peak, scales = operands[:5], operands[5], operands[6:9]
        step, random_offset, factor, settings = operands[9:]
        numbers = _coefficients(factor, settings, step[0] + 1.0)
        update(span, tensors, peak, scales, numbers, formats.first_counters(random_offset, step[0]))

    return _adamw
