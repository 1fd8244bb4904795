"""CUDA graphs, which replay the device's work and none of the host's."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import check_whole_step_captured, is_capturing, local_tensor, streams_of
from gradkit.kernels.internal import never_traced


def refuse_capture(device: torch.device, reason: str) -> None:
    if is_capturing(device):
        raise StateError(f"This step cannot be captured in a CUDA graph. {reason}")


class BackwardWatch:
    """Whether the backward of parameters without buffers went into a graph. The step consumes `.grad`, so a
    replay of either alone would write to, or read from, a tensor that the other no longer has.

    A hook costs Python in every backward, so only the first and the last parameter have one.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._captured: dict[torch.device, bool] = {}
        for parameter in trained[:1] + trained[1:][-1:]:
            if streams_of(local_tensor(parameter).device) is not None:
                handle = parameter.register_post_accumulate_grad_hook(_noting_in(self._captured))
                weakref.finalize(self, handle.remove)

    def check(self) -> None:
        while self._captured:
            device, was_captured = self._captured.popitem()
            check_whole_step_captured(was_captured, device)


def _noting_in(captured: dict[torch.device, bool]) -> Callable[[Tensor], None]:
    def note(parameter: Tensor) -> None:
        device = local_tensor(parameter).device
        captured[device] = is_capturing(device)

    return never_traced(note)
