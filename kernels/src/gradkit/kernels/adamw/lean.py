"""AdamW on narrow state: what it checks beyond the usual, and how its tensors reach a back end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradkit.kernels.checks import FLOATS, checked_columns, tensor_list
from gradkit.kernels.column import Column
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.formats.definition import CODES, block_count
from gradkit.kernels.prepared import Lists

_FP32 = frozenset({torch.float32})
_STORED = FLOATS | {torch.int16, torch.int8, torch.uint8}
_MASTERS: dict[torch.dtype, set[torch.dtype | None]] = {
    torch.bfloat16: {None, torch.float32, torch.int16, torch.int8},
    torch.float16: {None, torch.float32, torch.int8},
    torch.float32: {None},
}
_MOMENTS = {(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.int8, torch.uint8)}


def checked_lean(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written, _STORED), strict=True))
    found = {name: next(iter(column.dtypes)) for name, column in columns.items() if len(column.dtypes) == 1}
    variance = found.get("exp_avg_sqs")
    if not (
        len(found) == len(columns)
        and found.get("masters") in _MASTERS.get(found["weights"], ())
        and (found["exp_avgs"], variance) in _MOMENTS
        and found.get("max_exp_avg_sqs", variance) == variance
        and found["grads"] in FLOATS
    ):
        dtypes = {name: sorted(map(str, column.dtypes)) for name, column in columns.items()}
        raise DtypeError(f"AdamW has no format with these dtypes: {dtypes}.")
    return list(columns.values())


def checked_scales(lists: Lists, written: int) -> list[Column]:
    return [tensor_list(name, scales, _FP32) for name, scales in lists.items()]


def check_scales_fit(codes: Column, scales: Column | None) -> None:
    if scales is None and codes.dtypes.isdisjoint(CODES):
        return
    if not (
        scales is not None
        and codes.dtypes <= CODES.keys()
        and scales.lengths == list(map(block_count, codes.lengths))
        and scales.contiguous
        and scales.devices == codes.devices
        and scales.fakeness == codes.fakeness
    ):
        raise ArgumentError("8-bit moments, and no others, need a vector with one fp32 scale for each block.")


@contextmanager
def laid_out_alike(lists: Lists) -> Iterator[Lists]:
    """Blocks and random bits follow the means' memory. Any tensor that lies otherwise goes through a copy."""

    def like(mean: Tensor, tensor: Tensor) -> Tensor:
        fits = tensor.stride() == mean.stride() or (tensor.is_contiguous() and mean.is_contiguous())
        return (
            tensor
            if fits and not tensor.is_neg()
            else torch.empty_like(mean, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        )

    means: Sequence[Tensor] = [torch.empty_like(mean, device="meta") for mean in lists["exp_avgs"]]
    copies = {name: list(map(like, means, column)) for name, column in lists.items()}
    yield copies
    for name in lists.keys() - {"grads"}:
        for tensor, copy in zip(lists[name], copies[name], strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
