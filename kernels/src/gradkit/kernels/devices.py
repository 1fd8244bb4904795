"""Which devices gradkit can run on, and whether a GPU's work is going into a CUDA graph."""

import functools

import torch

from gradkit.kernels.errors import ArgumentError, StateError

_KNOWN_TO_WORK = frozenset({"cpu", "cuda", "meta"})


def check_device(device: torch.device) -> None:
    """Norms are merged in fp64, and collectives run on side streams."""
    if device.type not in _KNOWN_TO_WORK and (lacking := _lacking_on(device.type)):
        raise ArgumentError(
            f"gradkit cannot run on {device.type} tensors, since that device has no {lacking}. Move the "
            "model to the CPU or a CUDA GPU, or use torch's own clip and optimizer on this one."
        )


@functools.cache
def _lacking_on(device_type: str) -> str | None:
    if device_type == "mps":
        return "float64 and no streams"
    if not hasattr(getattr(torch, device_type, None), "Stream"):
        return "streams"
    try:
        torch.ones(1, dtype=torch.float64, device=device_type).sqrt()
    except (AssertionError, RuntimeError, TypeError) as error:
        return f"float64 ({str(error).strip().splitlines()[0]})"
    return None


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(reason: str) -> None:
    """A graph's replays repeat the device's work, and none of the host's."""
    if is_capturing():
        raise StateError(f"This cannot be captured in a CUDA graph. {reason}")
