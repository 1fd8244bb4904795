"""The block-scaled int8 wire."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import INT8_FRAME, INT8_FRAME_BYTES, ArgumentError


@dataclass(frozen=True)
class Int8Wire:
    """int8 with one fp32 scale for each 256 values, and error feedback (Seide et al., 2014)."""

    block = INT8_FRAME
    block_bytes = INT8_FRAME_BYTES
    divides_first = False
    error_feedback = True
    takes_rows_apart = True

    def check_dtype(self, dtype: torch.dtype) -> None:
        if dtype == torch.float64:
            raise ArgumentError("The int8 wire sums in fp32, so it cannot fill float64. Use float32.")

    def pack(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        kernels.pack_int8_(payload, values, scale, residual=residual)

    def unpack_sum(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        return kernels.sum_int8_(out, rows, scale, own=own, overwrite=overwrite)

    def unpack_add(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> None:
        kernels.sum_int8_(out, rows, scale, own=own, overwrite=overwrite, squares=False)
