"""A list of tensors that remembers what was read from them.

Reading an attribute of a tensor takes as long as a kernel does for a hundred elements, so on many small
tensors the speed of a call is the number of attributes that it reads.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress, repeat
from operator import add, attrgetter, itemgetter, mul
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.calls.overlap import are_apart, span_of
from gradkit.kernels.compact import COMPACT, Compact, format_of, memory_of
from gradkit.kernels.torch_private import is_fake

_CPU, _IS_CPU, _DTYPE = torch.device("cpu"), attrgetter("is_cpu"), attrgetter("dtype")
_ADDRESSES = attrgetter("addresses")


class Column(list[Tensor]):
    """One list argument of one call. It must not be changed."""

    def __init__(self, tensors: Iterable[Tensor], maybe_fake: bool = True) -> None:
        super().__init__(tensors)
        self.dtypes: set[torch.dtype] = set(map(_DTYPE, self))
        on_cpu = all(map(_IS_CPU, self))  # quicker than making a device object for each, and comparing them
        self.devices = [_CPU] * len(self) if on_cpu else [tensor.device for tensor in self]
        self.fakeness = {False} if self and not maybe_fake else set(map(is_fake, self))
        self.is_known_writable = False
        self.formats: set[Any] = self.dtypes  # but for compact tensors, which show as fp32
        self.itemsize = self[0].itemsize if self else 0  # as the first is stored
        if any(map(issubclass, set(map(type, self)), repeat(Compact))):
            return self._read_compact()
        try:
            self.addresses = list(map(_address if maybe_fake else Tensor.data_ptr, self))
            self.contiguous = all(map(Tensor.is_contiguous, self))
        except RuntimeError:  # from a sparse tensor, which the checks go on to name
            self.addresses, self.contiguous = [0] * len(self), False

    def _read_compact(self) -> None:
        self.formats, self.contiguous = set(map(format_of, self)), all(map(is_plain, self))
        self.itemsize = memory_of(self[0]).itemsize
        self.addresses = [memory_of(tensor).data_ptr() for tensor in self]
        self._compact_addresses: list[Any] = list(map(getattr, self, repeat("addresses"), repeat(None)))

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Column":
        return tensors if isinstance(tensors, Column) else cls(tensors, maybe_fake=False)

    @cached_property
    def distinct_devices(self) -> set[torch.device]:
        # Hashing a device takes several times as long as seeing that it is the same object.
        return set(
            self.devices[:1] if self and self.devices.count(self.devices[0]) == len(self) else self.devices
        )

    @cached_property
    def lengths(self) -> list[int]:
        return list(map(Tensor.numel, self))

    @cached_property
    def extents(self) -> list[int]:
        """The bytes of each, if all have one dtype and no gaps."""
        return list(map(mul, self.lengths, repeat(self.itemsize)))

    @cached_property
    def is_apart(self) -> bool:
        """Whether no two ranges of addresses meet. Tensors with no memory have none."""
        if not self or self[0].is_meta or True in self.fakeness:
            return True
        starts, extents = self.addresses, self.spans
        if not all(self.lengths):
            starts, extents = (list(compress(each, self.lengths)) for each in (starts, extents))
        return are_apart(starts, map(add, starts, extents))

    @property
    def spans(self) -> list[int]:
        return self.extents if self.contiguous and len(self.formats) == 1 else list(map(span_of, self))

    @cached_property
    def length_words(self) -> bytes:
        """The lengths as int64, as the tables of the back ends hold them."""
        return array("q", self.lengths).tobytes()

    @cached_property
    def address_words(self) -> bytes:
        return struct.pack(f"{len(self)}n", *self.addresses)  # several times as fast as an array

    @cached_property
    def exponent_words(self) -> bytes:
        """Of compact tensors, as `address_words`."""
        return struct.pack(f"{len(self)}n", *map(itemgetter(1), self._compact_addresses))

    def at_addresses_of(self, tensors: Sequence[Tensor]) -> "Column | None":
        """What was read here, for tensors of the same forms. Compact ones must also be in the same place."""
        if COMPACT in self.formats:
            return (
                self.holding(tensors) if list(map(_ADDRESSES, tensors)) == self._compact_addresses else None
            )
        addresses = list(map(Tensor.data_ptr, tensors))
        return self.holding(tensors, None if addresses == self.addresses else addresses)

    def holding(self, tensors: Iterable[Tensor], addresses: list[int] | None = None) -> "Column":
        """What was read here, for other tensors that differ in nothing but their `addresses`."""
        column = Column.__new__(Column)
        column.extend(tensors)
        vars(column).update(vars(self))
        if addresses is not None:
            column.addresses = addresses
            vars(column).pop("address_words", None)
            vars(column).pop("is_apart", None)
        return column


class OneEach(list[Sequence[Tensor]]):
    """Groups of one tensor each. A back end that knows this class reads the column, and not each group."""

    def __init__(self, column: Column) -> None:
        super().__init__(zip(column))
        self.column = column


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can take it as it lies."""
    if isinstance(tensor, Compact) and tensor.addresses is None:
        return False
    return tensor.is_contiguous() and not tensor.is_neg()


def _address(tensor: Tensor) -> int:
    return 0 if is_fake(tensor) else tensor.data_ptr()
