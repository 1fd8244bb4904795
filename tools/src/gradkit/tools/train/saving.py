"""The checkpoints of a run, all but the last written while it goes on."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradkit.core import CheckpointError
from gradkit.step import ComposedOptimizer, async_save_checkpoint, save_checkpoint
from gradkit.step.internal import check_can_save
from gradkit.tools.errors import CommandError


class Saver:
    def __init__(self, path: Path, model: nn.Module, optimizer: ComposedOptimizer) -> None:
        try:
            check_can_save(path)  # now, not once the training would be lost
        except CheckpointError as error:
            raise CommandError(f"{str(error).rstrip('.')}. Check --save.") from error
        self._arguments = path, model, optimizer
        self._saving: Future[None] | None = None
        self._has_saved = False

    def start(self, extra: Any) -> None:
        self._finish()
        self._saving = async_save_checkpoint(*self._arguments, extra=extra)
        if not self._has_saved:
            self._finish()  # so that a job that is killed again and again still gains ground
        self._has_saved = True

    def check(self, device: torch.device) -> None:
        """Raises a failure in the same step on all ranks, though they learn of it at different times."""
        if self._saving is not None:
            has_ended = torch.tensor(int(self._saving.done()), device=device)
            dist.all_reduce(has_ended)
            if has_ended:
                self._finish()

    def save(self, extra: Any) -> None:
        self._finish()
        save_checkpoint(*self._arguments, extra=extra)

    def _finish(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
