"""The private and version-dependent names of torch that this package uses."""

import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import Size, Tensor, nn
from torch.distributed import distributed_c10d as c10d

from gradkit.kernels.internal import StateError, find, has, require

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_C10D = "torch.distributed.distributed_c10d"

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
    if (spec := getattr(tensor, "_spec", None)) is not None:  # the public properties cost a call each
        return spec.mesh, tuple(spec.placements)
    has("_spec", of=tensor, otherwise="reads a DTensor's properties, which is slower")
    return tensor.device_mesh, tuple(tensor.placements)


def dtensor_over(
    local: Tensor, mesh: "DeviceMesh", placements: Sequence[Any], shape: Size, stride: tuple[int, ...]
) -> "DTensor":
    """A DTensor on the memory of `local`, outside autograd.

    `DTensor.from_local` would copy a tensor that is offloaded to the CPU onto the mesh's device.
    """
    from torch.distributed.tensor import DTensor

    names = [f"torch.distributed.tensor._dtensor_spec.{name}" for name in ("DTensorSpec", "TensorMeta")]
    if local.device.type != mesh.device_type:
        require(*names, to="keep a DTensor off its mesh's device, as under CPU offload")
    elif not has(*names, otherwise="uses DTensor.from_local, which is slower"):
        return DTensor.from_local(local.detach(), mesh, placements, shape=shape, stride=stride)
    spec_class, meta_class = map(find, names)
    spec = spec_class(mesh, tuple(placements), meta_class(shape, stride, local.dtype))
    return DTensor(local.detach(), spec, requires_grad=False)


def has_accumulation_hook(parameter: Tensor, hook: object) -> bool:
    """For a hook that may run twice."""
    if not has("torch.Tensor._post_accumulate_grad_hooks", otherwise="adds a hook at every set_layout"):
        return False
    return hook in (parameter._post_accumulate_grad_hooks or {}).values()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor (itself, without the autograd node of `to_local`), or a plain tensor."""
    if not is_dtensor(tensor):
        return tensor
    local: Tensor | None = getattr(tensor, "_local_tensor", None)
    if local is None:
        has("_local_tensor", of=tensor, otherwise="uses to_local(), which is slower")
        with torch.no_grad():
            local = tensor.to_local()
    if type(local) is not Tensor and hasattr(local, "trigger_wait"):
        finished: Tensor = local.trigger_wait()  # the result of a collective that may still be running
        return finished
    return local


def local_tensors(tensors: list[Tensor]) -> list[Tensor]:
    plain = set(map(type, tensors)) <= {Tensor, nn.Parameter}
    return tensors if plain else list(map(local_tensor, tensors))


def sharded_dimension(placement: Any) -> int | None:
    """The dimension that a DTensor placement cuts, if it is a shard or a strided shard."""
    from torch.distributed.tensor.placement_types import Shard

    is_shard = isinstance(placement, Shard) or hasattr(placement, "split_factor")  # a strided one is no Shard
    return int(placement.dim) if is_shard else None


def write_count(tensor: Tensor) -> int:
    """Grows with every in-place operation on the tensor or its views, except through `.data` or NumPy.

    Buffers and optimizers require its private name when they are built.
    """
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
    require(f"{_C10D}._new_process_group_helper", f"{_C10D}._world.pg_group_ranks", to="make process groups")
    world: Any = dist.group.WORLD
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
            timeout=timeout or dist.default_pg_timeout,
            group_desc="gradkit",
        )[0]
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def default_store() -> Any:
    """A `dist.Store`, whose type lacks half of its methods."""
    if has(f"{_C10D}._get_default_store", otherwise="uses the store of the world's group"):
        return c10d._get_default_store()
    return cast("Any", dist.group.WORLD).get_group_store()


# What `all_groups` and `launch_counter` use. Their callers ask for it, since they differ in what they lose.
COUNTS_LAUNCHES = (
    f"{_C10D}._world.pg_map",
    "torch.distributed.ProcessGroup._get_backend",
    "torch._C._distributed_c10d.Backend._get_sequence_number_for_group",
)


def all_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def launch_counter(group: dist.ProcessGroup, device: torch.device) -> Callable[[], int]:
    """Gives the number of collectives that this rank has launched on the group so far."""
    backend: Any = group._get_backend(device)
    return cast("Callable[[], int]", backend._get_sequence_number_for_group)


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait. If the condition is false, the device refuses all later work."""
    if has(
        "torch._assert_async",
        otherwise="waits for the device at each check, and cannot capture one in a CUDA graph",
    ):
        torch._assert_async(condition, message)
    elif not condition:
        raise StateError(message)


_BY_WORLD = weakref.WeakKeyDictionary[Any, dict[Any, Any]]()


class _NoGroups(list[dist.ProcessGroup]):
    def __init__(self) -> None:
        self.cache: dict[Any, Any] = {}


def cache_of_this_world() -> dict[Any, Any]:
    """A dictionary that `destroy_process_group()` drops, because it lies among torch's tags of groups.

    The default group itself is no guide: DDP, device meshes and DTensor's caches hold on to it.
    """
    if not has(f"{_C10D}._world.tags_to_pg", otherwise="may keep its groups after destroy_process_group()"):
        return _BY_WORLD.setdefault(dist.group.WORLD, {})
    tags: dict[str, Any] = c10d._world.tags_to_pg
    if "gradkit" not in tags:
        tags["gradkit"] = _NoGroups()
    cache: dict[Any, Any] = tags["gradkit"].cache
    return cache


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    names = (
        "torch.distributed.ProcessGroup._get_backend",
        "torch.distributed.ProcessGroup._device_types",
        "torch._C._distributed_c10d.Backend.Options._timeout",
    )
    if not has(*names, otherwise="gives its own process groups torch's default timeout"):
        return None
    options: list[Any] = [getattr(group._get_backend(kind), "options", None) for kind in group._device_types]
    return next((option._timeout for option in options if hasattr(option, "_timeout")), None)


_SEES_PROFILER = has(
    "torch.autograd.profiler._is_profiler_enabled", otherwise="marks its ranges even without a profiler"
)


def is_profiling() -> bool:
    return not _SEES_PROFILER or torch.autograd.profiler._is_profiler_enabled
