"""AdamW on the CPU. Numba drops the branches on `master` and `peak` when it compiles."""

import math
from typing import Any

from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar
from gradkit.kernels.cpu.arguments import operand, read_scalar
from gradkit.kernels.cpu.intrinsics import helper, like
from gradkit.kernels.cpu.memory import load, load_unless_rounded, store
from gradkit.kernels.cpu.spans import Span, over_span
from gradkit.kernels.cpu.threads import run
from gradkit.kernels.cpu.vectors import Place, lanes_like, larger, root


def adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    if skip is not None and read_scalar(skip):
        return
    state = [tensors.masters, tensors.exp_avgs, tensors.exp_avg_sqs, tensors.max_exp_avg_sqs]
    signed = operand(-read_scalar(factor) if settings.maximize else factor, tensors.weights[0])
    numbers = (read_scalar(settings.lr), settings.beta1, settings.beta2, settings.eps, settings.weight_decay)
    run(_adamw, tensors.weights, [*state, tensors.grads, tensors.steps], signed, tuple(map(float, numbers)))


def _adamw(
    span: Span,
    weight: Any,
    master: Any,
    mean: Any,
    variance: Any,
    peak: Any,
    grad: Any,
    step: Any,
    factor: float,
    settings: tuple[float, float, float, float, float],
) -> None:
    lr, beta1, beta2, eps, weight_decay = settings
    count = step[0] + 1.0
    step_size = like(factor, lr / (1 - beta1**count))
    correction = like(factor, 1 / math.sqrt(1 - beta2**count))
    decay, floor = like(factor, 1 - lr * weight_decay), like(factor, eps)
    mean_rate, variance_rate, kept = like(factor, 1 - beta1), like(factor, 1 - beta2), like(factor, beta2)
    numbers = (factor, mean_rate, variance_rate, kept, decay, step_size, correction, floor)
    _update(span, weight, master, mean, variance, peak, grad, numbers)


@helper
@over_span()
def _update(
    at: Place, weight: Any, master: Any, mean: Any, variance: Any, peak: Any, grad: Any, numbers: Any
) -> None:
    factor, mean_rate, variance_rate, kept, decay, step_size, correction, floor = numbers
    scaled, old_mean = lanes_like(factor, load(grad, at)) * factor, load(mean, at)
    new_mean = old_mean + (scaled - old_mean) * mean_rate
    spread = load(variance, at) * kept + scaled * variance_rate * scaled
    value = load(weight, at) if master is None else load_unless_rounded(weight, at, load(master, at))
    store(mean, at, new_mean, False)
    store(variance, at, spread, False)
    if peak is not None:
        spread = store(peak, at, larger(load(peak, at), spread), False)
    value = value * decay - step_size * new_mean / (root(spread) * correction + floor)
    if master is not None:
        store(master, at, value, False)
    store(weight, at, value, False)
