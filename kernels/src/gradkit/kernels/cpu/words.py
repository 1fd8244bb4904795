"""Vectors of 32-bit integers, for loops that work on bits. They wrap, and `>>` shifts in zeros."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from gradkit.kernels.cpu.intrinsics import Emitter, intrinsic
from gradkit.kernels.cpu.vectors import LANES, Vector, converted

_WORD = ir.IntType(32)
WORDS = ir.VectorType(_WORD, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Words(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Words")


@extending.register_model(Words)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Words) -> None:
        super().__init__(manager, kind, WORDS)


def _in_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """A number fills every lane."""
    if isinstance(kind, Words):
        return value
    if not isinstance(kind, types.Integer):
        return converted(context, builder, value, kind, Vector(types.float32))
    first = builder.insert_element(WORDS(None), context.cast(builder, value, kind, types.int32), _WORD(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def _define(symbol: Any, instruction: Callable[..., Any]) -> None:
    def result_of(left: Any, right: Any) -> Words | None:
        return Words() if isinstance(left, Words) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return instruction(builder, args[0], _in_lanes(context, builder, args[1], signature.args[1]))

    extending.type_callable(symbol)(lambda _: result_of)
    for right in (Words, types.Integer):
        extending.lower_builtin(symbol, Words, right)(emit)


_define(operator.add, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.mul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.lshr)


@intrinsic
def counting_from(_: Any, first: Any, stride: Any) -> Emitter:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start, each = (_in_lanes(context, builder, arg, types.int64) for arg in args)
        return builder.add(start, builder.mul(each, WORDS(list(range(LANES)))))

    return Words()(types.int64, types.int64), emit


@intrinsic
def where_less(_: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Emitter:
    """Lane by lane, on signed words or on fp32. All but `left` and `otherwise` may be numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [_in_lanes(context, builder, *pair) for pair in zip(args, signature.args, strict=True)]
        compare = builder.icmp_signed if isinstance(left, Words) else builder.fcmp_ordered
        return builder.select(compare("<", *lanes[:2]), *lanes[2:])

    return otherwise(left, right, chosen, otherwise), emit


@intrinsic
def bits_of(_: Any, values: Any) -> Emitter:
    return Words()(values), lambda context, builder, _, args: builder.bitcast(args[0], WORDS)


@intrinsic
def with_bits(_: Any, words: Any) -> Emitter:
    return Vector(types.float32)(words), lambda context, builder, _, args: builder.bitcast(args[0], _FLOATS)


@intrinsic
def as_floats(_: Any, words: Any) -> Emitter:
    return Vector(types.float32)(words), lambda context, builder, _, args: builder.sitofp(args[0], _FLOATS)


@intrinsic
def truncated(_: Any, values: Any) -> Emitter:
    return Words()(values), lambda context, builder, _, args: builder.fptosi(args[0], WORDS)
