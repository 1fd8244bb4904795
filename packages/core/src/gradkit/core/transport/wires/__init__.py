"""The formats in which gradients travel."""

import torch

from gradkit.core.transport.wires.cast import CastWire
from gradkit.core.transport.wires.int8 import Int8Wire
from gradkit.core.transport.wires.protocol import Wire
from gradkit.kernels.internal import FLOATS, ArgumentError

WIRES: dict[torch.dtype, Wire] = {
    **{dtype: CastWire(dtype) for dtype in FLOATS},
    torch.int8: Int8Wire(),
}

WireLike = Wire | torch.dtype | None


def as_wire(wire: WireLike, dtype: torch.dtype) -> Wire:
    """The wire that an argument names, for values of `dtype`. None sends them as they are."""
    named = dtype if wire is None else wire
    chosen = WIRES.get(named) if isinstance(named, torch.dtype) else named
    if not isinstance(chosen, Wire) or isinstance(chosen, type):
        raise ArgumentError(f"{named!r} is not a wire. Pass None, a Wire, or one of {list(WIRES)}.")
    if hasattr(chosen, "check_dtype"):  # optional, so not in the protocol
        chosen.check_dtype(dtype)
    if not all(isinstance(size, int) and size > 0 for size in (chosen.block, chosen.block_bytes)):
        raise ArgumentError(f"The block and block_bytes of {chosen!r} must be positive integers.")
    return chosen


def identity_of(wire: Wire) -> object:
    """What ranks compare. The repr of a user's wire would not do: it may hold an address."""
    return wire.dtype if isinstance(wire, CastWire) else (type(wire).__name__, wire.block, wire.block_bytes)
