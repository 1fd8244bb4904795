"""Gradients and state of DTensor parameters, which need not be placed as the parameter is."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradkit.core.torch_private import dtensor_over, is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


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
    wide = _on_mesh_device(gradient, torch.promote_types(gradient.dtype, torch.float32))
    return wide.redistribute(placements=parameter.placements).to(gradient.device)


def wrapped_like(parameter: Tensor, local: Tensor) -> Tensor:
    """A local tensor as a DTensor placed like `parameter`, if that is one. It stays where it is in memory."""
    if not is_dtensor(parameter):
        return local
    return dtensor_over(
        local, parameter.device_mesh, parameter.placements, parameter.shape, parameter.stride()
    )


def whole_tensor(tensor: Tensor) -> Tensor:
    """All of a DTensor, on the device of its mesh, or a plain tensor as it is."""
    return _on_mesh_device(tensor).full_tensor() if is_dtensor(tensor) else tensor


def _on_mesh_device(tensor: "DTensor", dtype: torch.dtype | None = None) -> "DTensor":
    """The mesh's back end may not carry a tensor that is offloaded to the CPU."""
    kind = torch.device(tensor.device_mesh.device_type).type
    moved = tensor.to(tensor.device if tensor.is_meta or tensor.device.type == kind else kind, dtype)
    assert is_dtensor(moved)
    return moved
