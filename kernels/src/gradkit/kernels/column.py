"""A list of tensors that remembers what was read from them.

Reading an attribute of a tensor takes as long as a kernel does for a hundred elements, so on many small
tensors the speed of a call is the number of attributes that it reads.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from gradkit.kernels.torch_private import is_fake


class Column(list[Tensor]):
    """One list argument of one call. It must not be changed."""

    __slots__ = ("addresses", "contiguous", "devices", "dtypes")

    def __init__(self, tensors: Iterable[Tensor], maybe_fake: bool = True) -> None:
        super().__init__(tensors)
        self.dtypes = {tensor.dtype for tensor in self}
        self.devices = [tensor.device for tensor in self]
        try:
            self.addresses = list(map(_address if maybe_fake else Tensor.data_ptr, self))
            self.contiguous = all(map(Tensor.is_contiguous, self))
        except RuntimeError:  # from a sparse tensor, which the checks go on to name
            self.addresses, self.contiguous = [0] * len(self), False


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    return tensors.addresses if isinstance(tensors, Column) else list(map(Tensor.data_ptr, tensors))


def _address(tensor: Tensor) -> int:
    return 0 if is_fake(tensor) else tensor.data_ptr()
