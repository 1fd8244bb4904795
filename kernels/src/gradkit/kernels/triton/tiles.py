"""Visits a tile, and loads, stores and casts its values.

Triton emits 128-bit accesses only without a mask, and through a pointer that it knows to be aligned. So each
kernel has its body twice, `FAST` and not, and each program branches once on `is_fast`.
"""

from typing import NamedTuple

import triton.language as tl

from gradkit.kernels.triton.launch import compile_time_function, device_function

# A kernel gets the registers of its hungrier path. Taking a whole tile at once, the masked path would need up
# to twice those of the fast one, and so halve the programs in flight. So it takes a tile in pieces.
PIECES = tl.constexpr(4)

# Adding this to a small fp32 value rounds it to the nearest even integer, and leaves that in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


class Operand(NamedTuple):
    """Where values lie. It is no pointer, since a hint that one is aligned would reach both paths."""

    address: tl.tensor
    zero: tl.tensor  # which only carries their dtype


class Position(NamedTuple):
    """Elements of a tile. Make one in a call's arguments: an assignment turns constants into tensors."""

    offsets: tl.tensor
    length: tl.tensor  # offsets from here on load as zero, and are not stored
    FAST: tl.constexpr
    first: tl.tensor = 0  # the least of the offsets


@device_function
def over_tile(
    BODY: tl.constexpr, operands: tl.tuple, others: tl.tuple, length: tl.tensor, TILE: tl.constexpr
) -> None:
    """Calls `BODY(at, operands, *others)` on the fast path, or on the masked one for each of its pieces."""
    if is_fast(_joint_address(operands), length, TILE):
        BODY(Position(tl.arange(0, TILE), length, True), operands, *others)
    else:
        done = length * 0
        while done < length:
            BODY(Position(done + tl.arange(0, TILE // PIECES), length, False, done), operands, *others)
            done += TILE // PIECES


@device_function
def over_whole_tile(
    BODY: tl.constexpr, operands: tl.tuple, others: tl.tuple, length: tl.tensor, TILE: tl.constexpr
) -> None:
    """As `over_tile`, in one piece on either path."""
    if is_fast(_joint_address(operands), length, TILE):
        BODY(Position(tl.arange(0, TILE), length, True), operands, *others)
    else:
        BODY(Position(tl.arange(0, TILE), length, False), operands, *others)


@device_function
def is_fast(addresses: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether a tile is whole and aligned. `addresses` is the bitwise or of all that it uses."""
    return ((addresses & 15) == 0) & (length == TILE)


@device_function
def _joint_address(operands: tl.tuple) -> tl.tensor:
    joint = operands[0].address
    for index in tl.static_range(1, len(operands)):
        joint |= operands[index].address
    return joint


@device_function
def tile_of_vector(length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """In a launch on one vector, the element at which this program's tile starts, and how many it holds."""
    start = tl.program_id(0).to(tl.int64) * TILE
    return start, tl.minimum(length - start, TILE).to(tl.int32)


@device_function
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(DTYPE))


@device_function
def operand_at(address: tl.tensor, DTYPE: tl.constexpr, index: tl.tensor = 0) -> Operand:
    return Operand(address + index * (DTYPE.primitive_bitwidth // 8), tl.full((), 0, DTYPE))


@device_function
def load(source: Operand, at: Position, WIDE: tl.constexpr) -> tl.tensor:
    return widen(load_stored(source, at), WIDE)


@device_function
def load_stored(source: Operand, at: Position) -> tl.tensor:
    pointer = source.address.to(tl.pointer_type(source.zero.dtype))
    if at.FAST:
        stored = tl.load(tl.multiple_of(pointer, 16) + at.offsets)
    else:
        stored = tl.load(pointer + at.offsets, at.offsets < at.length, other=0)
    return stored


@device_function
def store(target: Operand, at: Position, values: tl.tensor) -> tl.tensor:
    """Rounds the values, unless they have the dtype of the memory. Returns them as stored."""
    stored = values if values.dtype == target.zero.dtype else narrow(values, target.zero.dtype)
    pointer = target.address.to(tl.pointer_type(stored.dtype))
    if at.FAST:
        tl.store(tl.multiple_of(pointer, 16) + at.offsets, stored)
    else:
        tl.store(pointer + at.offsets, stored, at.offsets < at.length)
    return stored


@compile_time_function
def wide_for(*dtypes: tl.dtype) -> tl.dtype:
    """The dtype of arithmetic on these."""
    return tl.float64 if tl.float64 in dtypes else tl.float32


@device_function
def widen(stored: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint16:
        values = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored
    return values.to(WIDE)


@device_function
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even. It takes fp64 to 16 bits by way of fp32."""
    if tl.float64 == DTYPE:
        stored = values.to(tl.float64)
    elif tl.uint16 == DTYPE:
        single = values.to(tl.float32)
        bits = single.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(single == single, rounded, 0x7FC0).to(tl.uint16)
    elif tl.float16 == DTYPE:
        single = values.to(tl.float32)
        # The choice keeps AMD's compiler from fusing the cast with a multiply, even with fusion turned off.
        stored = tl.where(single == single, single, float("nan")).to(tl.float16)
    else:
        stored = values.to(tl.float32)
    return stored


@device_function
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """The bits of `|values|`. They order as magnitudes do, with NaN on top, where `tl.max` would drop it."""
    if values.dtype == tl.float64:
        bits = values.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return bits


@device_function
def is_finite(values: tl.tensor) -> tl.tensor:
    return values - values == 0
