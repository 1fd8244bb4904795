"""What every update on narrow state needs of its tensors, so that blocks and random bits fall in place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradkit.kernels.calls.checks import FLOATS, tensor_list
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Lists
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.formats.definition import CODES, block_counts

STORED = FLOATS | {torch.int16, torch.int8, torch.uint8}
FP32 = frozenset({torch.float32})


def checked_fp32(lists: Lists, written: int) -> list[Column]:
    """The check of a `Prepared` for scales and step counts, whose lengths are not those of the weights."""
    return [tensor_list(name, tensors, FP32) for name, tensors in lists.items()]


def check_scales_fit(codes: Column, scales: Column | None) -> None:
    if scales is None and codes.dtypes.isdisjoint(CODES):
        return
    if not (
        scales is not None
        and codes.dtypes <= CODES.keys()
        and scales.lengths == block_counts(codes.lengths)
        and scales.contiguous
        and scales.devices == codes.devices
        and scales.fakeness == codes.fakeness
    ):
        raise ArgumentError("8-bit moments, and no others, need a vector with one fp32 scale for each block.")


@contextmanager
def laid_out_alike(lists: Lists, lead: str, read: Collection[str]) -> Iterator[Lists]:
    """Each tensor that does not lie as its entry's `lead` does, without gaps, goes through a copy."""

    def like(model: Tensor, tensor: Tensor) -> Tensor:
        fits = tensor.stride() == model.stride() or (tensor.is_contiguous() and model.is_contiguous())
        if fits and not tensor.is_neg():
            return tensor
        return torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    models = [each if each.is_contiguous() else torch.empty_like(each, device="meta") for each in lists[lead]]
    copies = {name: list(map(like, models, column)) for name, column in lists.items()}
    yield copies
    for name in lists.keys() - set(read):
        for tensor, copy in zip(lists[name], copies[name], strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
