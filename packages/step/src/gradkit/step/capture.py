"""CUDA graphs, which replay the device's work and none of the host's."""

import torch

from gradkit.core import StateError
from gradkit.core.internal import is_capturing


def refuse_capture(device: torch.device, reason: str) -> None:
    if is_capturing(device):
        raise StateError(f"This step cannot be captured in a CUDA graph. {reason}")
