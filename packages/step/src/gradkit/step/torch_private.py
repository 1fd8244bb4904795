"""The private names of torch that this package uses."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """Keeps torch.compile out, without importing it as `torch.compiler.disable` does."""
    return cast(F, torch._disable_dynamo(function))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those inside a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def ignored_by_ddp(model: torch.nn.Module) -> list[str]:
    return sorted(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


class SeesGradScaler:
    """Calls `_before_grad_scaler` when a GradScaler is about to step the optimizer."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self._before_grad_scaler()
        return False

    def _before_grad_scaler(self) -> None:
        raise NotImplementedError
