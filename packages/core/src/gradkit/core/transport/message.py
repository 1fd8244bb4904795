"""What a reduction takes, and where it puts the sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core.transport.bounds import Bounds
from gradkit.core.transport.wires.protocol import Wire, payload_bytes
from gradkit.core.transport.wires.residuals import Residuals


class Message(NamedTuple):
    """Values in a wire's format. `bounds` count values, and fall between the wire's blocks."""

    payload: Tensor
    bounds: Bounds
    wire: Wire
    residuals: Residuals | None  # without them, what packing loses is lost

    def pack(self, hop: str, room: Tensor, values: Tensor, scale: float = 1.0) -> None:
        """Fills `room`, a slice of the payload, with the error feedback of that hop."""
        if len(values):
            residual = self.residuals.at(hop, self.wire, values) if self.residuals else None
            self.wire.pack(room, values, scale, residual)


class Target(NamedTuple):
    """Where a sum goes: `out = sum * scale`, or `out += sum * scale`. Values beyond `out` are padding."""

    out: Tensor
    scale: float = 1.0
    overwrite: bool = True
    squares: bool = True  # whether anyone wants the sum of squares of `out`

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.out.dtype, torch.float32)

    def store(self, wire: Wire, rows: Tensor, own: Tensor | None = None) -> Tensor | None:
        """Unpacks and adds the payloads."""
        nbytes = payload_bytes(wire, len(self.out))
        if not nbytes:
            return self.out.new_zeros((), dtype=torch.float64) if self.squares else None
        own = None if own is None else own[:nbytes]
        if not getattr(wire, "takes_rows_apart", False):
            rows = rows.contiguous()
        unpack = wire.unpack_sum if self.squares else getattr(wire, "unpack_add", wire.unpack_sum)
        squares = unpack(self.out, rows[:, :nbytes], own, self.scale, self.overwrite)
        return squares if self.squares else None
