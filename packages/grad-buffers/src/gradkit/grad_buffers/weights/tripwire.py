"""Making any torch operation on a weight wait until that weight has arrived.

While its gather is under way, a weight has a subclass of its own class, whose `__torch_function__` waits.
Waiting gives the class back, so a weight that has arrived costs nothing.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradkit.core.internal import DYNAMOS_FIRST_QUESTION, leaves_of, local_tensors, without_subclass_functions
from gradkit.grad_buffers.layout.weak import WeakList
from gradkit.kernels.internal import untraced

# What says nothing about the values. `zero_grad()` asks some of it of every weight, right after the step.
_ATTRIBUTES = ("grad", "requires_grad", "shape", "dtype", "device")
_NEEDS_NO_VALUES = frozenset(
    {Tensor.numel, Tensor.size, Tensor.dim}
    | {getattr(getattr(Tensor, name), access) for name in _ATTRIBUTES for access in ("__get__", "__set__")}
)

_armed: "weakref.WeakSet[Tripwire]" = weakref.WeakSet()


class Tripwire:
    """While armed, it calls `wait` before any use of some parameters. `wait` must disarm it, or raise."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait
        self._tensors = WeakList[Tensor](())
        self._classes: list[type] = []

    def arm(self, parameters: list[Tensor]) -> None:
        self.disarm()
        tensors = parameters
        if (locals_ := local_tensors(parameters)) is not parameters:
            # A DTensor hands out its local tensor without any torch operation.
            tensors = list({id(tensor): tensor for tensor in parameters + locals_}.values())
        self._tensors, self._classes = WeakList(tensors), list(map(type, tensors))
        _armed.add(self)
        for tensor, kind in zip(tensors, self._classes, strict=True):
            tensor.__class__ = _in_transit(kind)

    def disarm(self) -> None:
        if self._classes:
            for tensor, kind in zip(self._tensors.each(), self._classes, strict=True):
                if tensor is not None:
                    tensor.__class__ = kind
            self._tensors, self._classes = WeakList(()), []
            _armed.discard(self)

    def guards_any(self, identities: set[int]) -> bool:
        return not identities.isdisjoint(map(id, self._tensors.alive()))


class _InTransit:
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # a copy, made as `type(weight)(...)`, is not in transit

    @classmethod
    @untraced
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function not in _NEEDS_NO_VALUES and _trip(leaves_of((args, kwargs))):
            return function(*args, **(kwargs or {}))
        with without_subclass_functions():
            return function(*args, **(kwargs or {}))


def _trip(values: list[object]) -> bool:
    """Waits for the weights among the values, and says whether there were any."""
    used = set(map(id, values))
    tripped = [wire for wire in _armed if wire.guards_any(used)]
    for wire in tripped:
        wire.wait()
    return bool(tripped)


def _answer_dynamo(tensor: Tensor) -> Any:
    """Dynamo must compile for the weight's own class. It would break its graph at every use of this one."""
    _trip([tensor])
    return vars(tensor).get(DYNAMOS_FIRST_QUESTION)


def _keep_answer(tensor: Tensor, answer: object) -> None:
    vars(tensor)[DYNAMOS_FIRST_QUESTION] = answer


@functools.cache
def _in_transit(kind: type) -> type:
    members = {"__slots__": (), DYNAMOS_FIRST_QUESTION: property(_answer_dynamo, _keep_answer)}
    subclass: type = type(kind)(f"{kind.__name__}InTransit", (_InTransit, kind), members)
    return subclass
