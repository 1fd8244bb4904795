"""Letting a script reach its own optimizer's attributes through the composed one."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer


class Forwarding:
    """An attribute that only one of `_theirs` has is read there, and set on all of them that have it."""

    _their_references: Sequence["weakref.ref[Optimizer]"] = ()

    @property
    def _theirs(self) -> list[Any]:
        return [reference() for reference in self._their_references]

    if not TYPE_CHECKING:  # or any misspelt name would pass the check

        def __getattr__(self, name: str) -> Any:
            owners = self._owners_of(name)
            return getattr(owners[0], name) if owners else object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            is_own = name in self.__dict__ or hasattr(type(self), name)
            if is_own or not (owners := self._owners_of(name)):
                return object.__setattr__(self, name, value)
            for owner in owners:
                setattr(owner, name, value)

    def _owners_of(self, name: str) -> list[Any]:
        if name.startswith(("__", "_gradkit")):
            return []
        return [optimizer for optimizer in self._theirs if hasattr(optimizer, name)]
