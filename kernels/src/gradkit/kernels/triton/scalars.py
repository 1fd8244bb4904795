"""How a number reaches a kernel, whose arguments are all int64: as its bits, or as its address."""

import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.float_bits import float_bits
from gradkit.kernels.triton.launch import device_function
from gradkit.kernels.triton.tiles import pointer_to


def scalar_arguments(scalar: Scalar) -> tuple[Tensor | int, int]:
    """What `read_scalar` takes: a device scalar and its size in bytes, or a float's bits and 0."""
    return (scalar, scalar.element_size()) if isinstance(scalar, Tensor) else (float_bits(scalar), 0)


@device_function
def read_scalar(word: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The fp64 value of what `scalar_arguments` made."""
    if size == 0:
        value = word.to(tl.float64, bitcast=True)
    elif size == 4:
        value = tl.load(pointer_to(word, tl.float32)).to(tl.float64)
    else:
        value = tl.load(pointer_to(word, tl.float64))
    return value


@device_function
def read_flag(address: tl.tensor) -> tl.tensor:
    """A bool on the device. An address of 0 reads as false."""
    return tl.load(pointer_to(address, tl.int8), address != 0, other=0) != 0
