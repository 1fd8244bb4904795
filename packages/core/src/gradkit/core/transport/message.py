"""What a reduction takes: packed rows, what error feedback owes them, and a place for the sum."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.transport.wires.protocol import Wire, payload_bytes
from gradkit.kernels.internal import overlap, untraced

# Bounds cut a flat tensor into one row a rank: row `r` is `bounds[r]:bounds[r + 1]`. Equal rows are a
# `range`, which costs nothing at thousands of ranks and allows a back end's even collectives.
Bounds = Sequence[int]

# Rows start at multiples of this many values, so that kernels get their widest loads.
ROW_ALIGNMENT = 64


def even_bounds(row_length: int, ranks: int) -> Bounds:
    return range(0, row_length * ranks + 1, row_length) if row_length else (0,) * (ranks + 1)


def row_lengths(bounds: Bounds) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]


def row_of(tensor: Tensor, bounds: Bounds, rank: int, window: slice | None = None) -> Tensor:
    row = tensor[bounds[rank] : bounds[rank + 1]]
    return row if window is None else row[window]


def in_bytes(bounds: Bounds, wire: Wire) -> Bounds:
    """The bounds of the payload. Each of `bounds` must fall between the wire's blocks."""
    if isinstance(bounds, range):
        return even_bounds(payload_bytes(wire, bounds.step), len(bounds) - 1)
    return [payload_bytes(wire, bound) for bound in bounds]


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

    @untraced
    def clear_if(self, condition: Tensor | bool) -> None:
        """Forgets what is owed, as after an overflow. Wait for the calls that use these residuals first."""
        clear_residuals_if(condition, [self])


def clear_residuals_if(condition: Tensor | bool, residuals: list[Residuals]) -> None:
    """Zeroes them without the host reading `condition`. When it is false, no memory is touched."""
    tensors = [tensor for each in residuals for tensor in each.tensors()]
    if tensors:
        keep = (~condition).to(tensors[0].device) if isinstance(condition, Tensor) else float(not condition)
        kernels.scale_(tensors, keep)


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

    def store_sum(self, message: Message) -> Tensor | None:
        """Of a message that holds the sum already. Its payload may be `out` itself."""
        if not overlap(message.payload, self.out):
            return self.store(message.wire, message.payload[None])
        if self.scale != 1:
            kernels.scale_(self.out, self.scale)
        return None
