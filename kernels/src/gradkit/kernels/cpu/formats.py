"""Loads and stores that convert between the stored dtype and the one that arithmetic uses.

Numba has no 16-bit floats, so a pointer to uint16 stands for bf16 and one to int16 for fp16. The conversions
are LLVM instructions because Numba would widen integer arithmetic to 64 bits, halving the lanes of a vector.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from gradkit.kernels.cpu.intrinsics import Emitter, intrinsic, prefer_wide_vectors

BF16, FP16 = types.uint16, types.int16
ELEMENT_TYPES = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.uint8: types.int8,
}

_I16, _I32, _HALF, _FLOAT = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
_FP32_INF = 0x7F800000
_FP16_REBIAS = (127 - 15) << 23
_FP16_SMALLEST_NORMAL = (127 - 14) << 23
_FP16_OVERFLOW = (127 + 16) << 23


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Emitter:
    """`pointer[index]` as fp32, or as fp64 if that is what is stored."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        prefer_wide_vectors(builder)
        stored = builder.load(builder.gep(args[0], [args[1]]))
        if pointer.dtype == BF16:
            return builder.bitcast(builder.shl(builder.zext(stored, _I32), _I32(16)), _FLOAT)
        if pointer.dtype != FP16:
            return stored
        if _converts_fp16(context):
            return builder.fpext(builder.bitcast(stored, _HALF), _FLOAT)
        return _from_fp16(builder, stored)

    result = types.float64 if pointer.dtype == types.float64 else types.float32
    return result(pointer, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Emitter:
    """`pointer[index] = value`, rounded to nearest even. As in torch, fp64 reaches 16 bits through fp32."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(_narrow(context, builder, args[2], pointer.dtype), builder.gep(args[0], [args[1]]))

    wide = types.float64 if pointer.dtype == types.float64 else types.float32
    return types.void(pointer, types.int64, wide), emit


@intrinsic
def holds(_: Any, pointer: Any, index: Any, value: Any) -> Emitter:
    """Whether storing the fp32 `value` would leave the 16 bits of `pointer[index]` as they are."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored = builder.load(builder.gep(args[0], [args[1]]))
        return builder.icmp_unsigned("==", stored, _narrow(context, builder, args[2], pointer.dtype))

    return types.boolean(pointer, types.int64, value), emit


def _narrow(context: Any, builder: Any, value: Any, element: Any) -> Any:
    if element == BF16:
        return _to_bf16(builder, value)
    if element != FP16:
        return value
    if _converts_fp16(context):
        return builder.bitcast(builder.fptrunc(value, _HALF), _I16)
    return _to_fp16(builder, value)


def _converts_fp16(context: Any) -> bool:
    # Without the instruction, LLVM calls a library function that Numba does not link.
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    """`bits >> count`, rounded to nearest even."""
    odd = builder.and_(builder.lshr(bits, _I32(count)), _I32(1))
    return builder.lshr(builder.add(builder.add(bits, _I32((1 << count - 1) - 1)), odd), _I32(count))


def _to_bf16(builder: Any, value: Any) -> Any:
    rounded = _drop_bits(builder, builder.bitcast(value, _I32), 16)
    is_nan = builder.fcmp_unordered("uno", value, value)  # rounding could carry a NaN over into inf or zero
    return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)


def _to_fp16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _I32)
    size = builder.and_(bits, _I32(0x7FFFFFFF))
    result = _drop_bits(builder, builder.sub(size, _I32(_FP16_REBIAS)), 13)
    # Beside 0.5, fp32 has the spacing of fp16's denormals, so the addition does the rounding.
    beside_half = builder.bitcast(builder.fadd(builder.bitcast(size, _FLOAT), _FLOAT(0.5)), _I32)
    for comparison, limit, special in (
        ("<", _FP16_SMALLEST_NORMAL, builder.and_(beside_half, _I32(0x7FF))),
        (">=", _FP16_OVERFLOW, _I32(0x7C00)),
        (">", _FP32_INF, _I32(0x7E00)),
    ):
        result = builder.select(builder.icmp_signed(comparison, size, _I32(limit)), special, result)
    return builder.trunc(builder.or_(result, builder.lshr(builder.xor(bits, size), _I32(16))), _I16)


def _from_fp16(builder: Any, stored: Any) -> Any:
    bits = builder.zext(stored, _I32)
    size = builder.and_(bits, _I32(0x7FFF))
    shifted = builder.shl(size, _I32(13))
    result = builder.add(shifted, _I32(_FP16_REBIAS))
    denormal = builder.fmul(builder.sitofp(size, _FLOAT), _FLOAT(2.0**-24))
    for comparison, limit, special in (
        ("<", 0x0400, builder.bitcast(denormal, _I32)),
        (">=", 0x7C00, builder.or_(shifted, _I32(_FP32_INF))),
    ):
        result = builder.select(builder.icmp_signed(comparison, size, _I32(limit)), special, result)
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(bits, size), _I32(16))), _FLOAT)
