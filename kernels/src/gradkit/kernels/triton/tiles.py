"""Visits a tile, and loads, stores and casts its values.

Triton emits 128-bit accesses only without a mask, and through a pointer that it knows to be aligned. So each
kernel has its body twice, `FAST` and not, and each program branches once on `is_fast`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gradkit.kernels import compact
from gradkit.kernels.triton.launch import DTYPES, INTERPRETED, compile_time_function, device_function

# A kernel gets the registers of its hungrier path. Taking a whole tile at once, the masked path would need up
# to twice those of the fast one, and so halve the programs in flight. So it takes a tile in pieces.
PIECES = tl.constexpr(4)

# Adding this to a small fp32 value rounds it to the nearest even integer, and leaves that in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)

# Older interpreters round the product inside an fma.
_LACKS_FMA = tl.constexpr(INTERPRETED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9))

COMPACT = tl.constexpr(DTYPES[compact.COMPACT])
_BLOCK, _TOP, _LEAST_EXPONENT = map(tl.constexpr, (compact.BLOCK, compact.TOP, compact.LEAST_EXPONENT))


class Operand(NamedTuple):
    """Where values lie. It is no pointer, since a hint that one is aligned would reach both paths."""

    address: tl.tensor
    zero: tl.tensor  # which only carries their dtype
    exponents: tl.tensor  # the address of those, if the values are compact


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
def operand_at(
    address: tl.tensor, DTYPE: tl.constexpr, index: tl.tensor = 0, exponents: tl.tensor = 0
) -> Operand:
    first = address * 0 + exponents + index // _BLOCK
    return Operand(address + index * (bits_in(DTYPE) // 8), tl.full((), 0, DTYPE), first)


@compile_time_function
def bits_in(dtype: tl.dtype) -> int:
    """Of one stored element."""
    return 16 if dtype == COMPACT.value else int(dtype.primitive_bitwidth)


@device_function
def load(source: Operand, at: Position, WIDE: tl.constexpr) -> tl.tensor:
    if source.zero.dtype == COMPACT:
        codes = load_stored(operand_at(source.address, tl.float16), at)
        pointers, exist = _exponents_at(source, at)
        values = _times_power_of_two(codes.to(tl.float32), tl.load(pointers, exist, other=0).to(tl.int32))
    else:
        values = load_stored(source, at)
    return widen(values, WIDE)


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
    if target.zero.dtype == COMPACT:
        stored = _store_compact(target, at, values.to(tl.float32))
    else:
        stored = _store_plain(target, at, values)
    return stored


@device_function
def _store_plain(target: Operand, at: Position, values: tl.tensor) -> tl.tensor:
    stored = values if values.dtype == target.zero.dtype else narrow(values, target.zero.dtype)
    pointer = target.address.to(tl.pointer_type(stored.dtype))
    if at.FAST:
        tl.store(tl.multiple_of(pointer, 16) + at.offsets, stored)
    else:
        tl.store(pointer + at.offsets, stored, at.offsets < at.length)
    return stored


@device_function
def _store_compact(target: Operand, at: Position, values: tl.tensor) -> tl.tensor:
    # Each exponent plus one, which for an inf or a NaN wraps to zero.
    raised = values.to(tl.int32, bitcast=True) + (1 << 23) & 0xFF << 23
    largest = tl.max(tl.reshape(raised, (values.numel // _BLOCK, _BLOCK)), 1) >> 23
    exponents = tl.maximum(largest - 1 - _TOP, _LEAST_EXPONENT)
    pointers, exist = _exponents_at(target, at)
    tl.debug_barrier()  # several threads may read each exponent, and one of them writes it
    tl.store(pointers, exponents.to(tl.uint8), exist)
    scaled = _times_power_of_two(values, 254 - exponents)
    codes = _store_plain(operand_at(target.address, tl.float16), at, scaled)
    return _times_power_of_two(codes.to(tl.float32), exponents)


@device_function
def _exponents_at(operand: Operand, at: Position) -> tuple[tl.tensor, ...]:
    """The place must hold whole blocks, in order."""
    blocks = at.first // _BLOCK + tl.arange(0, at.offsets.numel // _BLOCK)
    return pointer_to(operand.exponents, tl.uint8) + blocks, at.FAST | (blocks * _BLOCK < at.length)


@device_function
def _times_power_of_two(values: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """There is an exponent for each block."""
    powers = (exponents << 23).to(tl.float32, bitcast=True)
    return tl.reshape(tl.reshape(values, (exponents.numel, _BLOCK)) * powers[:, None], values.shape)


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


@device_function
def fma(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if _LACKS_FMA:  # a product of fp32 values is exact in fp64
        result = (left.to(tl.float64) * right.to(tl.float64) + addend.to(tl.float64)).to(left.dtype)
    else:
        result = tl.fma(left, right, addend)
    return result
