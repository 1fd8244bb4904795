"""The private names of torch that this package uses: `_foreach` peers, a busy GPU and fake collectives."""

import contextlib
import importlib

import torch

from gradkit.core.internal import COUNTS_LAUNCHES, all_groups, launch_counter
from gradkit.kernels.internal import find, require

_PEERS = (
    "torch._foreach_add_",
    "torch._foreach_copy_",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch._fused_adamw_",
)
foreach_add_, foreach_copy_, foreach_mul_, foreach_norm, fused_adamw_ = map(find, _PEERS)

_GPU_CYCLES_A_SECOND = 2e9  # an H100's highest clock. A slower one stays busy for longer.


def check_can_compare() -> None:
    """A loop in a peer's place would flatter gradkit."""
    counting = (*COUNTS_LAUNCHES, "torch.distributed.ProcessGroup._device_types")
    require(*_PEERS, *counting, "torch.cuda._sleep", to="measure itself beside torch")


def keep_gpu_busy(seconds: float) -> None:
    """Queues a kernel that only spins on the current stream, so that the host gets that far ahead."""
    torch.cuda._sleep(int(seconds * _GPU_CYCLES_A_SECOND))


def fake_collectives() -> str:
    """The name of a process group back end that moves nothing, so one process can play one rank of many."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    require("torch.testing._internal.distributed.fake_pg", to="play one rank of many")
    return "fake"


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold the bytes of a quantised tensor, or else the tensor itself."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else [tensor]


def collectives_so_far(device: torch.device) -> int:
    """Those that this rank has launched, on any group and from any thread."""
    groups = (group for group in all_groups() if device.type in {each.type for each in group._device_types})
    return sum(launch_counter(group, device)() for group in groups)
