"""Skipping steps whose gradients are not finite."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError, TooManySkipsError
from gradkit.core.internal import is_capturing, streams_of
from gradkit.step.gradients import Gradients


class SkipNonFinite:
    """Skips the step on all ranks if any gradient is NaN or inf. Reports "skipped_in_a_row".

    After `max_consecutive` such steps in a row it raises; None never does. The host follows the count from
    copies that the device has finished, and waits only when the limit might have been reached.
    """

    def __init__(self, max_consecutive: int | None = 100) -> None:
        if max_consecutive is not None and max_consecutive < 1:
            raise ArgumentError(f"max_consecutive must be 1 or more, or None, not {max_consecutive}.")
        self._limit = max_consecutive
        self._streak = torch.zeros((), dtype=torch.int64, device="cpu")
        self._copies: deque[_HostCopy] = deque()  # of the streak after each step that the host has not seen
        self._seen = 0

    def __call__(self, grads: Gradients) -> None:
        bad = ~(grads.norm(dtype=torch.float64) < math.inf)  # isfinite() is four operations
        grads.skip_if(bad)
        if self._streak.device != bad.device:
            self._streak = self._streak.to(bad.device, non_blocking=True)
        self._streak.add_(1).mul_(bad)
        grads.report("skipped_in_a_row", self._streak)

    def after_step(self, skipped: Tensor) -> None:
        if self._limit is None or not _can_be_read(self._streak):
            return
        self._copies.append(_HostCopy(self._streak))
        while self._copies and (self._copies[0].ready() or self._seen + len(self._copies) >= self._limit):
            self._seen = self._copies.popleft().value()
        if self._seen >= self._limit:
            raise TooManySkipsError(
                f"The gradients were NaN or inf, and the step was skipped, {self._seen} times in a row. "
                "Go back to a checkpoint or lower the learning rate. The limit is max_consecutive."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self._streak.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streak = state["streak"].clone()
        self._seen = int(self._streak) if _can_be_read(self._streak) else 0
        self._copies.clear()


class _HostCopy:
    def __init__(self, value: Tensor) -> None:
        self._copy = value.to("cpu", non_blocking=True, copy=True)
        streams = streams_of(value.device)
        self._done: Any = streams and streams.current().record_event()

    def ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def value(self) -> int:
        if not self.ready():
            self._done.synchronize()
        return int(self._copy[None].tolist()[0])


def _can_be_read(value: Tensor) -> bool:
    """Meta and fake tensors have no value, and a step that is being captured in a CUDA graph does not run."""
    if value.is_meta or type(value) is not Tensor:
        return False
    return not is_capturing(value.device)
