"""The private names of torch that this package uses: `_foreach` peers, a busy GPU and fake collectives."""

import importlib

import torch

from gradkit.core.internal import all_groups, launch_counter

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adamw_ = torch._fused_adamw_

_GPU_CYCLES_A_SECOND = 2e9  # an H100's highest clock. A slower one stays busy for longer.


def keep_gpu_busy(seconds: float) -> None:
    """Queues a kernel that only spins on the current stream, so that the host gets that far ahead."""
    torch.cuda._sleep(int(seconds * _GPU_CYCLES_A_SECOND))


def fake_collectives() -> str:
    """The name of a process group back end that moves nothing, so one process can play one rank of many."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    return "fake"


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold the bytes of a quantised tensor, or else the tensor itself."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else [tensor]


def collectives_so_far(device: torch.device) -> int:
    """Those that this rank has launched, on any group and from any thread."""
    groups = (group for group in all_groups() if device.type in {each.type for each in group._device_types})
    return sum(launch_counter(group, device)() for group in groups)
