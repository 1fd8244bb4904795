"""The private names of torch that this package uses."""

import torch
from torch import Tensor


def stored_values(tensor: Tensor) -> Tensor:
    """The dense values that a tensor stores. An uncoalesced sparse one offers them under no public name."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def clamp_each_(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


def stored_indices(tensor: Tensor) -> Tensor:
    return tensor._indices()
