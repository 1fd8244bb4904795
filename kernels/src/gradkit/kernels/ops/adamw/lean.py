"""The checks of AdamW's tensors where its state is narrow."""

import torch

from gradkit.kernels.calls.checks import FLOATS, checked_columns
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Lists
from gradkit.kernels.errors import DtypeError
from gradkit.kernels.formats.launching import STORED

_MASTERS: dict[torch.dtype, set[torch.dtype | None]] = {
    torch.bfloat16: {None, torch.float32, torch.int16, torch.int8},
    torch.float16: {None, torch.float32, torch.int8},
    torch.float32: {None},
}
_MOMENTS = {(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.int8, torch.uint8)}


def checked_lean(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written, STORED), strict=True))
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
