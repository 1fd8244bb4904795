"""The instructions that convert between a stored dtype and the one that arithmetic uses, on any lanes.

Numba has no 16-bit floats, so a pointer to uint16 stands for bf16 and one to int16 for fp16. The conversions
are LLVM instructions because Numba would widen integer arithmetic to 64 bits, halving the lanes of a vector.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from gradkit.kernels.cpu.vectors import LANES

BF16, FP16 = types.uint16, types.int16
ELEMENT_TYPES = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.int8,
    torch.int8: types.int8,
    torch.int64: types.int64,
    torch.int16: types.int16,  # to be read as words
}

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_HALF, _FLOAT = ir.HalfType(), ir.FloatType()
_FP32_INF = 0x7F800000
_FP32_NAN = 0x7FC00000
_FP16_REBIAS = (127 - 15) << 23
_FP16_SMALLEST_NORMAL = (127 - 14) << 23
_FP16_OVERFLOW = (127 + 16) << 23


def widen(context: Any, builder: Any, stored: Any, element: Any) -> Any:
    """What is stored as `element`, in fp32. fp64 stays as it is."""
    word, single = _shaped_like(stored, _I32), _shaped_like(stored, _FLOAT)
    if element == BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, word), word(16)), single)
    if element == types.int8:
        return builder.sitofp(stored, single)
    if element != FP16:
        return stored
    if _converts_fp16(context):
        return builder.fpext(builder.bitcast(stored, _shaped_like(stored, _HALF)), single)
    return _from_fp16(builder, stored)


def narrow(context: Any, builder: Any, value: Any, element: Any) -> Any:
    """The inverse of `widen`, which rounds to nearest even."""
    if element == BF16:
        return _to_bf16(builder, value)
    if element == types.int8:  # a level, which is whole already
        return builder.trunc(builder.fptosi(value, _shaped_like(value, _I32)), _shaped_like(value, _I8))
    if element != FP16:
        return value
    if _converts_fp16(context):
        return builder.bitcast(builder.fptrunc(value, _shaped_like(value, _HALF)), _shaped_like(value, _I16))
    return _to_fp16(builder, value)


def rounds_to(context: Any, builder: Any, value: Any, loaded: Any, element: Any) -> Any:
    """Whether the fp32 `value`, stored as the 16-bit `element` and loaded again, would equal `loaded`."""
    if element != BF16:
        return builder.fcmp_ordered(
            "==", widen(context, builder, narrow(context, builder, value, element), element), loaded
        )
    word = _shaped_like(value, _I32)  # staying in 32 bits saves packing the lanes
    rounded = builder.shl(_drop_bits(builder, builder.bitcast(value, word), 16), word(16))
    same = builder.fcmp_ordered("==", builder.bitcast(rounded, value.type), loaded)
    return builder.and_(same, builder.fcmp_ordered("ord", value, value))


def _shaped_like(value: Any, element: Any) -> Any:
    """The LLVM type with as many lanes of `element` as `value` has."""
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _converts_fp16(context: Any) -> bool:
    # Without the instruction, LLVM calls a library function that Numba does not link.
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    """`bits >> count`, rounded to nearest even."""
    word = bits.type
    odd = builder.and_(builder.lshr(bits, word(count)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word((1 << count - 1) - 1)), odd), word(count))


def _to_bf16(builder: Any, value: Any) -> Any:
    word = _shaped_like(value, _I32)
    is_nan = builder.fcmp_unordered("uno", value, value)  # rounding could carry a NaN over into inf or zero
    bits = builder.select(is_nan, word(_FP32_NAN), builder.bitcast(value, word))
    return builder.trunc(_drop_bits(builder, bits, 16), _shaped_like(value, _I16))


def _to_fp16(builder: Any, value: Any) -> Any:
    word, single = _shaped_like(value, _I32), value.type
    bits = builder.bitcast(value, word)
    magnitude = builder.and_(bits, word(0x7FFFFFFF))
    result = _drop_bits(builder, builder.sub(magnitude, word(_FP16_REBIAS)), 13)
    # Beside 0.5, fp32 has the spacing of fp16's denormals, so the addition does the rounding.
    beside_half = builder.bitcast(builder.fadd(builder.bitcast(magnitude, single), single(0.5)), word)
    for comparison, limit, special in (
        ("<", _FP16_SMALLEST_NORMAL, builder.and_(beside_half, word(0x7FF))),
        (">=", _FP16_OVERFLOW, word(0x7C00)),
        (">", _FP32_INF, word(0x7E00)),
    ):
        result = builder.select(builder.icmp_signed(comparison, magnitude, word(limit)), special, result)
    sign = builder.lshr(builder.xor(bits, magnitude), word(16))
    return builder.trunc(builder.or_(result, sign), _shaped_like(value, _I16))


def _from_fp16(builder: Any, stored: Any) -> Any:
    word, single = _shaped_like(stored, _I32), _shaped_like(stored, _FLOAT)
    bits = builder.zext(stored, word)
    magnitude = builder.and_(bits, word(0x7FFF))
    shifted = builder.shl(magnitude, word(13))
    result = builder.add(shifted, word(_FP16_REBIAS))
    denormal = builder.fmul(builder.sitofp(magnitude, single), single(2.0**-24))
    for comparison, limit, special in (
        ("<", 0x0400, builder.bitcast(denormal, word)),
        (">=", 0x7C00, builder.or_(shifted, word(_FP32_INF))),
    ):
        result = builder.select(builder.icmp_signed(comparison, magnitude, word(limit)), special, result)
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(bits, magnitude), word(16))), single)
