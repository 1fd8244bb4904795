"""What a launcher hands to a loop beside its tensors."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.calls.column import Column

# An output this large has left a core's cache before it is read again, so it is written straight to memory.
STREAMING_BYTES = 4 << 20

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.bool: ctypes.c_bool,
}


def outgrows_cache(outputs: Sequence[Tensor]) -> bool:
    return sum(Column.of(outputs).lengths) * outputs[0].element_size() >= STREAMING_BYTES


def read_scalar(scalar: Scalar) -> float:
    """Reads through the address, so that code which counts or forbids waits for a device sees none."""
    if isinstance(scalar, Tensor):
        return float(_C_TYPES[scalar.dtype].from_address(scalar.data_ptr()).value)
    return scalar


def operand(scalar: Scalar, *tensors: Tensor) -> np.float32 | np.float64:
    """The scalar in the dtype of arithmetic on the tensors."""
    if compute_dtype(*tensors) == torch.float64:
        return np.float64(read_scalar(scalar))
    return np.float32(ctypes.c_float(read_scalar(scalar)).value)  # NumPy's own rounding warns on overflow
