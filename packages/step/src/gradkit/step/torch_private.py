"""The private names of torch that this package uses."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """Keeps torch.compile out, without importing it as `torch.compiler.disable` does."""
    return cast(F, torch._disable_dynamo(function))


def leaves_of(value: object) -> list[Any]:
    """All that lists, tuples and dicts hold, however deep."""
    return _pytree.tree_leaves(value)


def copied_to(value: object, device: torch.device | None) -> Any:
    """A copy with each tensor in it moved, which keeps its class. Quantised ones cannot be deep-copied."""

    def copy_of(leaf: object) -> object:
        return (
            leaf.to(device or leaf.device, copy=True)
            if isinstance(leaf, torch.Tensor)
            else copy.deepcopy(leaf)
        )

    return _pytree.tree_map(copy_of, value)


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

    @abstractmethod
    def _before_grad_scaler(self) -> None: ...
