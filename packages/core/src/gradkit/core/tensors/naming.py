"""The names of a model's parts, which wrapping it does not change, and errors that name a parameter."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ParamSpec, TypeVar

from torch import Tensor, nn

from gradkit.core.torch_private import WRAPPED_MODULE_NAMES
from gradkit.kernels.internal import ArgumentError

P = ParamSpec("P")
T = TypeVar("T")

_BLAMED = "blamed"


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module and its prefix ("" or "blocks.0."), without what DDP, compile and checkpointing add."""
    yield prefix, model
    for name, child in model.named_children():
        yield from named_modules(child, prefix if _is_wrapped(model, name) else f"{prefix}{name}.")


def unwrapped_key(model: nn.Module, key: str) -> str:
    """A key of the model's state dict, without the same."""
    kept, module = [], model
    for name in key.split("."):
        if not _is_wrapped(module, name):
            kept.append(name)
        module = getattr(module, name, module) if isinstance(module, nn.Module) else module
    return ".".join(kept)


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """As torch's, with the names of `named_modules`. A shared parameter has its first name."""
    first: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            first.setdefault(id(parameter), (prefix + name, parameter))
    return dict(first.values())


def _is_wrapped(parent: object, name: str) -> bool:
    is_parallel = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return name in WRAPPED_MODULE_NAMES or (is_parallel and name == "module")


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


def _parameters_among(arguments: Iterable[object]) -> Iterator[tuple[str, Tensor]]:
    for argument in arguments:
        if isinstance(argument, nn.Module):
            yield from named_parameters(argument).items()
        elif isinstance(argument, Mapping):
            for group, member in argument.items():
                yield from ((f"{group}.{name}", found) for name, found in _parameters_among([member]))
