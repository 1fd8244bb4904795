"""Skipping steps whose gradient norm is far above its recent values."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing

_LEAST_DEVIATION = 0.05  # of the mean, or after nearly equal norms any change would be a spike
_FAR_BELOW = 0.25  # of the mean. After an outlier the deviation is too wide to tell
_FAR_ABOVE = 10.0  # times the norm of a shift, which is a spike even while the statistics are being learned


@asks_before_writing
class SkipSpikes:
    """Skips a step whose norm is more than `deviations` standard deviations above the running mean, or NaN.

    It cannot lock up. A spike enters the statistics as if it lay on the threshold, so frequent ones raise
    that. After `max_consecutive` in a row, the next is taken for a real shift: it passes, and the statistics
    start afresh. So they do after as many norms below a quarter of the mean. Reports "spike_threshold". It
    stands after stages that unscale, and before any clip. A norm of zero does not count.

    Args:
        decay: Of the running mean and variance.
        warmup: How many norms it only learns from, at the start. After a shift it learns for as long, and
            skips only what is above both the old threshold and ten times the new level.

    >>> from gradkit.step import ComposedOptimizer
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = ComposedOptimizer([weight], torch.optim.SGD, stages=[SkipSpikes(warmup=2)], lr=1.0)
    >>> for gradient in (1.0, 2.0, 50.0, 1.0):
    ...     (weight * gradient).backward()
    ...     optimizer.step()
    >>> weight.item()
    -4.0
    """

    needs_true_norm = True

    def __init__(
        self, deviations: float = 6.0, *, decay: float = 0.98, warmup: int = 25, max_consecutive: int = 5
    ) -> None:
        if not (0 < deviations < math.inf and 0 < decay < 1 and warmup >= 1 and max_consecutive >= 1):
            raise ArgumentError(
                "SkipSpikes needs a finite deviations > 0, 0 < decay < 1, warmup >= 1 and "
                "max_consecutive >= 1."
            )
        self._deviations, self._decay, self._warmup, self._limit = deviations, decay, warmup, max_consecutive
        # The mean, the variance, how many norms they are of, and the spikes and the low norms in a row.
        # While it learns after a shift, the last is minus the threshold that holds meanwhile.
        self._state = self._next = torch.zeros(5, dtype=torch.float64, device="cpu")
        self._is_spike = torch.tensor(False, device="cpu")

    def __call__(self, grads: Gradients) -> None:
        state = self._state = self._state.to(grads.device, non_blocking=self._state.is_cpu)
        norm, (mean, variance, count, streak, lows) = grads.norm(dtype=torch.float64), state.unbind()
        deviation = variance.sqrt().maximum(mean * _LEAST_DEVIATION)
        usual, is_learning = mean.add(deviation, alpha=self._deviations), (count < self._warmup) | (mean == 0)
        is_relearning = is_learning & (lows < 0)
        threshold = (-lows).where(is_relearning, usual.masked_fill(is_learning, math.inf))
        is_above, is_bad = norm > threshold, ~(norm < math.inf)
        is_spike = is_above & (streak < self._limit)
        is_below = norm < mean * _FAR_BELOW
        is_low = is_below & (lows < self._limit) & ~is_relearning  # which has too little to hold on to
        has_shifted = (is_above ^ is_spike) | (is_below ^ is_low)

        count = count.masked_fill(has_shifted, 0) + 1
        weight = count.reciprocal().clamp_(min=1 - self._decay)  # a plain mean, until the decay weighs more
        difference = mean.where(is_relearning, threshold).where(is_spike, norm) - mean
        change = weight * difference
        variance = (1 - weight) * variance.addcmul(change, difference)
        lows = lows.where(is_relearning, (lows.clamp(min=0) + 1) * is_low)
        lows = (-usual.maximum(norm * _FAR_ABOVE)).where(has_shifted, lows)
        learned = torch.stack([mean + change, variance, count, (streak + 1) * is_spike, lows])
        self._next, self._is_spike = state.where(is_bad | (norm == 0) | grads.skipping, learned), is_spike
        grads.skip_if(is_spike | is_bad)
        grads.report("spike_threshold", threshold)

    def after_step(self, skipped: Tensor) -> None:
        """Learns from the step, unless another stage has skipped it. A later one cannot hide a spike."""
        # In place, so that a captured step goes on learning.
        torch.where(skipped & ~self._is_spike, self._state, self._next, out=self._state)

    def state_dict(self) -> dict[str, Any]:
        """The running statistics."""
        return {"statistics": self._state.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave."""
        self._state = state["statistics"].to(self._state.device, copy=True)
