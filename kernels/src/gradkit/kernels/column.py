"""A list of tensors that remembers what was read from them.

Reading an attribute of a tensor takes as long as a kernel does for a hundred elements, so on many small
tensors the speed of a call is the number of attributes that it reads.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradkit.kernels.torch_private import is_fake

_CPU, _IS_CPU = torch.device("cpu"), attrgetter("is_cpu")


class Column(list[Tensor]):
    """One list argument of one call. It must not be changed."""

    __slots__ = ("_lengths", "addresses", "contiguous", "devices", "dtypes")

    def __init__(self, tensors: Iterable[Tensor], maybe_fake: bool = True) -> None:
        super().__init__(tensors)
        self._lengths: list[int] | None = None
        self.dtypes = {tensor.dtype for tensor in self}
        on_cpu = all(map(_IS_CPU, self))  # quicker than making a device object for each, and comparing them
        self.devices = [_CPU] * len(self) if on_cpu else [tensor.device for tensor in self]
        try:
            self.addresses = list(map(_address if maybe_fake else Tensor.data_ptr, self))
            self.contiguous = all(map(Tensor.is_contiguous, self))
        except RuntimeError:  # from a sparse tensor, which the checks go on to name
            self.addresses, self.contiguous = [0] * len(self), False

    @property
    def lengths(self) -> list[int]:
        if self._lengths is None:
            self._lengths = list(map(Tensor.numel, self))
        return self._lengths


def lengths_of(tensors: Sequence[Tensor]) -> list[int]:
    return tensors.lengths if isinstance(tensors, Column) else list(map(Tensor.numel, tensors))


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    return tensors.addresses if isinstance(tensors, Column) else list(map(Tensor.data_ptr, tensors))


def _address(tensor: Tensor) -> int:
    return 0 if is_fake(tensor) else tensor.data_ptr()
