"""CUDA graphs, which replay the device's work and none of the host's."""

import torch

from gradkit.core import StateError


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, reason: str) -> None:
    if is_capturing(device):
        raise StateError(f"This step cannot be captured in a CUDA graph. {reason}")
