"""The simple gradient noise scale (McCandlish et al., 2018, appendix A)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing


@asks_before_writing
class NoiseScale:
    """Reports "noise_scale": the batch, over all ranks, whose gradient is as much noise as signal.

    A batch well below it can grow at little cost in samples, and one above it saves few steps. It needs
    buffers that reduce over several ranks. It may stand anywhere among the stages, and ignores skipped steps.

    Args:
        batch_size: How many samples one rank takes in one step, over all its microbatches. Give tokens, and
            the result is in tokens. The attribute may be changed between steps.
        decay: Of the two moving averages, of noise and of signal, whose ratio is reported.
    """

    needs_norms_around_reduction = True

    def __init__(self, batch_size: float, *, decay: float = 0.99) -> None:
        if not (isinstance(batch_size, int | float) and 0 < batch_size < math.inf):
            raise ArgumentError(f"batch_size is the samples of one rank in one step, not {batch_size!r}.")
        if not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise ArgumentError(f"decay must be a number from 0 to 1, not {decay!r}.")
        self.batch_size, self._decay = batch_size, decay
        self._sums = torch.zeros(2, dtype=torch.float64, device="cpu")  # of noise and signal
        self._grads: Gradients | None = None

    def __call__(self, grads: Gradients) -> None:
        self._grads = grads

    def after_step(self, skipped: Tensor) -> None:
        """Only now is it known how the gradients were unscaled, and whether the step counts."""
        grads, self._grads = self._grads, None
        assert grads is not None
        before, after, count = grads.norms_around_reduction()
        apart, together = before.square(), after.square()
        # Each alone is unbiased, and their ratio in one step is not: so they are smoothed apart.
        noise = (count * apart - together) * (self.batch_size * grads.ranks())
        estimates = torch.stack([noise, count * (together - apart)]) / (count - 1)
        sums = self._sums = self._sums.to(grads.device, non_blocking=self._sums.is_cpu)
        is_left_out = skipped | ~(estimates.sum().abs() < math.inf)
        torch.where(is_left_out, sums, estimates.add(sums, alpha=self._decay), out=sums)
        noise, signal = sums.clamp(min=0).unbind()
        grads.report("noise_scale", noise / signal)

    def discard(self) -> None:
        """Forgets a step that failed."""
        self._grads = None

    def state_dict(self) -> dict[str, Any]:
        """The two averages."""
        return {"sums": self._sums.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave."""
        self._sums = state["sums"].to(self._sums.device, copy=True)
