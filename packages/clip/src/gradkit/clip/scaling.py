"""The clip factor: finding it, applying it, and telling the step and the buffers of it."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip.writing import distinct_locals
from gradkit.core import ArgumentError
from gradkit.core.internal import Gradient, PlainGradients, stores_of
from gradkit.kernels.internal import Column, refuse_capture


def checked_limit(name: str, limit: float) -> float:
    if isinstance(limit, Tensor):
        refuse_capture(f"A replay would keep the value that {name} has now. Pass a number.")
    limit = float(limit)
    if not limit >= 0:
        raise ArgumentError(f"{name} must be 0 or more, not {limit}. Pass inf to clip nothing.")
    return limit


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    """`min(1, max_norm / (norm + 1e-6))` in fp64, on the norm's device."""
    return torch.div(max_norm, norm.double() + 1e-6).clamp_(max=1.0)


def scale_gradients_(gradients: Sequence[Gradient], factor: Tensor) -> None:
    scale_locals_(distinct_locals(gradients), factor)


def scale_locals_(tensors: Column, factor: Tensor) -> None:
    # A factor on the CPU reaches any device as a plain number, without a copy.
    if factor.is_cpu or tensors.distinct_devices == {factor.device}:
        kernels.scale_(tensors, factor)
        return
    for device in tensors.distinct_devices:
        kernels.scale_([tensor for tensor in tensors if tensor.device == device], factor.to(device))


class ClipDetector:
    """Tells a step of any clipping function that was called on its parameters, which it keeps alive."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.ids = frozenset(map(id, parameters))
        self.has_seen = self.has_seen_clamp = False
        _detectors.add(self)


_detectors = weakref.WeakSet[ClipDetector]()


def end_clip_(gradients: Sequence[Gradient], factor: Tensor | None = None, *, clamps: bool = False) -> None:
    """Tells the step and the buffers of the clip, and of its factor if it has just one."""
    for detector in _detectors:
        if any(id(gradient.owner) in detector.ids for gradient in gradients):
            detector.has_seen = True
            detector.has_seen_clamp |= clamps
    if not isinstance(gradients, PlainGradients):
        for store in stores_of(gradient.owner for gradient in gradients):
            store.end_clip(factor)
