"""Finding a parameter's gradient, wherever it is kept."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradkit.core.layout import Layout, layout_of
from gradkit.core.torch_private import local_tensor
from gradkit.kernels.errors import DtypeError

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
    holder: _Holder | None = vars(parameter).get(_HOLDER)
    return holder and holder.store


def distinct_tensors(parameters: Parameters) -> list[Tensor]:
    """A module's parameters, one tensor, or the tensors of an iterable: each once, and without Nones."""
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, torch.nn.Module):
        return list(parameters.parameters())
    listed = list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warnings.warn(
            "Got an empty generator. If it was used before, it is exhausted: pass a list or the module.",
            stacklevel=3,
        )
    for item in listed:
        if item is not None and not isinstance(item, Tensor):
            raise DtypeError(
                f"Expected tensors, but found a {type(item).__name__}. Pass a module or its parameters."
            )
    return list({id(tensor): tensor for tensor in listed if tensor is not None}.values())


def stores_of(parameters: Iterable[Tensor]) -> list[GradientStore]:
    """The buffers that hold these parameters, in order of first appearance."""
    return list({id(store): store for store in map(store_of, parameters) if store is not None}.values())


def finished_gradients(parameters: Sequence[Tensor]) -> list[Gradient]:
    """Each parameter's gradient, after finishing the buffers that hold any of them."""
    for store in stores_of(parameters):
        store.finish()
    return list(map(gradient_of, parameters))


def gradient_of(parameter: Tensor) -> Gradient:
    """The gradient in the parameter's finished buffers, else `main_grad`, else `grad`."""
    store = store_of(parameter)
    if store is not None:
        return store.gradient(parameter)
    grad = getattr(parameter, "main_grad", None)
    if grad is None:
        grad = parameter.grad
    if grad is None:
        return Gradient(parameter, None, layout_of(parameter))
    return Gradient(parameter, local_tensor(grad), layout_of(grad, parameter))


def as_gradient(tensor: Tensor) -> Gradient:
    """A tensor that is to be measured itself."""
    return Gradient(tensor, local_tensor(tensor), layout_of(tensor))


def check_floating(gradients: Sequence[Gradient]) -> None:
    for index, local in enumerate(gradient.local for gradient in gradients):
        if local is not None and not (local.is_floating_point() or local.is_complex()):
            raise DtypeError(
                f"Tensor {index}, of shape {tuple(local.shape)}, is {local.dtype}. "
                "Leave it out, or convert it to a floating-point type."
            )
