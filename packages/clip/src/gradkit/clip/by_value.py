"""Clipping each element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.clip.scaling import checked_limit, end_clip_
from gradkit.clip.torch_private import clamp_each_, stored_values
from gradkit.clip.writing import parameters_to_clip, writable_locals
from gradkit.core import DtypeError
from gradkit.core.internal import (
    Gradient,
    Parameters,
    attach_layout,
    blamed,
    check_floating,
    finished_gradients,
    is_dtensor,
    local_tensor,
    names_blamed_parameters,
    sum_copies,
    wrapped_like,
)
from gradkit.kernels.internal import untraced


@untraced
@names_blamed_parameters
@torch.no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps each element of the gradients to `[-clip_value, clip_value]`.

    It is the sum of a partial gradient that is clamped. The gradient stays partial, with that sum.
    """
    bound = checked_limit("clip_value", clip_value)
    gradients = finished_gradients(parameters_to_clip(parameters))
    check_real(gradients)
    writable_locals(gradients)
    summed = sum_copies(gradients, find_missing=True)
    clamp_([gradient.local for gradient in summed if gradient.local is not None], bound)
    end_clip_(gradients, clamps=True)
    for original, total in zip(gradients, summed, strict=True):
        if original.layout.partial and total.local is not None:
            _store_as_partial(original, total.local)


def check_real(gradients: Sequence[Gradient]) -> None:
    check_floating(gradients)
    for index, gradient in enumerate(gradients):
        if gradient.owner.is_complex():
            error = DtypeError("Complex gradients have no order to clamp by. Clip them by norm instead.")
            raise blamed(error, index, gradient.owner)


def clamp_(tensors: Sequence[Tensor], bound: float) -> None:
    dense = []
    for tensor in tensors:
        if tensor.is_sparse and not tensor.is_coalesced():
            wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).coalesce()
            wide.values().clamp_(-bound, bound)  # entries with one index are one element
            tensor.copy_(wide)
        elif bound > torch.finfo(tensor.dtype).max:
            continue  # torch refuses a bound that the dtype cannot hold, and no finite value is past it
        elif tensor.is_cpu or tensor.layout is not torch.strided:
            stored_values(tensor).clamp_(-bound, bound)  # one pass, where launches cost little
        else:
            dense.append(tensor)
    if dense:
        clamp_each_(dense, bound)


def _store_as_partial(gradient: Gradient, total: Tensor) -> None:
    owner, local, layout, _ = gradient
    assert layout.partial is not None
    if local is None:
        owner.grad = _new_gradient(gradient)
        local = local_tensor(owner.grad)
    if not math.isclose(layout.partial_scale * layout.partial.size, 1):  # a mean is that of equal parts
        total = total.div_(layout.partial_scale) if layout.partial.index == 0 else total.zero_()
    local.copy_(total.to_sparse(local.sparse_dim()) if local.is_sparse else total)


def _new_gradient(missing: Gradient) -> Tensor:
    owner = missing.owner
    grad = torch.empty_like(local_tensor(owner), dtype=owner.grad_dtype)
    if is_dtensor(owner):
        return wrapped_like(owner, grad)
    attach_layout(grad, missing.layout)
    return grad
