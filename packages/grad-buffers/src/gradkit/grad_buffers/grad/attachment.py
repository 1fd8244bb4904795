"""What the buffers put on a parameter, and keeping it off the parameter's copies."""

import weakref
from typing import Any

from torch import Tensor

from gradkit.core.internal import GradientStore, set_store
from gradkit.grad_buffers.torch_private import pickled_attributes


class Attachment:
    """A copied or pickled parameter is in no buffers, and a stale `main_grad` would hide its `.grad`."""

    def __init__(
        self, parameter: Tensor, store: GradientStore, owner: object, main_grad: Tensor | None
    ) -> None:
        self._parameter, self._main_grad = weakref.ref(parameter), main_grad
        attributes = vars(parameter)
        attributes.pop("main_grad", None)
        before = set(attributes)
        attributes["__getstate__"] = self  # ahead of main_grad, for `__deepcopy__`
        set_store(parameter, store, owner)
        if main_grad is not None:
            attributes["main_grad"] = main_grad
        self._added = set(attributes) - before

    @property
    def lost_main_grad(self) -> bool:
        """Whether another tensor has been assigned in its place."""
        if self._main_grad is None or (parameter := self._parameter()) is None:
            return False
        return vars(parameter).get("main_grad") is not self._main_grad

    def remove(self) -> None:
        if (parameter := self._parameter()) is not None:
            set_store(parameter, None)
            for name in self._added:
                vars(parameter).pop(name, None)

    def __call__(self) -> Any:
        """The parameter's state for pickling."""
        parameter = self._parameter()
        assert parameter is not None
        attributes = vars(parameter)
        attributes["__getstate__"] = None
        try:
            state = pickled_attributes(parameter)
        finally:
            attributes["__getstate__"] = self
        own = {name: value for name, value in attributes.items() if name not in self._added}
        return (own, state[1]) if isinstance(state, tuple) else own

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        memo[id(self._main_grad)] = None
