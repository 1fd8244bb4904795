"""What a back end implements.

The public functions check their arguments and sort tensors into launches, so a back end may assume that
within one call:

- all tensors are on one device, contiguous (of any shape) and not empty;
- each list holds one dtype, and corresponding tensors have the same number of elements;
- no written memory overlaps other memory, except a tensor that is exactly its own operand;
- a scalar is a float, or a 0-d tensor on that device: fp32 or fp64, or bool for a flag.

Arithmetic is fp32, or fp64 where a tensor is. Each operation rounds on its own (no fused multiply-add), and
narrowing rounds to nearest even, so that back ends agree bit for bit on what they write, AdamW aside.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Scalar = float | Tensor

# The int8 format is a run of frames. A frame holds FRAME int8 values, then the fp32 scale of each BLOCK of
# them. Four scales a frame keep every frame on a 16-byte boundary.
INT8_BLOCK = 256
INT8_FRAME = 1024
INT8_FRAME_BYTES = INT8_FRAME + 4 * (INT8_FRAME // INT8_BLOCK)

# The smallest normal fp32 number. A factor below it, as clips gradients near fp32's largest, would lose its
# bits. So the built-in `scale` multiplies by this first, and then by the rest of such a factor.
TINY = 2.0**-126


@dataclass(frozen=True)
class AdamWSettings:
    """The hyperparameters of one AdamW parameter group."""

    lr: Scalar = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 1e-2
    maximize: bool = False


@dataclass(frozen=True)
class AdamWTensors:
    """Equally long lists with one entry a parameter.

    `steps` are 0-d fp32 counts of the updates so far. Moments and masters are fp32, or fp64 for fp64 weights.
    16-bit weights need `masters`. `max_exp_avg_sqs` turns on AMSGrad.
    """

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]
    masters: Sequence[Tensor] | None = None
    max_exp_avg_sqs: Sequence[Tensor] | None = None


class Backend(Protocol):
    """A set of kernels. Subclass `ReferenceBackend` to replace only some of them.

    It may also have `serves(device)`, to refuse other devices. If `sum_rows` or `sum_int8` is an undecorated
    method with the keyword-only argument `squares=True`, it gets False when its result is not wanted.

    Attributes:
        name: What messages and reports call it.
    """

    name: str

    def accumulate(
        self, dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool
    ) -> None:
        """`dst = src * scale`, or `dst + src * scale`."""

    def add_cast(
        self, dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar
    ) -> None:
        """`dst = (first + second) * scale`."""

    def scale(self, tensors: Sequence[Tensor], factor: Scalar) -> None:
        """`tensor *= factor`, touching no memory when the factor is 1."""

    def power_sums(self, groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
        """One fp64 row a group, as `power_sums` describes. No group is empty, and all share one dtype."""

    def sum_rows(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        """As `sum_rows_`. `rows` has a stride of 1 along a row, and any stride between rows."""

    def pack_int8(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        """As `pack_int8_`."""

    def sum_int8(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        """As `sum_int8_`. Strides are as for `sum_rows`."""

    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        """As `adamw_`, for update number `step + 1`. The caller advances the steps."""


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype of arithmetic on these tensors."""
    return torch.float64 if torch.float64 in [tensor.dtype for tensor in tensors] else torch.float32


def int8_bytes(numel: int) -> int:
    """The size of `numel` values in the int8 format."""
    return -(-numel // INT8_FRAME) * INT8_FRAME_BYTES
