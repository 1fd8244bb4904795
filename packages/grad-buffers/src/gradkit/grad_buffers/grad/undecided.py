"""Parameters that have no gradient on this rank, and may have one on another.

Whether their `.grad` is None is known only once the other ranks have finished their backward. So that only a
script that asks waits for that, such a parameter has a subclass of its own class until then.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradkit.grad_buffers.layout.weak import WeakList
from gradkit.grad_buffers.torch_private import plain_functions_of
from gradkit.grad_buffers.weights.forward_overlap import trip
from gradkit.kernels.internal import never_traced

_deciders = WeakIdKeyDictionary()  # by parameter


class Undecided:
    def __init__(self, decide: Callable[[], None]) -> None:
        """`decide` is a method, and must call `release`."""
        self._decide = weakref.WeakMethod(decide)
        self._watched = WeakList[Tensor](())

    def watch(self, parameters: Iterable[Tensor]) -> None:
        self.release()
        self._watched = WeakList(parameters)
        watched = self._watched.alive()
        if watched:
            trip(watched)  # a weight that is being gathered has a subclass too, and the two cannot nest
        for parameter in watched:
            _deciders[parameter] = self._decide
            parameter.__class__ = _asking(type(parameter))

    def release(self) -> None:
        watched, self._watched = self._watched.alive(), WeakList(())
        for parameter in watched:
            parameter.__class__ = type(parameter).__bases__[0]
            del _deciders[parameter]


@never_traced
def _get(parameter: Tensor) -> Tensor | None:
    decide = _deciders[parameter]()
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
