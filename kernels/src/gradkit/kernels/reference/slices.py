"""The slices that the reference works on, and the scalars beside them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.calls.launches import SLICE_ELEMENTS


def as_dtype(scalar: Scalar, dtype: torch.dtype) -> Scalar:
    return scalar.to(dtype) if isinstance(scalar, Tensor) else scalar


def for_storing(values: Tensor, target: Tensor) -> Tensor:
    """fp64 reaches 16 bits through fp32 on every back end. Versions of torch differ on that."""
    return values.float() if target.itemsize == 2 else values


def ranges(tensor: Tensor) -> Iterator[tuple[int, int]]:
    numel = tensor.numel()
    # Meta temporaries cost nothing, and slices cost time.
    length = numel if tensor.is_meta else SLICE_ELEMENTS
    return ((start, min(start + length, numel)) for start in range(0, numel, length))


def flat_slices(*columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for entry in zip(*columns, strict=True):
        for start, stop in ranges(entry[0]):
            yield [tensor.view(-1)[start:stop] for tensor in entry]
