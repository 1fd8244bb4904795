"""Buffers that a CUDA graph uses. No host hears of a replay, so the device itself watches each batch."""

import torch

from gradkit.core.internal import assert_on_device, check_whole_step_captured
from gradkit.kernels.internal import is_capturing

_WOULD_OVERWRITE = (
    "A CUDA graph would overwrite gradients that no step has used. Capture all microbatches of a step in one "
    "graph with it, and drop an eager batch with optimizer.zero_grad()."
)


class Capture:
    def __init__(self, device: torch.device) -> None:
        self.is_on: bool | None = None  # whether this step goes into a graph, once it has begun
        self.may_replay = False  # whether any step has gone into one
        self._has_gradients = False  # unlike `is_on`, a look at empty buffers leaves this alone
        # Made now, since each replay would reset what its own graph has made.
        self._is_free = torch.ones((), dtype=torch.bool, device=device) if device.type == "cuda" else None

    def follow(self) -> None:
        """Refuses a step of which only a part is captured."""
        if self.is_on is None:
            self.is_on = is_capturing()
        else:
            check_whole_step_captured(self.is_on)

    def check_still_on(self) -> None:
        if self.is_on:
            check_whole_step_captured(True)

    def before_gradient(self) -> None:
        """A batch's first overwrites the last batch's."""
        self.follow()
        if self._has_gradients or self._is_free is None:
            return
        self._has_gradients = True
        if is_capturing():
            self.may_replay = True
            assert_on_device(self._is_free, _WOULD_OVERWRITE)
        if self.may_replay:
            self._is_free.fill_(False)

    def end_batch(self) -> None:
        self.is_on = None
        if self._has_gradients:
            self._has_gradients = False
            self.allow_overwrite()

    def allow_overwrite(self) -> None:
        """A graph that begins with `zero_grad()` means to drop whatever it finds."""
        if self._is_free is not None and not self._has_gradients and (self.may_replay or is_capturing()):
            self._is_free.fill_(True)
