"""The clip factor, and applying it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip.torch_private import stored_values
from gradkit.core.gradients import Gradient
from gradkit.kernels.errors import ArgumentError


def checked_limit(name: str, limit: float) -> float:
    limit = float(limit)
    if not limit >= 0:
        raise ArgumentError(f"{name} must be 0 or more, not {limit}. Pass inf to clip nothing.")
    return limit


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    """`min(1, max_norm / (norm + 1e-6))` in fp64, on the norm's device."""
    return torch.div(max_norm, norm.double() + 1e-6).clamp_(max=1.0)


def scale_gradients_(gradients: Iterable[Gradient], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for local in distinct_locals(gradients):
        by_device.setdefault(local.device, []).append(local)
    for device, tensors in by_device.items():
        kernels.scale_(tensors, factor.to(device))


def distinct_locals(gradients: Iterable[Gradient]) -> list[Tensor]:
    """The stored values, once each even where two parameters were given the same gradient tensor."""
    distinct: dict[object, Tensor] = {}
    for gradient in gradients:
        if gradient.local is not None:
            values = stored_values(gradient.local)
            has_address = type(values) is Tensor and not values.is_meta
            distinct[(values.data_ptr(), values.numel(), values.stride()) if has_address else id(values)] = (
                values
            )
    return list(distinct.values())
