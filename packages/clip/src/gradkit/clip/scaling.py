"""The clip factor, and applying it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip.torch_private import stored_values
from gradkit.core import ArgumentError
from gradkit.core.internal import Gradient, blamed, column_of
from gradkit.kernels.internal import FLOATS_AND_COMPLEX, check_writable, in_memory_order, tensor_list


def checked_limit(name: str, limit: float) -> float:
    limit = float(limit)
    if not limit >= 0:
        raise ArgumentError(f"{name} must be 0 or more, not {limit}. Pass inf to clip nothing.")
    return limit


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    """`min(1, max_norm / (norm + 1e-6))` in fp64, on the norm's device."""
    return torch.div(max_norm, norm.double() + 1e-6).clamp_(max=1.0)


def check_all_writable(gradients: Sequence[Gradient]) -> None:
    """For rules that write in several steps, so that none of them fails after the first."""
    for index, (owner, local, _, _) in enumerate(gradients):
        if local is not None and not (values := stored_values(local)).is_contiguous():
            try:
                check_writable("gradient", tensor_list("gradient", values, FLOATS_AND_COMPLEX))
            except ArgumentError as error:
                raise blamed(error, index, owner) from None


def scale_gradients_(gradients: Sequence[Gradient], factor: Tensor) -> None:
    tensors = distinct_locals(gradients)
    # A factor on the CPU reaches any device as a plain number, without a copy.
    if factor.is_cpu or (devices := {tensor.device for tensor in tensors}) == {factor.device}:
        kernels.scale_(tensors, factor)
        return
    check_all_writable(gradients)
    for device in devices:
        kernels.scale_([tensor for tensor in tensors if tensor.device == device], factor.to(device))


def distinct_locals(gradients: Sequence[Gradient]) -> list[Tensor]:
    """The stored values, once each even where two parameters were given the same gradient tensor."""
    column = column_of(gradients) or tensor_list(  # the kernel reuses what this reads
        "gradients", [stored_values(g.local) for g in gradients if g.local is not None], FLOATS_AND_COMPLEX
    )
    if len(set(column.addresses)) == len(column):
        return column
    return list({_memory_of(tensor): tensor for tensor in column}.values())


def _memory_of(tensor: Tensor) -> object:
    """A key that is equal for views of the same elements, whatever their shapes."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
        return id(tensor)
    (view,) = [tensor] if tensor.is_contiguous() else in_memory_order([tensor])
    gaps = None if view.is_contiguous() else (view.shape, view.stride())
    return tensor.device, tensor.data_ptr(), tensor.nbytes, gaps
