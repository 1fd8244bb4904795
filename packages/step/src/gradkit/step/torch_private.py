"""The private names of torch that this package uses."""

import copy
import functools
import inspect
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from gradkit.core.internal import default_store, is_dtensor, map_leaves
from gradkit.kernels.internal import find, has, require

T = TypeVar("T", bound=Tensor)

_STATE_DICT_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks", *_STATE_DICT_HOOKS)
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_SCHEDULERS_MARK = "_wrapped_by_lr_sched"
_DISPATCH_MODE = "torch.utils._python_dispatch.TorchDispatchMode"


def check_can_keep_state() -> None:
    """Also for the name behind `write_count`."""
    require(
        "torch.Tensor._version",
        "torch.Tensor._is_view",
        "torch.Tensor._make_wrapper_subclass",
        to="save and load the state of its optimizers",
    )


def check_can_compose(optimizer: torch.optim.Optimizer) -> None:
    check_can_keep_state()
    require(*_HOOKS, of=optimizer, to="run the hooks of the optimizers in a composed step")
    list(_held_by_fsdp([parameter for group in optimizer.param_groups for parameter in group["params"]]))


def check_can_host(needs_identity: bool) -> None:
    to = "run an optimizer other than its own AdamW and Muon"
    require(*_GLOBAL_HOOKS, of=sys.modules["torch.optim.optimizer"], to=to)
    if needs_identity:
        require("torch._C._swap_tensor_impl", to=to)


def copied_to(value: object, device: torch.device | None) -> Any:
    """A copy with each tensor in it moved, which keeps its class. Quantised ones cannot be deep-copied."""

    def copy_of(leaf: Any) -> Any:
        if hasattr(leaf, "trigger_wait"):  # the result of a collective, which is no class to keep
            leaf = leaf.trigger_wait()
        if hasattr(leaf, "__tensor_flatten__"):  # torchao's share memory with their `to`
            names, context = leaf.__tensor_flatten__()
            inner = {name: copy_of(getattr(leaf, name)) for name in names}
            return type(leaf).__tensor_unflatten__(inner, context, leaf.size(), leaf.stride())
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.to(device or leaf.device, copy=True) if is_tensor else copy.deepcopy(leaf)

    return map_leaves(object, copy_of, value)


def without_memory(kind: type[T], like: Tensor) -> T:
    """An instance of a subclass with the form of `like`, and no values."""
    make: Any = Tensor._make_wrapper_subclass
    tensor: T = make(kind, like.shape, strides=like.stride(), dtype=like.dtype, device=like.device)
    return tensor


def chunk_of(tensor: Any) -> Any:
    """The `offsets` and `sizes` of a DTensor's local tensor."""
    require("__create_chunk_list__", of=type(tensor), to="save and load the state of a DTensor")
    (chunk,) = tensor.__create_chunk_list__()
    return chunk


def check_dcp_asks_tensors() -> None:
    """If torch.distributed.checkpoint stopped calling these, it would take ours for plain tensors.

    It asks those for their `size()`, so that is where to call this. DTensor has the methods that it calls.
    """
    if (module := sys.modules.get("torch.distributed.tensor")) is not None:
        methods = ("__create_write_items__", "__create_chunk_list__", "__get_tensor_shard__")
        require(*methods, of=module.DTensor, to="pass shards and 8-bit state to torch.distributed.checkpoint")


def drop_gathered_copies(parameters: Sequence[torch.Tensor]) -> None:
    """After a forward with no backward, FSDP2 may keep weights gathered, and would use those again."""
    for module in dict.fromkeys(module for module, _ in _held_by_fsdp(parameters)):
        module.reshard()


def gathered_copies(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the id of a sharded parameter, the one that FSDP2 puts into autograd's graph in its place."""
    return {
        id(each.sharded_param): each.unsharded_param
        for _, each in _held_by_fsdp(parameters)
        if hasattr(each, "unsharded_param")  # from its first forward on
    }


def _held_by_fsdp(parameters: Sequence[torch.Tensor]) -> Iterator[tuple[Any, Any]]:
    """FSDP2's module and its record, for each of these parameters that it shards."""
    fsdp, wanted = sys.modules.get("torch.distributed.fsdp"), set(map(id, filter(is_dtensor, parameters)))
    if fsdp is None or not wanted:
        return
    states, to = "torch.distributed._composable_state._module_state_mapping", "find FSDP2's gathered weights"
    require(states, to=to)
    for module, state in list(find(states).items()):
        if not isinstance(module, fsdp.FSDPModule):
            continue
        if (groups := getattr(own := state(), "_fsdp_param_groups", None)) is None:  # torch 2.11 has one
            require("_fsdp_param_group", of=own, to=to)
            groups = filter(None, [own._fsdp_param_group])
        for group in groups:
            require("fsdp_params", of=group, to=to)
            for each in group.fsdp_params:
                require("sharded_param", of=each, to=to)
                require("unsharded_param", of=type(each), to=to)
                if id(each.sharded_param) in wanted:
                    yield module, each


def hook_tables(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """By the name of its attribute. One that never called torch's constructor may lack some."""
    attributes = vars(optimizer)
    return {name: attributes[name] for name in _HOOKS if name in attributes}


@contextmanager
def hooks_suspended(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside, neither its own hooks run nor those that are registered for all optimizers."""
    module = sys.modules["torch.optim.optimizer"]
    own = {name: table for name, table in hook_tables(optimizer).items() if table}
    shared = [(t, dict(t)) for t in (getattr(module, name) for name in _GLOBAL_HOOKS)]
    vars(optimizer).update({name: OrderedDict() for name in own})
    for table, _ in shared:
        table.clear()
    try:
        yield
    finally:
        vars(optimizer).update(own)
        for table, hooks in shared:
            table.update(hooks)


def share_state_dict_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """`new` runs those of `old`, also any that are registered later. It must have none yet."""
    vars(new).update({name: table for name, table in hook_tables(old).items() if name in _STATE_DICT_HOOKS})


def with_step_hooks(optimizers: Sequence[Any], step: Callable[[Any], Any], closure: Any) -> Any:
    """Calls `step(closure)` between the step hooks of these optimizers, as if each of them were stepped."""
    calls = []
    for optimizer in optimizers:
        args, kwargs = (optimizer,), {} if closure is None else {"closure": closure}
        for hook in list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()):
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        closure = kwargs.get("closure", next(iter(args[1:]), None))
        calls.append((optimizer, args, kwargs))
    loss = step(closure)
    for optimizer, args, kwargs in calls:
        for hook in list(getattr(optimizer, "_optimizer_step_post_hooks", {}).values()):
            hook(optimizer, args, kwargs)
    return loss


def has_patched_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the instance has a `step` of its own, other than a scheduler's wrapper of its class's."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    return not (hasattr(step, _SCHEDULERS_MARK) and getattr(step, "__wrapped__", 0) is type(optimizer).step)


def hidden_from_schedulers(step: Callable[..., Any]) -> Callable[..., Any]:
    """A scheduler neither wraps this `step`, nor warns that its own wrapper has been replaced."""
    vars(step)[_SCHEDULERS_MARK] = True
    return step


@contextmanager
def swapped(first: torch.Tensor, second: torch.Tensor) -> Iterator[None]:
    """Inside, each Python object stands for the other's tensor, with its gradient and accumulator."""
    torch._C._swap_tensor_impl(first, second)
    try:
        yield
    finally:
        torch._C._swap_tensor_impl(first, second)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


class CollectiveLaunched(BaseException):
    """It passes any `except Exception` in the code that launched it."""


def no_collectives() -> AbstractContextManager[object]:
    """Inside, any communication raises `CollectiveLaunched` before it starts."""
    require(_DISPATCH_MODE, to="try an optimizer for use under ZeRO")
    mode: Any = _NoCollectives()
    return cast("AbstractContextManager[object]", mode)


class _NoCollectives(find(_DISPATCH_MODE) or object):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CollectiveLaunched(func.name())
        return func(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs under the compiler


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those inside a SequentialLR or a ChainedScheduler."""
    lists = [
        value for value in getattr(scheduler, "__dict__", {}).values() if isinstance(value, list | tuple)
    ]
    return [each for values in lists for each in values if isinstance(each, LRScheduler)]


def ignored_by_ddp(model: torch.nn.Module) -> list[str]:
    return sorted(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def buffers_followed_by(ddp: Any) -> list[Tensor]:
    """Those that it copies from its first rank before a forward."""
    is_plain_copy = ddp.broadcast_buffers and not hasattr(ddp, "buffer_hook")
    ignored = ddp.parameters_to_ignore
    return [each for name, each in ddp.module.named_buffers() if is_plain_copy and name not in ignored]


def step_through_scaler(wrapper: Any) -> None:
    """Makes the optimizer inside Accelerate's wrapper step as the wrapper does, through its GradScaler.

    The wrapper puts the real `step` in place for the length of its own.
    """
    optimizer = wrapper.optimizer
    wrapper.__setstate__({})  # which looks up the real one again

    def step(closure: Callable[[], Any] | None = None) -> None:
        wrapper.step(closure)
        vars(optimizer)["step_was_skipped"] = wrapper.step_was_skipped

    vars(optimizer)["step"] = wrapper._optimizer_original_step_method = hidden_from_schedulers(step)


def set_skipped(wrapper: Any, is_skipped: bool) -> None:
    """From inside its step, sets the `step_was_skipped` of Accelerate's wrapper, which schedulers read."""
    wrapper._is_overflow = is_skipped
    if is_skipped:
        wrapper._accelerate_step_called = False  # from which it works that out again, if it has a scaler


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer has been."""
    vars(optimizer)["_opt_called"] = True


@functools.cache
def _sees_loading() -> bool:
    return has(
        "_parameters",
        "_buffers",
        "_modules",
        "_load_from_state_dict",
        "_save_to_state_dict",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
        "_state_dict_pre_hooks",
        "_state_dict_hooks",
        of=torch.nn.Module(),
        otherwise="loads a checkpoint through a copy of the model's state, which takes more memory",
    )


def rejects_key(module: torch.nn.Module, key: str) -> bool:
    """Whether `load_state_dict` is sure to call the key unexpected. A hook or an override may take it."""
    if not _sees_loading():
        return False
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


def persistent_buffers(module: torch.nn.Module) -> dict[str, Tensor]:
    """Its own, without its children's."""
    own = dict(torch.nn.Module.named_buffers(module, recurse=False, remove_duplicate=False))
    if not own:
        return own
    if has("_non_persistent_buffers_set", of=torch.nn.Module(), otherwise="asks modules for state dicts"):
        left_out = getattr(module, "_non_persistent_buffers_set", ())  # a scripted module has none
    else:
        left_out = own.keys() - module.state_dict().keys()
    return {name: each for name, each in own.items() if name not in left_out}


def has_own_loading(module: torch.nn.Module) -> bool:
    """Whether any code but torch's and gradkit's has a say in its state dict, which may then refuse one."""
    if not _sees_loading():
        return True
    tables = (
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
    )
    hooks = [getattr(hook, "hook", hook) for table in tables for hook in table.values()]
    names = ("state_dict", "load_state_dict", "_load_from_state_dict", "_save_to_state_dict")
    functions = [getattr(each, "func", each) for each in (*hooks, *(getattr(module, name) for name in names))]
    known = ("torch.nn.modules.", "torch.distributed.", "gradkit.")
    return not all(str(getattr(each, "__module__", "")).startswith(known) for each in functions)


def unregistered_gloo_group(name: str, timeout: timedelta | None) -> Any:
    """A group of all ranks that torch has no record of, so that `destroy_process_group()` leaves it alone."""
    c10d: Any = dist.distributed_c10d
    store = dist.PrefixStore(name, default_store())
    return c10d.ProcessGroupGloo(
        store, dist.get_rank(), dist.get_world_size(), timeout=timeout or c10d.default_pg_timeout
    )


class Export(NamedTuple):
    """How a state dict is wanted by code that keeps only its "state" and "param_groups"."""

    whole: bool = False
    to: int | None = None  # the only rank that keeps a whole one
    on_cpu: bool = False


def wanted_export() -> Export | None:
    """None unless torch.distributed.checkpoint, or torchtitan's own form of it, asks for the state dict."""
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if (module := frame.f_globals.get("__name__", "")).startswith("torch.distributed.checkpoint.")
        or (module.startswith("torchtitan.") and frame.f_code.co_name == "get_flat_optim_state_dict")
    }
    to = "tell what torch.distributed.checkpoint asks of an optimizer"
    if frames and (askers := sys.modules.get("torch.distributed.checkpoint.state_dict")):
        require("_load_optim_state_dict", "_get_optim_state_dict", of=askers, to=to)
    if "_load_optim_state_dict" in frames:  # it asks only to learn the keys of a full state dict
        return Export(whole=True)
    given = frames["_get_optim_state_dict"].f_locals.values() if "_get_optim_state_dict" in frames else ()
    options = next((each for each in given if hasattr(type(each), "full_state_dict")), None)
    if options is not None and options.full_state_dict:
        return Export(whole=True, to=0 if options.cpu_offload else None)
    return Export(on_cpu=options is not None and options.cpu_offload) if frames else None


class UnderGradScaler:
    """GradScaler leaves unscaling and skipping to an optimizer that is fused, and so to its successor.

    Scripts notice the difference: Accelerate holds a scheduler back only if `step` was never called.
    """

    @property
    def _step_supports_amp_scaling(self: Any) -> bool:
        return any(getattr(optimizer, "_step_supports_amp_scaling", False) for optimizer in self._theirs)


def left_by_grad_scaler(optimizer: torch.optim.Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """The scale that the gradients still have, and the number of overflows."""
    return vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")


def copy_each_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if not has("torch._foreach_copy_", otherwise="copies one tensor at a time"):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


def cpu_multiplies_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
