"""Buffers that a CUDA graph uses. No host hears of a replay, so the device itself watches each batch."""

import torch

from gradkit.core.internal import assert_on_device
from gradkit.kernels.internal import is_capturing

_WOULD_OVERWRITE = (
    "A CUDA graph would overwrite gradients that no step has used. Capture all microbatches of a step in one "
    "graph with it, and drop an eager batch with optimizer.zero_grad()."
)


class Replays:
    def __init__(self, device: torch.device) -> None:
        self.are_possible = False
        self._has_begun = False
        # Made now, since each replay would reset what its own graph has made.
        self._is_free = torch.ones((), dtype=torch.bool, device=device) if device.type == "cuda" else None

    def begin_batch(self) -> None:
        """Before any gradient. A batch's first overwrites the last batch's."""
        if self._has_begun or self._is_free is None:
            return
        self._has_begun = True
        if is_capturing():
            self.are_possible = True
            assert_on_device(self._is_free, _WOULD_OVERWRITE)
        if self.are_possible:
            self._is_free.fill_(False)

    def end_batch(self) -> None:
        if self._has_begun:
            self._has_begun = False
            self.allow_overwrite()

    def allow_overwrite(self) -> None:
        """A graph that begins with `zero_grad()` means to drop whatever it finds."""
        if self._is_free is not None and not self._has_begun and (self.are_possible or is_capturing()):
            self._is_free.fill_(True)
