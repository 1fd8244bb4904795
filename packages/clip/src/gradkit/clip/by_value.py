"""Clipping each element."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.clip.scaling import checked_limit
from gradkit.clip.torch_private import clamp_each_, stored_values
from gradkit.core.gradients import Gradient, Parameters, check_floating, distinct_tensors, finished_gradients
from gradkit.core.partial_sums import sum_copies
from gradkit.core.torch_private import local_tensor
from gradkit.kernels.errors import DtypeError


@torch.no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps each element of the gradients to `[-clip_value, clip_value]`.

    It is the sum of a partial gradient that is clamped. The first rank then holds it, and the others zeros.
    """
    bound = checked_limit("clip_value", clip_value)
    gradients = finished_gradients(distinct_tensors(parameters))
    check_real(gradients)
    summed = sum_copies(gradients, find_missing=True)
    clamp_([gradient.local for gradient in summed if gradient.local is not None], bound)
    for original, total in zip(gradients, summed, strict=True):
        if original.layout.partial and total.local is not None:
            _store_as_partial(original, total.local)


def check_real(gradients: Sequence[Gradient]) -> None:
    check_floating(gradients)
    if any(gradient.owner.is_complex() for gradient in gradients):
        raise DtypeError("Complex gradients have no order to clamp by. Clip them by norm instead.")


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
    if local is None or local.layout is not torch.strided:
        owner.grad = torch.zeros_like(owner)
        local = local_tensor(owner.grad)
    if layout.partial.index == 0:
        local.copy_(total.div_(layout.partial_scale))
    else:
        local.zero_()
