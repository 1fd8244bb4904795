"""Bounds cut a flat tensor into one row a rank: row `r` is `bounds[r]:bounds[r + 1]`.

Equal rows are a `range`, which costs nothing at thousands of ranks and allows a back end's even collectives.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from gradkit.core.transport.wires.protocol import Wire, payload_bytes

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
