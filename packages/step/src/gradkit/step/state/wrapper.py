"""What the tensor subclasses of a state dict have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

COPIES = frozenset(
    {Tensor.__deepcopy__, Tensor.clone, Tensor.contiguous, Tensor.cpu, Tensor.cuda, Tensor.detach}
    | {Tensor.pin_memory, Tensor.to, torch.clone, torch.empty_like, torch.zeros_like}
)


class Wrapper(Tensor):
    """It has no memory of its own, and its `__torch_function__` passes each operation on to what it wraps.

    torch's stagers copy such a tensor through its own operations and attributes. Any other becomes a plain
    tensor of its `size()`, which would be saved as something that it is not.
    """

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions that ask no `__torch_function__`, such as `torch.tensor`."""
        return cls.__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        return 0  # torch 2.13's stagers ask this, and later ones the storage


def call_unwrapped(
    func: Callable[..., Any], args: Any, kwargs: Any, kind: type, unwrap: Callable[[Any], Tensor]
) -> Any:
    """For a `__torch_function__`: calls `func` with each tensor of that class unwrapped, also in lists."""

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        return unwrap(value) if isinstance(value, kind) else value

    return func(*plain(args), **{key: plain(value) for key, value in (kwargs or {}).items()})
