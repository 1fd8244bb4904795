"""The private names of torch that this package uses."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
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


def rejects_key(module: torch.nn.Module, key: str) -> bool:
    """Whether `load_state_dict` is sure to call the key unexpected. A hook or an override may take it."""
    kind, plain = type(module), torch.nn.Module
    if (
        kind.load_state_dict is not plain.load_state_dict
        or kind._load_from_state_dict is not plain._load_from_state_dict
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    ):
        return False
    name, _, rest = key.partition(".")
    if rest:
        child = module._modules[name] if name in module._modules else None  # noqa: SIM401  (scripted: no get)
        return child is None or rejects_key(child, rest)
    if name == "_extra_state":
        return kind.set_extra_state is plain.set_extra_state
    return name not in module._parameters and name not in module._buffers


def unregistered_gloo_group(name: str, timeout: timedelta | None) -> Any:
    """A group of all ranks that torch has no record of, so that `destroy_process_group()` leaves it alone."""
    c10d: Any = dist.distributed_c10d
    store = dist.PrefixStore(name, c10d._get_default_store())
    return c10d.ProcessGroupGloo(
        store, dist.get_rank(), dist.get_world_size(), timeout=timeout or c10d.default_pg_timeout
    )


class SeesGradScaler:
    """Calls `_before_grad_scaler` when a GradScaler is about to step the optimizer."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self._before_grad_scaler()
        return False

    @abstractmethod
    def _before_grad_scaler(self) -> None: ...
