"""Gradients and state of DTensor parameters, which need not be placed as the parameter is."""

import torch
from torch import Tensor

from gradkit.core.torch_private import is_dtensor


def placed_like(parameter: Tensor, gradient: Tensor, *, keep_partial: bool = False) -> Tensor:
    """The gradient with the parameter's placements, summed in fp32 or wider where it was partial.

    With `keep_partial`, a partial gradient of a replicated parameter is left for the caller to sum.
    """
    if not (is_dtensor(parameter) and is_dtensor(gradient)):
        return gradient
    pairs = zip(parameter.placements, gradient.placements, strict=True)
    if all(
        ours == theirs or (keep_partial and ours.is_replicate() and theirs.is_partial())
        for ours, theirs in pairs
    ):
        return gradient
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    assert is_dtensor(wide)
    return wide.redistribute(placements=parameter.placements)


def wrapped_like(parameter: Tensor, local: Tensor) -> Tensor:
    """A local tensor as a DTensor placed like `parameter`, if that is one."""
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())
