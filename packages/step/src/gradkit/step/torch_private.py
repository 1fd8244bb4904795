"""The private names of torch that this package uses."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """Keeps torch.compile out, without importing it as `torch.compiler.disable` does."""
    return cast(F, torch._disable_dynamo(function))
