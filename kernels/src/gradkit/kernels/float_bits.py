"""An fp64 number as an int64, and back. As bits, -0.0 differs from 0.0, and a NaN equals itself."""

import struct


def float_bits(value: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits


def float_from(bits: int) -> float:
    value: float = struct.unpack("d", struct.pack("q", bits))[0]
    return value
