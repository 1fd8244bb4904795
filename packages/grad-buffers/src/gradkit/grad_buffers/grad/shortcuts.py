"""Operations on `.grad` that need no whole gradient: those of clips, GradScaler and pipeline schedules.

Each takes an operation's arguments, and returns what does it to some members, or None if it cannot.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradkit.grad_buffers.grad.contents import Contents
from gradkit.grad_buffers.torch_private import OPERATIONS
from gradkit.kernels.internal import FLOATS

if TYPE_CHECKING:
    from gradkit.grad_buffers.grad.grads import Grads

Places = dict["Grads", dict[int, int]]
Run = Callable[[Contents, list[int]], Sequence[Tensor] | None]  # a write gives None


class Shortcut(NamedTuple):
    prepare: Callable[..., Run | None]
    zeroes: bool = False


def _norms(
    grad: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Run | None:
    if dim is not None or keepdim or not (ord > 0 or ord == -math.inf):
        return None
    # In 16 bits, the norms would round a clip's factor by as much as 0.4%.
    dtype = dtype or torch.promote_types(grad.dtype, torch.float32)
    return lambda contents, numbers: contents.norms(numbers, float(ord)).to(dtype).unbind()


def _each_norm(grad: Tensor, ord: Any = 2, dtype: Any = None) -> Run | None:
    return _norms(grad, ord, dtype=dtype)


def _multiply(grad: Tensor, value: Any, inverted: bool = False) -> Run | None:
    if isinstance(value, complex) or (isinstance(value, Tensor) and (value.dim() or value.is_complex())):
        return None
    is_clip = isinstance(value, Tensor) and not inverted

    def run(contents: Contents, numbers: list[int]) -> None:
        contents.scale(numbers, contents.factors.own_copy(value, inverted), is_clip)

    return run


def _divide(grad: Tensor, value: Any) -> Run | None:
    return _multiply(grad, value, inverted=True)


def _clamp(grad: Tensor, min: Any = None, max: Any = None) -> Run | None:
    if min is None and max is None:
        return None
    return lambda contents, numbers: contents.clamp(numbers, min, max)


def _clamp_max(grad: Tensor, max: Any) -> Run | None:
    return _clamp(grad, max=max)


def _zero(grad: Tensor) -> Run:
    return lambda contents, numbers: contents.zero(numbers)


def _add(grad: Tensor, other: Any, alpha: float = 1) -> Run | None:
    is_alike = type(other) in (Tensor, torch.nn.Parameter) and other.dtype in FLOATS
    if not (is_alike and (other.shape, other.device) == (grad.shape, grad.device)):
        return None

    def run(contents: Contents, numbers: list[int]) -> None:
        wide = torch.promote_types(other.dtype, torch.float32)
        contents.add_shown(numbers[0], other.detach() if alpha == 1 else other.detach().to(wide) * alpha)

    return run if grad.is_as_parameter else None  # type: ignore[attr-defined]


def _subtract(grad: Tensor, other: Any, alpha: float = 1) -> Run | None:
    return _add(grad, other, -alpha)


def _unscale(grad: Tensor, found_inf: Tensor, inverse_scale: Tensor) -> Run:
    def run(contents: Contents, numbers: list[int]) -> None:
        found_inf.masked_fill_(contents.have_overflowed(numbers).to(found_inf.device), 1.0)
        contents.scale(numbers, contents.factors.own_copy(inverse_scale, False), is_clip=False)

    return run


_BY_NAME = {
    "norm": Shortcut(_norms),
    "each norm": Shortcut(_each_norm),
    "multiply": Shortcut(_multiply),
    "divide": Shortcut(_divide),
    "clamp": Shortcut(_clamp),
    "clamp max": Shortcut(_clamp_max),
    "zero": Shortcut(_zero, zeroes=True),
    "add": Shortcut(_add),
    "subtract": Shortcut(_subtract),
    "unscale": Shortcut(_unscale),
}
SHORTCUTS = {operation: _BY_NAME[name] for name, operations in OPERATIONS.items() for operation in operations}
