"""What happens when a release of torch lacks one of the private names that gradkit uses.

Each package's `torch_private.py` asks here before it relies on one: `has` where there is another way to the
same answer, and `require` where there is none. A name is spelled from "torch." on, or is an attribute `of`
some object.
"""

import functools
import warnings
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from gradkit.kernels.errors import GradkitError

_WAY_OUT = "Upgrade gradkit, or go back to a torch that it is tested with: pip install 'torch<2.17'."
_GONE = object()
_said: set[str] = set()


def find(name: str) -> Any:
    """None if it is gone, so that a module can be imported before `require` refuses to use it."""
    return None if (found := _look_up(name)) is _GONE else found


def has(*names: str, of: object = None, otherwise: str) -> bool:
    """Warns once for each that is gone. `otherwise` says what gradkit then does."""
    gone = _gone_among(names, of)
    if new := [name for name in gone if name not in _said]:
        _said.update(new)
        warnings.warn(f"{_lacks(new)}, so gradkit {otherwise}. {_WAY_OUT}", stacklevel=2)
    return not gone


def require(*names: str, of: object = None, to: str) -> None:
    """Call it at set-up, or at least before anything is changed."""
    if gone := _gone_among(names, of):
        # Of no narrower class, which callers catch to try another way.
        raise GradkitError(f"{_lacks(gone)}, which gradkit needs to {to}. {_WAY_OUT}")


def _gone_among(names: Sequence[str], owner: object) -> list[str]:
    if owner is None:
        return [name for name in names if _look_up(name) is _GONE]
    label = getattr(owner, "__name__", type(owner).__name__)
    return [f"{label}.{name}" for name in names if not hasattr(owner, name)]


@functools.cache
def _look_up(name: str) -> object:
    try:
        return attrgetter(name.removeprefix("torch."))(torch)
    except AttributeError:
        return _GONE


def _lacks(names: Sequence[str]) -> str:
    return f"torch {torch.__version__} has no {' or '.join(names)}"
