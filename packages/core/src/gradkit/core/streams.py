"""The one way to an accelerator's streams, and through them to its events."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.internal import StateError, is_capturing


class Streams:
    """Those of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def current(self) -> Any:
        return torch.get_device_module(self._device).current_stream(self._device)

    def create(self) -> Any:
        """A side stream, whose work goes ahead of the model's."""
        return torch.get_device_module(self._device).Stream(self._device, priority=-1)

    def use(self, stream: Any) -> Any:
        """A context in which `stream` is the current one."""
        return torch.get_device_module(self._device).stream(stream)

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def future(self) -> torch.futures.Future[Tensor]:
        """Setting its result records an event on the current stream, for which its consumer waits."""
        return torch.futures.Future(devices=[self._device])


# The device types that differ from torch's accelerators. A test can enter a simulated one.
BY_DEVICE_TYPE: dict[str, Callable[[torch.device], Streams] | None] = {"cpu": None, "meta": None}


def streams_of(device: torch.device) -> Streams | None:
    """None for a device that has no streams."""
    kind = BY_DEVICE_TYPE.get(device.type, Streams)
    return kind(device) if kind else None


def check_whole_step_captured(was_captured: bool) -> None:
    """A replay does not run the Python that tells the rest of a step about its gradients."""
    if was_captured != is_capturing():
        raise StateError(
            "Only a part of this step is in a CUDA graph, so the other part would not see its replays. "
            "Capture all backward passes together with optimizer.step(), or with buffers.zero()."
        )
