"""Referring back to what owns the buffers.

Parameters own their buffers, and those own their parts. Nothing on the way back may be a strong reference, or
a dropped model would keep its memory until Python's next full collection.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Generic, ParamSpec, TypeVar

from gradkit.core import StateError

P = ParamSpec("P")
T = TypeVar("T")


class WeakList(Generic[T]):
    def __init__(self, items: Iterable[T]) -> None:
        self._references = list(map(weakref.ref, items))

    def each(self) -> list[T | None]:
        """With None for those that are gone."""
        return [reference() for reference in self._references]

    def alive(self) -> list[T]:
        return [item for reference in self._references if (item := reference()) is not None]


def weakly(method: Callable[P, T]) -> Callable[P, T]:
    """A bound method that does not keep its object alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (bound := reference()) is None:
            raise StateError("These buffers have gone with their model. clone() a `.grad` to keep it.")
        return bound(*args, **kwargs)

    return call
