"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.kernels.internal import refuse_capture, untraced
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing


@asks_before_writing
class LossScale:
    """Backpropagate `scale(loss)`. The stage unscales, and on overflow skips the step and backs off.

    The scale grows after `growth_interval` steps without one, as `torch.amp.GradScaler`'s does. Reports
    "loss_scale", the one that the step used.
    """

    unscales = True

    def __init__(
        self,
        initial: float = 2.0**16,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (
            0 < initial < math.inf and growth_factor >= 1 and 0 < backoff_factor <= 1 and growth_interval >= 1
        ):
            raise ArgumentError(
                "LossScale needs a finite initial > 0, growth_factor >= 1, 0 < backoff_factor <= 1 and "
                "growth_interval >= 1."
            )
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._value = torch.tensor(float(initial), dtype=torch.float32, device="cpu")
        self._good_steps = torch.zeros((), dtype=torch.int64, device="cpu")

    @property
    def value(self) -> Tensor:
        """The current scale, as a 0-d tensor."""
        return self._value.clone()

    @untraced
    def scale(self, loss: Tensor) -> Tensor:
        """`loss * value`, in fp32 or wider."""
        if self._value.device != loss.device:
            refuse_capture("LossScale has yet to reach the loss's device. Run one step first.")
        self._move_to(loss.device)
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.value

    def __call__(self, grads: Gradients) -> None:
        self._move_to(grads.device)
        grads.scale(1 / self._value.double())
        grads.report("loss_scale", self._value)
        overflow = ~grads.norm(dtype=torch.float64).isfinite()
        grads.skip_if(overflow)
        good_steps = (self._good_steps + 1).masked_fill(overflow, 0)
        grows = good_steps >= self._interval
        value = self._value * torch.where(overflow, self._backoff, torch.where(grows, self._growth, 1.0))
        value = value.where(value.isfinite() & (value >= torch.finfo(torch.float32).tiny), self._value)
        grads.clear_residuals_if(value != self._value)
        self._next = value, good_steps.masked_fill(grows, 0)

    def after_step(self, skipped: Tensor) -> None:
        # In place, so that a step captured in a CUDA graph goes on adapting.
        self._value.copy_(self._next[0])
        self._good_steps.copy_(self._next[1])

    def state_dict(self) -> dict[str, Any]:
        return {"value": self._value.clone(), "good_steps": self._good_steps.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._value = state["value"].to(self._value.device, copy=True)
        self._good_steps = state["good_steps"].to(self._value.device, copy=True)

    def _move_to(self, device: torch.device) -> None:
        self._value = self._value.to(device, non_blocking=self._value.is_cpu)
        self._good_steps = self._good_steps.to(device, non_blocking=self._good_steps.is_cpu)
