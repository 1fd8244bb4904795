"""Turning a wrong result, or a crash in a user's code, into one line that names the arguments."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import GradkitError
from gradkit.tools.errors import CommandError, cause_of


class WrongResult(Exception):
    """Says what is wrong. `naming` adds the call."""


class FailedCheck(CommandError):
    def __init__(self, who: str, fault: str, call: str) -> None:
        super().__init__(f"{who} {fault}. The call: {call}. A wrong result is not timed.")
        self.fault = fault


@contextlib.contextmanager
def naming(who: str, call: str) -> Iterator[None]:
    """A crash stays as the cause, so that pytest shows its traceback."""
    try:
        yield
    except WrongResult as error:
        raise FailedCheck(who, f"is wrong: {error}", call) from None
    except CommandError:
        raise
    except GradkitError as error:  # its words are whole, and name the way out
        raise FailedCheck(who, f"was refused: {str(error).rstrip('.')}", call) from error
    except Exception as error:  # the user's own code runs here
        kind = type(error).__name__
        cause = cause_of(error).removeprefix(kind).strip()
        raise FailedCheck(who, f"raised {kind}: {cause}" if cause else f"raised {kind}", call) from error


def described(arguments: Mapping[str, Any]) -> str:
    """As in `x=bfloat16[7], alpha=0.5`."""
    return ", ".join(f"{name}={describe(value)}" for name, value in arguments.items())


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{describe(value.dtype)}{list(value.shape)}"
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else repr(value)
