"""How much of the time goes to the optimizer's side: the gradient hooks in backward, and the step."""

import time
from typing import Any

import torch
from torch import nn


class Stopwatch:
    """Create it before the buffers and `attach` it after: hooks run in the order of registration."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._trained, self._device = [p for p in model.parameters() if p.requires_grad], device
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._start)
        self.reset()

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._stop)
        optimizer.register_step_pre_hook(self._start_step)
        optimizer.register_step_post_hook(self._stop_step)

    def reset(self) -> None:
        self._began, self._optimizer_seconds = time.perf_counter(), 0.0

    def share(self) -> float:
        return self._optimizer_seconds / (time.perf_counter() - self._began)

    def _start(self, *_: Any) -> None:
        self._started = time.perf_counter()

    def _stop(self, *_: Any) -> None:
        self._optimizer_seconds += time.perf_counter() - self._started

    def _start_step(self, *_: Any) -> None:
        self._wait_for_device()
        self._start()

    def _stop_step(self, *_: Any) -> None:
        self._wait_for_device()
        self._stop()

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
