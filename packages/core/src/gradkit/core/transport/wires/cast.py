"""The wires that are a floating-point dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import FLOATS, ArgumentError


@dataclass(frozen=True)
class CastWire:
    """Each value on its own, in a floating-point dtype."""

    dtype: torch.dtype
    block = 1
    error_feedback = False
    takes_rows_apart = True

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def divides_first(self) -> bool:
        return self.dtype == torch.float16

    def check_dtype(self, dtype: torch.dtype) -> None:
        if self.dtype not in FLOATS:
            raise ArgumentError(f"{self} cannot work. Use float64, float32, bfloat16 or float16.")

    def pack(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        kernels.cast_scale_accumulate_(payload.view(self.dtype), values, scale, overwrite=True)

    def unpack_sum(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        own = None if own is None else own.view(self.dtype)
        return kernels.sum_rows_(out, rows.view(self.dtype), scale, own=own, overwrite=overwrite)

    def unpack_add(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> None:
        own = None if own is None else own.view(self.dtype)
        kernels.sum_rows_(out, rows.view(self.dtype), scale, own=own, overwrite=overwrite, squares=False)
