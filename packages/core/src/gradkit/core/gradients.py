"""Finding a parameter's gradient, wherever it is kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradkit.core.blame import blamed, warn_caller
from gradkit.core.layout import Layout, layout_of, layout_of_values
from gradkit.core.torch_private import local_tensor
from gradkit.kernels.internal import FLOATS_AND_COMPLEX, ArgumentError, DtypeError

Parameters = torch.nn.Module | Tensor | Iterable[Tensor | None]

_HOLDER = "_gradkit_holder"


class Gradient(NamedTuple):
    """This rank's part of a gradient, or of any tensor to be measured."""

    owner: Tensor  # the parameter
    local: Tensor | None  # a plain tensor, or None if there is no gradient
    layout: Layout
    start: int | None = None  # if set, `local` is a flat run of the owner's memory that starts here


class KeptSquares(NamedTuple):
    """A sum of squares that a reduction left behind, and the gradients that it stands for."""

    squares: Tensor
    gradients: Sequence[Gradient]


class GradientStore(Protocol):
    """What norms and clipping need of gradient buffers, which they cannot import."""

    def finish(self) -> None:
        """Completes the reduction."""

    def gradient(self, parameter: Tensor) -> Gradient:
        """The finished gradient."""

    def kept_squares(self, gradients: Sequence[Gradient]) -> Iterable[KeptSquares]:
        """The sums that still hold, and that cover none but these gradients."""


@dataclass
class _Holder:
    store: GradientStore | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled or copied parameter is not in the buffers


def set_store(parameter: Tensor, store: GradientStore | None) -> None:
    """Records where the parameter's gradient is kept. The store then lives as long as the parameter."""
    if store is None:
        vars(parameter).pop(_HOLDER, None)
    else:
        setattr(parameter, _HOLDER, _Holder(store))


def store_of(parameter: Tensor) -> GradientStore | None:
    holder: _Holder | None = parameter.__dict__.get(_HOLDER)
    return None if holder is None else holder.store


def distinct_tensors(parameters: Parameters) -> list[Tensor]:
    """A module's parameters, one tensor, or the tensors of an iterable: each once, and without Nones."""
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, torch.nn.Module):
        return list(parameters.parameters())
    listed = list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warn_caller(
            "Got an empty generator. If it was used before, it is exhausted: pass a list or the module."
        )
    for kind in set(map(type, listed)):
        if not issubclass(kind, Tensor | None):
            raise DtypeError(
                f"Expected tensors, but found a {kind.__name__}. Pass a module or its parameters."
            )
    return list({id(tensor): tensor for tensor in listed if tensor is not None}.values())


def stores_of(parameters: Iterable[Tensor]) -> list[GradientStore]:
    """The buffers that hold these parameters, in order of first appearance."""
    stores = [store_of(parameter) for parameter in parameters if _HOLDER in parameter.__dict__]
    return list({id(store): store for store in stores if store is not None}.values())


def finished_gradients(parameters: Sequence[Tensor]) -> list[Gradient]:
    """Each parameter's gradient, after finishing the buffers that hold any of them."""
    for store in stores_of(parameters):
        store.finish()
    return _each(gradient_of, parameters)


def gradient_of(parameter: Tensor) -> Gradient:
    """The gradient in the parameter's finished buffers, else `main_grad`, else `grad`."""
    if _HOLDER in parameter.__dict__ and (store := store_of(parameter)) is not None:
        return store.gradient(parameter)
    grad = getattr(parameter, "main_grad", None)
    if grad is None:
        grad = parameter.grad
    if grad is None:
        return Gradient(parameter, None, layout_of(parameter))
    # The class's own constructor is Python code, and would be a fifth of this function's time.
    return tuple.__new__(Gradient, (parameter, local_tensor(grad), layout_of(grad, parameter), None))


def as_gradient(tensor: Tensor) -> Gradient:
    """A tensor that is to be measured itself."""
    return Gradient(tensor, local_tensor(tensor), layout_of_values(tensor))


def as_gradients(tensors: Sequence[Tensor]) -> list[Gradient]:
    return _each(as_gradient, tensors)


def check_floating(gradients: Sequence[Gradient]) -> set[torch.dtype]:
    """Returns the dtypes that it saw: that of each gradient, or of its parameter if there is none."""
    dtypes = {(g.owner if g.local is None else g.local).dtype for g in gradients}
    for index, (owner, local, _, _) in enumerate(() if dtypes <= FLOATS_AND_COMPLEX else gradients):
        if local is not None and local.dtype not in FLOATS_AND_COMPLEX:
            advice = "Leave it out, or convert it to a floating-point type of 16 bits or more."
            raise blamed(DtypeError(f"The values are {local.dtype}. {advice}"), index, owner)
    return dtypes


def _each(find: Callable[[Tensor], Gradient], tensors: Sequence[Tensor]) -> list[Gradient]:
    found: list[Gradient] = []
    try:
        for tensor in tensors:
            found.append(find(tensor))
    except ArgumentError as error:
        raise blamed(error, len(found), tensors[len(found)]) from None
    return found
