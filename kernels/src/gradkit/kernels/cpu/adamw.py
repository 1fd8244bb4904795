"""The AdamW loop. Numba drops the branches on `master` and `peak` when it compiles."""

import math
from typing import Any

from gradkit.kernels.cpu.compiling import Span
from gradkit.kernels.cpu.formats import holds, load, store
from gradkit.kernels.cpu.intrinsics import like


def adamw(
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
    for i in range(span.start, span.stop):
        scaled = like(factor, load(grad, i)) * factor
        new_mean = mean[i] + (scaled - mean[i]) * mean_rate
        spread = variance[i] * kept + scaled * variance_rate * scaled
        mean[i], variance[i] = new_mean, spread
        if peak is not None:
            spread = peak[i] if (peak[i] > spread) | math.isnan(peak[i]) else spread
            peak[i] = spread
        value = load(weight, i)
        if master is not None:
            precise = master[i]
            value = precise if holds(weight, i, precise) else value
        value = value * decay - step_size * new_mean / (math.sqrt(spread) * correction + floor)
        if master is not None:
            master[i] = value
        store(weight, i, value)
