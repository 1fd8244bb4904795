"""Compact sums: what their bits mean, and what a kernel needs to know of one. Nothing stores them on disk.

Each `BLOCK` neighbours in memory are fp16 *codes* that share a power of two. That is kept in one byte, as the
exponent of an fp32 number, and an element is its code times that. Every write chooses the exponent anew, so
that the largest finite code lies in `[2 ** TOP, 2 ** (TOP + 1)]`, where rounding cannot reach fp16's inf. An
inf or a NaN is a code like any other, and leaves its neighbours alone.
"""

from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.torch_private import Dispatched

BLOCK_BITS = 6
BLOCK = 1 << BLOCK_BITS
TOP = 14
# With this exponent, fp16's smallest step is half of fp32's, so no gradient is too small.
LEAST_EXPONENT = 1

COMPACT = "compact"  # stands beside the dtypes, wherever those choose a kernel


class Compact(Dispatched):
    """It shows as an fp32 tensor, and has no address of its own."""

    codes: Tensor  # with its shape, strides and offset
    # The addresses of its first code and exponent, if it begins a block and shares its last with no other.
    addresses: tuple[int, int] | None
    exponents: Tensor  # from that of its first block on


def compact_bytes(numel: int) -> int:
    return 2 * numel + -(-numel // BLOCK)


def format_of(tensor: Tensor) -> Any:
    return COMPACT if isinstance(tensor, Compact) else tensor.dtype


def memory_of(tensor: Tensor) -> Tensor:
    """The plain tensor that holds its elements."""
    return tensor.codes if isinstance(tensor, Compact) else tensor


def addresses_of(tensor: Tensor, offset: int = 0) -> tuple[int, ...]:
    """What a kernel follows to the element at `offset`, which in a compact tensor must begin a block."""
    if not isinstance(tensor, Compact):
        return (tensor.data_ptr() + offset * tensor.itemsize,)
    assert tensor.addresses is not None
    return tensor.addresses[0] + offset * torch.float16.itemsize, tensor.addresses[1] + offset // BLOCK
