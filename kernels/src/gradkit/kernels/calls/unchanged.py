"""Noticing, with as few reads as possible, that tensors are no longer what they were. None is kept alive."""

import struct
import weakref
from collections.abc import Iterable, Sequence
from itertools import repeat

from torch import Tensor

from gradkit.kernels.compact import Compact, memory_of
from gradkit.kernels.torch_private import form_check


class Views(list[Tensor]):
    """Views that no user can reach, and that stay as they are. Only their storages can move or be freed."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__(tensors)
        self._token = object()
        self._one_a_storage = list(
            {id(view.untyped_storage()): view for view in map(memory_of, self) if view.numel()}.values()
        )

    def stamp(self) -> object:
        return self._token, list(map(Tensor.data_ptr, self._one_a_storage))


class Unchanged:
    """Tells whether tensors still stand for the same elements, in the same order, as these did."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._stamp = tensors.stamp() if isinstance(tensors, Views) else None
        tensors = _in_memory(tensors)
        self._addresses = _addresses_of(tensors)
        # While a storage lives, whatever has its address is a view of it. A vector has no other view of its
        # shape and dtype, so its address is enough. A matrix has its transpose, and address 0 says nothing.
        self._freed: list[object] = []
        self._storages = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]
        self._others = [
            at
            for at, each in enumerate(tensors)
            if each.dim() > 1 or not (self._addresses and each.data_ptr()) or each.is_meta
        ]
        self._has_same_form = form_check([tensors[at] for at in self._others])

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if self._stamp is not None and isinstance(tensors, Views):
            return tensors.stamp() == self._stamp
        tensors = _in_memory(tensors)
        is_in_place = (
            self._addresses is not None and _addresses_of(tensors) == self._addresses and not self._freed
        )
        return is_in_place and self._has_same_form([tensors[at] for at in self._others])


def _in_memory(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`memory_of` each, with no Python for it."""
    is_compact = tensors and isinstance(tensors[0], Compact)
    return list(map(getattr, tensors, repeat("codes"), tensors)) if is_compact else tensors


def _addresses_of(tensors: Sequence[Tensor]) -> bytes | None:
    """Bytes are quicker to compare than a list, and a size_t is the quickest to pack."""
    try:
        return struct.pack(f"{len(tensors)}N", *map(Tensor.data_ptr, tensors))
    except (TypeError, RuntimeError):  # not a tensor, or one with no storage
        return None
