"""The private names of torch that this package uses."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from operator import attrgetter, methodcaller
from types import MemberDescriptorType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradkit.core import StateError
from gradkit.core.internal import COUNTS_LAUNCHES, all_groups
from gradkit.kernels.internal import NO_OVERRIDES, find, has, never_traced, require, untraced

T = TypeVar("T", bound=Tensor)

NO_BACKWARD = -1


def check_buffers_can_work() -> None:
    """Also for the name behind `write_count`."""
    require(
        "torch._C._current_graph_task_id",
        "torch._C._current_autograd_node",
        "torch._C._will_engine_execute_node",
        "torch.autograd.Variable._execution_engine.queue_callback",
        "torch.Tensor._post_accumulate_grad_hooks",
        "torch.nn.parallel.DistributedDataParallel._active_ddp_module",
        to="follow a backward pass with gradient buffers",
    )
    require(
        "torch.Tensor._make_wrapper_subclass",
        "torch.Tensor._version",
        "torch.Tensor._base",
        "torch.UntypedStorage._cdata",
        "torch._C._storage_Use_Count",
        "torch._C._set_throw_on_mutable_data_ptr",
        "torch._C.DisableTorchFunctionSubclass",
        "torch.ops.aten.add_.Tensor._schema",
        "torch.ops.aten._unsafe_view",
        "torch.ops.aten._foreach_copy_.default",
        "torch.ops._c10d_functional.wait_tensor",
        to="see every use of a `.grad` that lies in gradient buffers",
    )


def can_overlap_gather() -> bool:
    """Whether the forward can be followed, through compiled code too."""
    otherwise = "gathers the weights within the step, as without overlap_gather"
    names = ("torch._C._dynamo.eval_frame.get_eval_frame_callback", "torch._guards.CompileContext.try_get")
    sees_compiler = has(*names, otherwise=otherwise)
    return sees_compiler and has("_parameters", "_modules", of=nn.Module(), otherwise=otherwise)


def watched_groups() -> list[dist.ProcessGroup]:
    """All whose launches can be counted."""
    otherwise = "cannot warn of the script's collectives between its buckets"
    return all_groups() if has(*COUNTS_LAUNCHES, otherwise=otherwise) else []


_TABLES, _VALUES = attrgetter("_parameters", "_modules"), methodcaller("values")
_SEES_TABLES = has(
    "_parameters", "_modules", of=nn.Module(), otherwise="lists a model's contents more slowly"
)


def direct_contents(modules: Iterable[nn.Module]) -> Iterator[object]:
    """Each one's own parameters and children, at a small part of the cost of the public generators."""
    if not _SEES_TABLES:
        return chain.from_iterable(chain(each.parameters(recurse=False), each.children()) for each in modules)
    return chain.from_iterable(map(_VALUES, chain.from_iterable(map(_TABLES, modules))))


def pickled_attributes(tensor: Tensor) -> Any:
    """What pickling saves beside the values: a dictionary, or a pair of that and the slots."""
    members = (member for kind in type(tensor).__mro__ for member in vars(kind).items())
    names = [
        name for name, each in members if isinstance(each, MemberDescriptorType) and hasattr(tensor, name)
    ]
    return (vars(tensor), {name: getattr(tensor, name) for name in names}) if names else vars(tensor)


# Tells apart backward passes, and the inner passes that reentrant checkpointing starts.
backward_id: Callable[[], int] = find("torch._C._current_graph_task_id")


def after_this_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the running pass ends, after the callbacks queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(untraced(callback))


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the user's own `backward()` ends, even if called from an inner pass."""

    def at_end() -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

        @untraced
        def back_outside(*_: object) -> None:
            handle.remove()
            after_outermost_backward(callback)

        handle = enclosing.register_hook(back_outside)

    after_this_backward(at_end)


def backward_reaches(parameter: Tensor) -> bool:
    """Whether the running pass leads to the parameter. It does not see into reentrant checkpoints."""
    if not parameter.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    return bool(torch._C._will_engine_execute_node(node))


def accumulating_parameter() -> Tensor | None:
    """The leaf whose gradient autograd is adding up, or whose hooks it is calling."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def is_between_nodes() -> bool:
    return torch._C._current_autograd_node() is None


def before_other_hooks(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Of its forward."""
    handle = module.register_forward_pre_hook(hook, prepend=True)
    # torch 2.11's Dynamo finds a hook by the order of insertion, and fails its own guards if that differs.
    table = handle.hooks_dict_ref()
    assert table is not None
    in_order = list(table.items())
    table.clear()
    table.update(in_order)
    return handle


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    """Autograd calls them in the order in which they were put into this."""
    hooks: dict[int, Any] = parameter._post_accumulate_grad_hooks
    return hooks


# The compiler, and weights that are still being gathered.


def is_compiled(module: nn.Module) -> bool:
    """Whether its `forward` came from `torch.compile`, as that of a wrapper does."""
    return hasattr(module.forward, "_torchdynamo_orig_callable")


# What Dynamo asks of a tensor before it looks at its class.
DYNAMOS_FIRST_QUESTION = "_dynamo_static_input_type"

# Gives None unless the next Python function would be compiled, which is why it is not wrapped in one.
compiler_callback: Callable[[], object] = find("torch._C._dynamo.eval_frame.get_eval_frame_callback") or (
    lambda: None
)


def is_being_compiled() -> bool:
    """Whether Dynamo is at work in this thread, even though it does not trace the caller."""
    return torch._guards.CompileContext.try_get() is not None


def without_subclass_functions() -> AbstractContextManager[object]:
    """A context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def recheck_parameters(modules: Iterable[nn.Module]) -> None:
    """Makes compiled code look at these modules' parameters, which it skips in an unchanged dictionary."""
    for table in filter(None, map(attrgetter("_parameters"), modules)):
        table.__setitem__(*table.popitem())


# A tensor that stands for a gradient.

_ATEN = "torch.ops.aten"

# `.grad` itself, past any property of the parameter's class.
_descriptor: Any = Tensor.grad
raw_grad: Callable[[Tensor], Any] = _descriptor.__get__
set_raw_grad: Callable[[Tensor, Tensor | None], None] = _descriptor.__set__

# torch's names for the operations that have shortcuts.
_NAMES = {
    "norm": ["linalg_vector_norm.default"],
    "each norm": ["_foreach_norm.Scalar"],
    "multiply": ["mul_.Tensor", "mul_.Scalar", "_foreach_mul_.Tensor", "_foreach_mul_.Scalar"],
    "divide": ["div_.Tensor", "div_.Scalar", "_foreach_div_.Tensor", "_foreach_div_.Scalar"],
    "clamp": ["clamp_.default", "clamp_min_.default", "_foreach_clamp_min_.Scalar"],
    "clamp max": ["clamp_max_.default", "_foreach_clamp_max_.Scalar"],
    "zero": ["zero_.default", "_foreach_zero_.default"],
    "add": ["add_.Tensor"],
    "subtract": ["sub_.Tensor"],
    "unscale": ["_amp_foreach_non_finite_check_and_unscale_.default"],
}


def _operations(*names: str) -> list[Any]:
    return [operation for name in names if (operation := find(f"{_ATEN}.{name}")) is not None]


def _has_shortcut(name: str) -> bool:
    return has(f"{_ATEN}.{name}", otherwise="runs such an operation on whole gradients, which is slower")


OPERATIONS = {shortcut: _operations(*filter(_has_shortcut, names)) for shortcut, names in _NAMES.items()}
# What torch's clips call on a list of gradients.
FOREACH_FUNCTIONS = {
    name: function
    for name in ("norm", "mul_", "clamp_min_", "clamp_max_")
    if (function := find(f"torch._foreach_{name}")) is not None
}
# How DDP's reducer moves a gradient into its buckets, and back.
DDPS_COPIES = frozenset(_operations("mul.out", "div.out", "copy_.default", "_foreach_copy_.default"))


def plain_functions_of(kind: type) -> dict[str, Any]:
    """What a subclass of `kind` needs so that torch's functions treat it as they do `kind`."""
    return {"__torch_function__": NO_OVERRIDES} if kind is Tensor else {}


def take_foreach_way(kind: type[Tensor]) -> None:
    """Has torch's clips pass all such gradients in one call, as DTensor does for its own."""
    kinds = "torch.utils._foreach_utils._foreach_supported_types"
    if has(kinds, otherwise="gets gradients from torch's clips one at a time, which is slower"):
        find(kinds).append(kind)


def decomposed(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Under inference mode, operations such as `reshape` arrive whole. Others give NotImplemented."""
    return operation.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented


def _holders(parameter: Tensor) -> tuple[int, int, int]:
    """Of the gradient, of the tensor that it is a view of, and of its memory."""
    grad = raw_grad(parameter)
    base, storage = grad._base, grad.untyped_storage()
    return sys.getrefcount(grad), 0 if base is None else sys.getrefcount(base), _storage_users(storage._cdata)


def _holders_when_alone(is_view: bool) -> tuple[int, int, int]:
    probe = torch.empty(1, device="cpu")
    probe.grad = torch.empty(2, device="cpu")[:1] if is_view else torch.empty(1, device="cpu")
    return _holders(probe)


def is_grad_held_elsewhere(parameter: Tensor, is_autograds: bool) -> bool:
    """Whether the script can reach the memory of a `.grad` by another name.

    The caller must hold no reference to it. `is_autograds` says that the running backward may share it.
    """
    if (kind := _kind_of_grad(parameter)) is None:
        return False
    counts = zip(_holders(parameter), _ALONE[kind], strict=True)
    return any(now > alone for now, alone in list(counts)[: 2 if is_autograds else 3])


def shares_memory(tensor: Tensor) -> bool:
    """Whether any other tensor, or an array, lies on its storage."""
    storage = tensor.untyped_storage()
    return bool(_storage_users(storage._cdata) > _ALONE[False][2])


# Once this is loaded, a compiled backward may return memory that its next run frees.
CUDA_GRAPH_TREES = "torch._inductor.cudagraph_trees"


def can_count_users() -> bool:
    return has("torch._C._storage_address", otherwise="copies the gradients of one process into its buffers")


def own_their_memory(tensors: Sequence[Tensor]) -> Iterator[bool]:
    """For each, whether nothing else refers to its storage."""
    counts = map(_storage_users, map(_storage_address, tensors))
    # Python's object for a storage counts too, once anything has asked for it.
    return (count == 1 or not shares_memory(tensor) for tensor, count in zip(tensors, counts, strict=True))


def _kind_of_grad(parameter: Tensor) -> bool | None:
    """Whether it is a view, or None if it is no plain tensor."""
    grad = raw_grad(parameter)
    return grad._base is not None if type(grad) is Tensor and grad.layout is torch.strided else None


_storage_users = find("torch._C._storage_Use_Count")
_storage_address = find("torch._C._storage_address")
_ALONE: dict[bool, tuple[int, int, int]] = {}
if _storage_users and find("torch.Tensor._base") and find("torch.UntypedStorage._cdata"):
    with torch.inference_mode(False):
        _ALONE = {is_view: _holders_when_alone(is_view) for is_view in (False, True)}


# DistributedDataParallel.


class IdleReducer:
    """Stands in for both a DDP's reducer and its logger. It only says which backward is to sync."""

    def __init__(self, ddp: Any, on_syncing_forward: Callable[[], None]) -> None:
        self._on_syncing_forward, self._log = on_syncing_forward, ddp.logger._get_ddp_logging_data()
        self.flags = {name: getattr(ddp, name) for name in ("find_unused_parameters", "static_graph")}

    @never_traced
    def prepare_for_backward(self, outputs: object) -> None:
        self._on_syncing_forward()

    def _do_nothing(self) -> bool:
        return False

    prepare_for_forward = set_runtime_stats_and_log = _rebuild_buckets = _do_nothing
    _remove_autograd_hooks = _check_reducer_finalized = _set_static_graph = _do_nothing

    def _get_ddp_logging_data(self) -> Any:
        return self._log

    def _set_comm_hook_name(self, name: str) -> NoReturn:
        raise StateError(
            f"Gradient buffers reduce for this DDP, so it would never call {name}. Drop the hook: "
            "wire=torch.bfloat16 or torch.int8 compresses the gradients."
        )


def is_idle(ddp: Any) -> bool:
    return isinstance(ddp.reducer, IdleReducer)


def check_reducer_can_stop(ddp: Any) -> None:
    """And start again. If DDP called `IdleReducer`'s methods by other names, it would fail in a forward."""
    to = "reduce in place of a DistributedDataParallel"
    require("_remove_autograd_hooks", "_rebuild_buckets", "_check_reducer_finalized", of=ddp.reducer, to=to)
    require("_get_ddp_logging_data", "_set_comm_hook_name", "_set_static_graph", of=ddp.logger, to=to)
    require("_use_python_reducer", "_delay_all_reduce_params", "_get_ddp_logging_data", of=ddp, to=to)
    require("_build_params_for_reducer", "_build_debug_param_to_name_mapping", of=ddp, to=to)
    require("_ddp_init_helper", "_set_static_graph", "_comm_hooks", of=ddp, to=to)


def stop_reducer(ddp: Any, on_syncing_forward: Callable[[], None]) -> None:
    """Frees its buckets. What else its forward does, such as moving inputs and module buffers, stays."""
    ddp.reducer._remove_autograd_hooks()
    ddp.reducer = ddp.logger = idle = IdleReducer(ddp, on_syncing_forward)
    vars(ddp).update(dict.fromkeys(idle.flags, False))  # with either, it copies the model's outputs
    vars(ddp).update(join=_join, join_hook=refuse_join)


def restart_reducer(ddp: Any) -> None:
    flags = ddp.reducer.flags
    del ddp.join, ddp.join_hook
    parameters, are_sparse = ddp._build_params_for_reducer()
    if parameters:
        ddp.find_unused_parameters = flags["find_unused_parameters"]
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, are_sparse, names, flags["static_graph"])
        if flags["static_graph"]:
            ddp._set_static_graph()
        hooks, ddp._comm_hooks = ddp._comm_hooks, []
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)


def _join(divide_by_initial_world_size: bool = True, enable: bool = True, *_: Any, **__: Any) -> Any:
    return refuse_join() if enable else contextlib.nullcontext()


def refuse_join(**_: Any) -> NoReturn:
    raise StateError("Gradient buffers cannot follow DDP's join(). Give all ranks equally many batches.")


def running_ddp() -> Any:
    """The one whose forward this is, or None."""
    return DistributedDataParallel._active_ddp_module


def communication_hook_of(ddp: Any) -> str | None:
    """Its name. Only the log knows of built-in ones."""
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def reduces_outside_reducer(ddp: Any) -> bool:
    in_backward = any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters())
    return bool(ddp._use_python_reducer or ddp._delay_all_reduce_params or in_backward)


# torch.distributed.pipelining has no hooks.

RUNS_MICROBATCHES = "_step_microbatches"  # the method of a schedule that `step` and `eval` both end in


def is_schedule(value: object) -> bool:
    from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle

    return isinstance(value, PipelineScheduleSingle | PipelineScheduleMulti)


def check_can_follow(schedule: Any) -> None:
    from torch.distributed.pipelining.schedules import PipelineScheduleSingle

    stages = "_stage" if isinstance(schedule, PipelineScheduleSingle) else "_stages"
    require(
        RUNS_MICROBATCHES, stages, "_has_backward", "_n_microbatches", of=schedule, to="follow a schedule"
    )


def local_stages(schedule: Any) -> list[Any]:
    return [schedule._stage] if hasattr(schedule, "_stage") else list(schedule._stages)


def runs_backward(schedule: Any) -> bool:
    return bool(schedule._has_backward)


def microbatches(schedule: Any) -> int:
    return int(schedule._n_microbatches)
