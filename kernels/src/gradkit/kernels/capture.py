"""Whether work is going into a CUDA graph, whose replays repeat the device's work and none of the host's."""

import torch

from gradkit.kernels.errors import StateError


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(reason: str) -> None:
    if is_capturing():
        raise StateError(f"This cannot be captured in a CUDA graph. {reason}")
