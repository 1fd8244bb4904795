"""Errors and warnings that point at the caller's own parameter or line."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ParamSpec, TypeVar

from torch import Tensor, nn

from gradkit.core.tensors.naming import named_parameters
from gradkit.kernels.internal import ArgumentError

P = ParamSpec("P")
T = TypeVar("T")

_BLAMED = "blamed"


def blamed(error: ArgumentError, index: int, tensor: Tensor) -> ArgumentError:
    """The error, now saying which of the caller's tensors it is about."""
    detail = f", of shape {tuple(tensor.shape)}: {error}"
    vars(error)[_BLAMED] = id(tensor), detail
    error.args = (f"Tensor {index}{detail}",)
    return error


def names_blamed_parameters(function: Callable[P, T]) -> Callable[P, T]:
    """Gives a blamed parameter its name, if its module is an argument. Until then, names cost nothing."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            blamed_id, detail = vars(error).pop(_BLAMED, (None, ""))
            for name, parameter in _parameters_among([*args, *kwargs.values()]):
                if id(parameter) == blamed_id:
                    error.args = (f"Parameter {name!r}{detail}",)
            raise

    return call


def warn_caller(message: str) -> None:
    """Warns at the first line outside gradkit and torch, since Python shows one warning a line."""
    frame, level = inspect.currentframe(), 1
    between = ("gradkit.", "torch.", "contextlib")
    while frame is not None and frame.f_globals.get("__name__", "").startswith(between):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _parameters_among(arguments: Iterable[object]) -> Iterator[tuple[str, Tensor]]:
    for argument in arguments:
        if isinstance(argument, nn.Module):
            yield from named_parameters(argument).items()
        elif isinstance(argument, Mapping):
            for group, member in argument.items():
                yield from ((f"{group}.{name}", found) for name, found in _parameters_among([member]))
