"""The private and version-dependent names of torch that this package uses."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Size, Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.utils import _pytree

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

F = TypeVar("F", bound=Callable[..., object])

_IS_DTENSOR: dict[type, bool] = {}  # by class, because it is asked several times for every gradient

# What torch.compile, checkpoint_wrapper and FSDP1 call the module that they wrap.
WRAPPED_MODULE_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    try:
        return _IS_DTENSOR[type(tensor)]
    except KeyError:
        # Importing DTensor takes most of a second, and whoever holds one has already paid.
        module = sys.modules.get("torch.distributed.tensor")
        return _IS_DTENSOR.setdefault(type(tensor), module is not None and isinstance(tensor, module.DTensor))


def mesh_and_placements(tensor: "DTensor") -> tuple["DeviceMesh", tuple[Any, ...]]:
    spec = tensor._spec  # the public properties cost a call each
    return spec.mesh, tuple(spec.placements)


def dtensor_over(
    local: Tensor, mesh: "DeviceMesh", placements: Sequence[Any], shape: Size, stride: tuple[int, ...]
) -> "DTensor":
    """A DTensor on the memory of `local`, outside autograd.

    `DTensor.from_local` would copy a tensor that is offloaded to the CPU onto the mesh's device.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride, local.dtype))
    return DTensor(local.detach(), spec, requires_grad=False)


def has_accumulation_hook(parameter: Tensor, hook: object) -> bool:
    return hook in (parameter._post_accumulate_grad_hooks or {}).values()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor (itself, without the autograd node of `to_local`), or a plain tensor."""
    if not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor
    if type(local) is not Tensor and hasattr(local, "trigger_wait"):
        finished: Tensor = local.trigger_wait()  # the result of a collective that may still be running
        return finished
    return local


def local_tensors(tensors: list[Tensor]) -> list[Tensor]:
    plain = set(map(type, tensors)) <= {Tensor, nn.Parameter}
    return tensors if plain else list(map(local_tensor, tensors))


def sharded_dimension(placement: Any) -> int | None:
    """The dimension that a DTensor placement cuts, if it is a shard or a strided shard."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def write_count(tensor: Tensor) -> int:
    """Grows with every in-place operation on the tensor or its views, except through `.data` or NumPy."""
    return int(tensor._version)


def reduce_scatter_single(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> None:
    # torch 2.13 renamed both of these, and warns about the old names.
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(output, source, group=group)


def all_gather_single(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> None:
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, source, group=group)


def create_group(
    ranks: Sequence[int], backend: str, name: str, timeout: timedelta | None
) -> dist.ProcessGroup:
    """A process group that only its members take part in creating.

    `new_group` cannot do this: it names a group after how many the process already has, so members that have
    made different groups before never find each other.
    """
    world = c10d._get_default_group()
    # With a bound device, torch splits the world's communicator, which every rank would have to join.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group: dist.ProcessGroup = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            default_store(),
            group_name=cast("Any", name),
            timeout=timeout or c10d._get_default_timeout(dist.Backend(backend)),
            group_desc="gradkit",
        )[0]
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def default_store() -> Any:
    """A `dist.Store`, whose type lacks half of its methods."""
    return c10d._get_default_store()


def all_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def launch_counter(group: dist.ProcessGroup, device: torch.device) -> Callable[[], int]:
    """Gives the number of collectives that this rank has launched on the group so far."""
    backend: Any = group._get_backend(device)
    return cast("Callable[[], int]", backend._get_sequence_number_for_group)


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait. If the condition is false, the device refuses all later work."""
    torch._assert_async(condition, message)


class _NoGroups(list[dist.ProcessGroup]):
    def __init__(self) -> None:
        self.cache: dict[Any, Any] = {}


def cache_of_this_world() -> dict[Any, Any]:
    """A dictionary that `destroy_process_group()` drops, because it lies among torch's tags of groups.

    The default group itself is no guide: DDP, device meshes and DTensor's caches hold on to it.
    """
    tags: dict[str, Any] = c10d._world.tags_to_pg
    if "gradkit" not in tags:
        tags["gradkit"] = _NoGroups()
    cache: dict[Any, Any] = tags["gradkit"].cache
    return cache


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    options: list[Any] = [getattr(group._get_backend(kind), "options", None) for kind in group._device_types]
    return next((option._timeout for option in options if hasattr(option, "_timeout")), None)


def is_compiled(module: nn.Module) -> bool:
    """Whether its `forward` came from `torch.compile`, as that of a wrapper does."""
    return hasattr(module.forward, "_torchdynamo_orig_callable")


# What Dynamo asks of a tensor before it looks at its class.
DYNAMOS_FIRST_QUESTION = "_dynamo_static_input_type"

# Gives None unless the next Python function would be compiled, which is why it is not wrapped in one.
compiler_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_being_compiled() -> bool:
    """Whether Dynamo is at work in this thread, even though it does not trace the caller."""
    return torch._guards.CompileContext.try_get() is not None


def not_compiled_alone(function: F) -> F:
    """It runs eagerly, unless a traced function calls it."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def without_subclass_functions() -> AbstractContextManager[object]:
    """A context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def recheck_parameters(modules: Iterable[nn.Module]) -> None:
    """Makes compiled code look at these modules' parameters, which it skips in an unchanged dictionary."""
    for table in filter(None, map(attrgetter("_parameters"), modules)):
        table.__setitem__(*table.popitem())


def leaves_of(value: object) -> list[Any]:
    """All that lists, tuples and dicts hold, however deep."""
    return _pytree.tree_leaves(value)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
