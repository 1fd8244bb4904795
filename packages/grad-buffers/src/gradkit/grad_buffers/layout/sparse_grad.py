"""A sparse `.grad` that torch's clips take. They refuse a plain one, and it is like that in all else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkit.grad_buffers.torch_private import FOREACH_FUNCTIONS, take_foreach_way, without_subclass_functions
from gradkit.kernels.internal import untraced


class SparseGrad(Tensor):
    __slots__ = ()

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():  # so that results are plain
            if func in _ON_LISTS and args and not isinstance(args[-1] if args[1:] else None, list | tuple):
                return _on_list(func, *args, **(kwargs or {}))
            is_own = func in _OWN and args and type(args[0]) is cls
            return (_OWN[func] if is_own else func)(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


take_foreach_way(SparseGrad)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def merged(grad: Tensor) -> Tensor:
    """With one entry for each index, in fp32 or wider, since adding them up in 16 bits would round."""
    return grad.detach().to(wide_dtype(grad.dtype)).coalesce()


def _norm(grad: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dim is not None or keepdim:
        return torch.linalg.vector_norm(grad.to_dense(), ord, dim, keepdim, dtype=dtype)
    values = merged(grad).values().flatten()
    if len(values) < grad.numel() and not (ord > 0 and len(values)):  # then the other elements count too
        values = torch.cat([values, values.new_zeros(1)])
    return torch.linalg.vector_norm(values, ord, dtype=torch.float64).to(dtype or values.dtype)


def _clamp_(grad: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if (min is not None and min > 0) or (max is not None and max < 0):  # which changes every other row too
        return grad.copy_(grad.to_dense().clamp_(min, max).to_sparse(1))
    wide = merged(grad)
    wide.values().clamp_(min, max)
    return grad.copy_(wide)


def _on_list(func: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """The others go on together."""
    own = [_ON_LISTS[func](each, *args, **kwargs) for each in tensors if type(each) is SparseGrad]
    others = [each for each in tensors if type(each) is not SparseGrad]
    results = func(others, *args, **kwargs) if others else ()
    if func.__name__.endswith("_"):
        return tensors
    ours, theirs = iter(own), iter(results)
    return tuple(next(ours if type(each) is SparseGrad else theirs) for each in tensors)


_OWN: dict[Any, Callable[..., Any]] = {torch.linalg.vector_norm: _norm, Tensor.clamp_: _clamp_}
_BY_NAME: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "mul_": Tensor.mul_,
    "clamp_min_": _clamp_,
    "clamp_max_": lambda grad, max: _clamp_(grad, max=max),
}
_ON_LISTS = {function: _BY_NAME[name] for name, function in FOREACH_FUNCTIONS.items()}
