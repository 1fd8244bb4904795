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
    if isinstance(amount, float) and not all(tensor.is_cpu for tensor in tensors):
        torch._foreach_add_(list(tensors), amount)
    else:
        # Passed bare, a tensor can be read by the host, and on a CPU a number is wrapped anew for each.
        amount = torch.as_tensor(amount, dtype=tensors[0].dtype, device=tensors[0].device)
        torch._foreach_add_(list(tensors), [amount] * len(tensors))
