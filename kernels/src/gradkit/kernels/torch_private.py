"""The private names of torch that this package uses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def holds_own_elements(kind: type[Tensor]) -> bool:
    """False for wrappers such as DTensor, whose address says nothing about their values."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or issubclass(kind, FakeTensor)


def form_check(tensors: Sequence[Tensor]) -> Callable[[Sequence[object]], bool]:
    """Tells whether others have the classes, dtypes, devices, shapes and strides of these. It holds none.

    It takes a sixth of the time that reading those attributes does. One tensor listed twice fails it.
    """
    guards: Any = torch._C._dynamo.guards
    check, count = (
        guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        len(tensors),
    )
    return lambda others: len(others) == count and check(*others)
