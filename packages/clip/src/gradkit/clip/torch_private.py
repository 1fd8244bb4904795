"""The private names of torch that this package uses."""

import torch
from torch import Tensor

from gradkit.kernels.internal import has, require


def stored_values(tensor: Tensor) -> Tensor:
    """The dense values that a tensor stores. An uncoalesced sparse one offers them under no public name."""
    if tensor.layout is torch.strided:
        return tensor
    if not tensor.is_sparse or tensor.is_coalesced():
        return tensor.detach().values()
    require(
        "torch.Tensor._values", "torch.Tensor._indices", to="clip a sparse gradient before its coalesce()"
    )
    return tensor._values()


def stored_indices(tensor: Tensor) -> Tensor:
    """Of a sparse tensor that `stored_values` has taken."""
    return tensor.indices() if tensor.is_coalesced() else tensor._indices()


def clamp_each_(tensors: list[Tensor], bound: float) -> None:
    if has("torch._foreach_clamp_min_", "torch._foreach_clamp_max_", otherwise="clamps one tensor at a time"):
        torch._foreach_clamp_min_(tensors, -bound)
        torch._foreach_clamp_max_(tensors, bound)
    else:
        for tensor in tensors:
            tensor.clamp_(-bound, bound)
