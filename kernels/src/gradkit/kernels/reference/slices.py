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


def runs_of(tensor: Tensor) -> Iterator[slice]:
    numel = tensor.numel()
    # Meta temporaries cost nothing, and slices cost time.
    length = numel if tensor.is_meta else SLICE_ELEMENTS
    return (slice(start, min(start + length, numel)) for start in range(0, numel, length))


def indexed_runs(*columns: Sequence[Tensor]) -> Iterator[tuple[int, slice, list[Tensor]]]:
    """For each run of each entry: the entry's index, the run, and those elements of its tensors."""
    for index, entry in enumerate(zip(*columns, strict=True)):
        for run in runs_of(entry[0]):
            yield index, run, [tensor.view(-1)[run] for tensor in entry]


def flat_slices(*columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    return (tensors for _, _, tensors in indexed_runs(*columns))
