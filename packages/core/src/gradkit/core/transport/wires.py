"""The formats in which gradients travel."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import FLOATS, INT8_FRAME, INT8_FRAME_BYTES, ArgumentError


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


@dataclass(frozen=True)
class CastWire:
    """Each value on its own, in a floating-point dtype."""

    dtype: torch.dtype
    block = 1
    error_feedback = False

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def divides_first(self) -> bool:
        return self.dtype == torch.float16

    def pack(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        kernels.cast_scale_accumulate_(payload.view(self.dtype), values, scale, overwrite=True)

    def unpack_sum(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        own = None if own is None else own.view(self.dtype)
        return kernels.sum_rows_(out, rows.view(self.dtype), scale, own=own, overwrite=overwrite)


@dataclass(frozen=True)
class Int8Wire:
    """int8 with one fp32 step for each 256 values, and error feedback (Seide et al., 2014)."""

    block = INT8_FRAME
    block_bytes = INT8_FRAME_BYTES
    divides_first = False
    error_feedback = True

    def pack(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        kernels.pack_int8_(payload, values, scale, residual=residual)

    def unpack_sum(
        self, out: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        return kernels.sum_int8_(out, rows, scale, own=own, overwrite=overwrite)


WireLike = Wire | torch.dtype | None


def as_wire(wire: WireLike, dtype: torch.dtype) -> Wire:
    """The wire that an argument names, for values of `dtype`. None sends them as they are."""
    chosen = dtype if wire is None else wire
    if chosen == torch.int8 or isinstance(chosen, Int8Wire):
        if dtype == torch.float64:
            raise ArgumentError("The int8 wire sums in fp32, so it cannot fill float64. Use float32.")
        return chosen if isinstance(chosen, Int8Wire) else Int8Wire()
    if isinstance(chosen, torch.dtype) and chosen in FLOATS:
        return CastWire(chosen)
    if isinstance(chosen, Wire) and not isinstance(chosen, type):
        if isinstance(chosen, CastWire) and chosen.dtype not in FLOATS:
            raise ArgumentError(f"{chosen} cannot work. Use float64, float32, bfloat16 or float16.")
        if not all(isinstance(size, int) and size > 0 for size in (chosen.block, chosen.block_bytes)):
            raise ArgumentError(f"The block and block_bytes of {chosen!r} must be positive integers.")
        return chosen
    raise ArgumentError(
        f"{chosen!r} is not a wire. Pass None, torch.bfloat16, torch.float16, torch.int8, or a Wire."
    )


def identity_of(wire: Wire) -> object:
    """What ranks compare. The repr of a user's wire would not do: it may hold an address."""
    return wire.dtype if isinstance(wire, CastWire) else (type(wire).__name__, wire.block, wire.block_bytes)


def payload_bytes(wire: Wire, numel: int) -> int:
    return -(-numel // wire.block) * wire.block_bytes


class Residuals:
    """What error feedback still owes for one tensor, at each point where it is packed."""

    def __init__(self) -> None:
        self._by_hop: dict[str, Tensor] = {}

    def at(self, hop: str, wire: Wire, values: Tensor) -> Tensor | None:
        if not wire.error_feedback:
            return None
        if hop not in self._by_hop or self._by_hop[hop].shape != values.shape:
            self._by_hop[hop] = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
        return self._by_hop[hop]

    def tensors(self) -> list[Tensor]:
        return list(self._by_hop.values())

    def clear_if(self, condition: Tensor | bool) -> None:
        """Forgets what is owed, as after an overflow. Wait for the calls that use these residuals first."""
        clear_residuals_if(condition, [self])


class NoResiduals(Residuals):
    """For a caller who keeps none: what packing loses is lost."""

    def at(self, hop: str, wire: Wire, values: Tensor) -> None:
        return None


def clear_residuals_if(condition: Tensor | bool, residuals: list[Residuals]) -> None:
    """Zeroes them without the host reading `condition`. When it is false, no memory is touched."""
    tensors = [tensor for each in residuals for tensor in each.tensors()]
    if tensors:
        keep = (~condition).to(tensors[0].device) if isinstance(condition, Tensor) else float(not condition)
        kernels.scale_(tensors, keep)
