"""What a wire does.

One that cannot carry some dtype also has a `check_dtype(dtype)` that raises. One that saves work by leaving
out the sum of squares also has `unpack_add`, which is `unpack_sum` without it. One that
`takes_rows_apart` is given rows where they lie, with any stride between them, and otherwise a copy.
"""

from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class Wire(Protocol):
    """A format of fixed-size blocks. Payloads are uint8 tensors, and can be cut and joined between blocks."""

    @property
    def block(self) -> int:
        """How many values are packed together."""

    @property
    def block_bytes(self) -> int:
        """The size of one packed block."""

    @property
    def divides_first(self) -> bool:
        """Whether the range is so small that values must be divided by the number of ranks before packing."""

    @property
    def error_feedback(self) -> bool:
        """Whether `pack` wants a residual."""

    def pack(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        """Fills `payload` with the vector `values * scale`. The last block may be incomplete.

        Given an fp32 `residual`, it adds that first, and leaves in it what packing lost, or zero where that
        is not finite. A NaN or inf must unpack as not finite.
        """

    def unpack_sum(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        """`out += (own + sum of rows) * scale` in fp32 or wider; returns the fp64 sum of squares of `out`.

        `rows` is a matrix with a payload in each row, and `own` one more payload.
        """


def payload_bytes(wire: Wire, numel: int) -> int:
    return -(-numel // wire.block) * wire.block_bytes
