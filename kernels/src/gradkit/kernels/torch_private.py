"""The private names of torch that this package uses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def holds_own_elements(kind: type[Tensor]) -> bool:
    """False for wrappers such as DTensor, whose address says nothing about their values."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or issubclass(kind, FakeTensor)


def add_to_each_(tensors: Sequence[Tensor], amount: Tensor | float) -> None:
    if isinstance(amount, Tensor):
        # Passed bare, a tensor can be taken for a number and read by the host.
        torch._foreach_add_(list(tensors), [amount] * len(tensors))
    else:
        torch._foreach_add_(list(tensors), amount)
