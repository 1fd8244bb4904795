"""Parameters that have no gradient on this rank, and may have one on another.

Whether their `.grad` is None is known only once the other ranks have finished their backward. So that only a
script that asks waits for that, such a parameter has a subclass of its own class until then.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gradkit.grad_buffers.torch_private import plain_functions_of
from gradkit.kernels.internal import never_traced

_deciders: "dict[int, weakref.WeakMethod[Callable[[], None]]]" = {}  # by the id of a parameter


class Undecided:
    def __init__(self, decide: Callable[[], None]) -> None:
        """`decide` is a method, and must call `release`."""
        self._decide = weakref.WeakMethod(decide)
        self._watched: list[Tensor] = []

    def watch(self, parameters: Iterable[Tensor]) -> None:
        self.release()
        self._watched = list(parameters)
        for parameter in self._watched:
            _deciders[id(parameter)] = self._decide
            parameter.__class__ = _asking(type(parameter))

    def release(self) -> None:
        while self._watched:
            parameter = self._watched.pop()
            parameter.__class__ = type(parameter).__bases__[0]
            del _deciders[id(parameter)]

    __del__ = release


@never_traced
def _get(parameter: Tensor) -> Tensor | None:
    decide = _deciders[id(parameter)]()
    assert decide is not None
    decide()
    return parameter.grad


@never_traced
def _set(parameter: Tensor, grad: Tensor | None) -> None:
    _get(parameter)
    parameter.grad = grad


@functools.cache
def _asking(kind: type) -> type:
    def make(_: type, *args: Any, **kwargs: Any) -> Any:
        return kind(*args, **kwargs)  # a copy, made as `type(parameter)(...)`, waits for nobody

    members = {"__slots__": (), "__new__": make, "grad": property(_get, _set), **plain_functions_of(kind)}
    subclass: type = type(kind)(kind.__name__, (kind,), members)
    return subclass
