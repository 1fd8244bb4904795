"""The private names of torch that this package uses."""

import copy
import functools
import inspect
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch.utils import _python_dispatch, _pytree

from gradkit.kernels.internal import never_traced

F = TypeVar("F", bound=Callable[..., object])
_WRAPPERS = 12  # more frames than hooks, schedulers and frameworks put around a step


def optimizer_step(step: F) -> F:
    """An optimizer's `step` with torch's step hooks around it, and neither of them traced.

    torch's step on zeros calls the optimizer's `_make_state` instead. Only some ranks may take that step, so
    it must not reach a hook.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def step_or_make_state(optimizer: Any, *args: Any, **kwargs: Any) -> object:
        if is_making_state():
            return optimizer._make_state()
        is_outermost = type(optimizer).step is step_or_make_state  # torch hooks a subclass's own step
        return (hooked if is_outermost else step)(optimizer, *args, **kwargs)

    vars(step_or_make_state)["hooked"] = True  # or torch would wrap it again
    return cast(F, never_traced(step_or_make_state))


def copied_to(value: object, device: torch.device | None) -> Any:
    """A copy with each tensor in it moved, which keeps its class. Quantised ones cannot be deep-copied."""

    def copy_of(leaf: Any) -> Any:
        if hasattr(leaf, "trigger_wait"):  # the result of a collective, which is no class to keep
            leaf = leaf.trigger_wait()
        if _python_dispatch.is_traceable_wrapper_subclass(leaf):  # torchao's share memory with their `to`
            return _python_dispatch.transform_subclass(leaf, lambda _, inner: copy_of(inner))
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.to(device or leaf.device, copy=True) if is_tensor else copy.deepcopy(leaf)

    return _pytree.tree_map(copy_of, value)


def drop_gathered_copies(parameters: Sequence[torch.Tensor]) -> None:
    """After a forward with no backward, FSDP2 may keep weights gathered, and would use those again."""
    for module in dict.fromkeys(module for module, _ in _held_by_fsdp(parameters)):
        module.reshard()


def gathered_copies(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the id of a sharded parameter, the one that FSDP2 puts into autograd's graph in its place."""
    return {
        id(each.sharded_param): each._unsharded_param
        for _, each in _held_by_fsdp(parameters)
        if hasattr(each, "_unsharded_param")
    }


def _held_by_fsdp(parameters: Sequence[torch.Tensor]) -> Iterator[tuple[Any, Any]]:
    """FSDP2's module and its record, for each of these parameters that it shards."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    wanted = set(map(id, parameters))
    for module, state in list(
        sys.modules["torch.distributed._composable_state"]._module_state_mapping.items()
    ):
        if isinstance(module, fsdp.FSDPModule):
            own = state()
            for group in getattr(own, "_fsdp_param_groups", None) or filter(None, [own._fsdp_param_group]):
                yield from ((module, each) for each in group.fsdp_params if id(each.sharded_param) in wanted)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those inside a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def ignored_by_ddp(model: torch.nn.Module) -> list[str]:
    return sorted(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def communication_hook_of(ddp: Any) -> str | None:
    """Its name. Only the log knows of built-in ones."""
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer has been."""
    vars(optimizer)["_opt_called"] = True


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


class Export(NamedTuple):
    """How a state dict is wanted by code that keeps only its "state" and "param_groups"."""

    whole: bool = False
    to: int | None = None  # the only rank that keeps a whole one


def is_making_state() -> bool:
    """Whether this call is part of the step on zeros by which torch and torchtitan make state appear."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), _WRAPPERS)
    return any(frame.f_code.co_name in ("_init_optim_state", "init_optim_state") for frame, _ in frames)


def wanted_export() -> Export | None:
    """None unless torch.distributed.checkpoint, or torchtitan's own form of it, asks for the state dict."""
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if (module := frame.f_globals.get("__name__", "")).startswith("torch.distributed.checkpoint.")
        or (module.startswith("torchtitan.") and frame.f_code.co_name == "get_flat_optim_state_dict")
    }
    if "_load_optim_state_dict" in frames:  # it asks only to learn the keys of a full state dict
        return Export(whole=True)
    options = frames["_get_optim_state_dict"].f_locals["info"] if "_get_optim_state_dict" in frames else None
    if options is not None and options.full_state_dict:
        return Export(whole=True, to=0 if options.cpu_offload else None)
    return Export() if frames else None


class SeesGradScaler:
    """Calls `_before_grad_scaler` when a GradScaler is about to step the optimizer."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self._before_grad_scaler()
        return False

    @abstractmethod
    def _before_grad_scaler(self) -> None: ...


def copy_each_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def cpu_multiplies_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
