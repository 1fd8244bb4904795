"""The direct algorithm: each rank sends every row straight to its owner, who sums in fp32."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradkit.core.transport.bounds import Bounds, in_bytes
from gradkit.core.transport.links import Link
from gradkit.core.transport.wires import Residuals, Wire, payload_bytes


@dataclass(frozen=True)
class Message:
    """Values in a wire's format. `bounds` count values, and fall between the wire's blocks."""

    payload: Tensor
    bounds: Bounds
    wire: Wire
    residuals: Residuals


@dataclass(frozen=True)
class Target:
    """Where a sum goes: `out = sum * scale`, or `out += sum * scale`. Values beyond `out` are padding."""

    out: Tensor
    scale: float = 1.0
    overwrite: bool = True

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.out.dtype, torch.float32)

    def store(self, wire: Wire, rows: Tensor, own: Tensor | None = None) -> Tensor:
        """Unpacks and adds the payloads, and returns the sum of squares of `out`."""
        nbytes = payload_bytes(wire, len(self.out))
        if not nbytes:
            return self.out.new_zeros((), dtype=torch.float64)
        own = None if own is None else own[:nbytes]
        return wire.unpack_sum(self.out, rows[:, :nbytes], own, self.scale, self.overwrite)


class Algorithm(Protocol):
    """Blocking collectives, to be run on a lane."""

    def reduce_scatter(self, message: Message, target: Target) -> Tensor:
        """Sums this rank's row of all messages into the target, and returns its sum of squares."""

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        """Fills each row of bytes, in place, from the rank that owns it."""


class Direct:
    def __init__(self, link: Link) -> None:
        self._link = link

    def reduce_scatter(self, message: Message, target: Target) -> Tensor:
        rows, own = self._link.exchange(message.payload, in_bytes(message.bounds, message.wire))
        return target.store(message.wire, rows, own)

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        self._link.gather(payload, bounds)
