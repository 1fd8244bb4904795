"""Loads, stores and casts inside a kernel.

Triton emits 128-bit accesses only without a mask, and through a pointer that it knows to be aligned. So each
kernel has its body twice, `FAST` and not, and each program branches once on `is_fast`.
"""

import triton.language as tl

from gradkit.kernels.triton.launch import device_function

# A kernel gets the registers of its hungrier path. Taking a whole tile at once, the masked path would need up
# to twice those of the fast one, and so halve the programs in flight. So it takes a tile in pieces.
PIECES = tl.constexpr(4)

# Adding this to a small fp32 value rounds it to the nearest even integer, and leaves that in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


@device_function
def is_fast(addresses: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether a tile is whole and aligned. `addresses` is the bitwise or of all that it uses."""
    return ((addresses & 15) == 0) & (count == TILE)


@device_function
def piece(start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, TILE // PIECES)


@device_function
def load(
    address: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Values as `WIDE`, with zeros at offsets from `count` on."""
    return widen(load_stored(address, offsets, count, DTYPE, FAST), WIDE)


@device_function
def load_stored(
    address: tl.tensor, offsets: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if FAST:
        stored = tl.load(tl.multiple_of(pointer, 16) + offsets)
    else:
        stored = tl.load(pointer + offsets, offsets < count, other=0)
    return stored


@device_function
def store(
    address: tl.tensor, offsets: tl.tensor, count: tl.tensor, stored: tl.tensor, FAST: tl.constexpr
) -> None:
    """Writes values that already have the dtype of the memory."""
    pointer = address.to(tl.pointer_type(stored.dtype))
    if FAST:
        tl.store(tl.multiple_of(pointer, 16) + offsets, stored)
    else:
        tl.store(pointer + offsets, stored, offsets < count)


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
def read_scalar(word: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The fp64 value of what `scalar_arguments` made."""
    if size == 0:
        value = word.to(tl.float64, bitcast=True)
    elif size == 4:
        value = tl.load(word.to(tl.pointer_type(tl.float32))).to(tl.float64)
    else:
        value = tl.load(word.to(tl.pointer_type(tl.float64)))
    return value
