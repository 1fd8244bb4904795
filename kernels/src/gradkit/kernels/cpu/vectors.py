"""A value of `LANES` floats, with its arithmetic.

Every loop but the rarer norms' is written on these. Left to vectorise by itself, LLVM gives AVX2 too few
lanes to hide a division or to narrow in one step, and cannot store past the cache.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from gradkit.kernels.cpu.intrinsics import Emitter, intrinsic

LANES = 16

_WORD = ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)


class Whole(NamedTuple):
    """The place of `LANES` elements."""

    start: int


class Rest(NamedTuple):
    """The place of fewer. The other lanes load as zero and are not stored."""

    start: int
    length: int


Place = Whole | Rest


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@extending.register_model(Vector)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def shaped_like(value: Any, element: Any) -> Any:
    """The LLVM type with as many lanes of `element` as `value` has."""
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def converted(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    """A number or a vector as the vector type `wanted`. A number fills every lane."""
    target = context.get_value_type(wanted)
    if isinstance(kind, Vector):
        return (builder.fpext if wanted.dtype == types.float64 else builder.fptrunc)(value, target)
    first = builder.insert_element(target(None), context.cast(builder, value, kind, wanted.dtype), _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _define(symbol: Any, instruction: Callable[..., Any]) -> None:
    """An operator on two vectors, or on a vector and a float, in the wider of their dtypes."""

    def result_of(left: Any, right: Any) -> Vector | None:
        if isinstance(left, Vector) or isinstance(right, Vector):
            return Vector(max(getattr(left, "dtype", left), getattr(right, "dtype", right)))
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return instruction(
            builder, *(converted(context, builder, *pair, signature.return_type) for pair in pairs)
        )

    extending.type_callable(symbol)(lambda _: result_of)
    for kinds in ((Vector, Vector), (Vector, types.Float), (types.Float, Vector)):
        extending.lower_builtin(symbol, *kinds)(emit)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Emitter:
    """Lane by lane. A NaN on either side wins."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.select(builder.or_(builder.fcmp_ordered(">", *args), is_nan), *args)

    return left(left, left), emit


@intrinsic
def lanes_like(_: Any, model: Any, value: Any) -> Emitter:
    """A number or a vector, as a vector of the dtype of the number `model`."""
    result = Vector(model)
    return result(model, value), lambda context, builder, _, args: converted(
        context, builder, args[1], value, result
    )


def _call(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    signature = ir.FunctionType(kind, [kind] * len(args))
    full_name = f"llvm.{name}.v{LANES}{kind.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), args)


@intrinsic
def root(_: Any, value: Any) -> Emitter:
    return value(value), lambda context, builder, _, args: _call(builder, "sqrt", *args)


@intrinsic
def rounded_within(_: Any, value: Any, bound: Any) -> Emitter:
    """The nearest whole numbers from `-bound` to `bound`. Ties go to the even one."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        whole, top = _call(builder, "rint", args[0]), converted(context, builder, args[1], bound, value)
        for comparison, limit in (("<", top), (">", builder.fneg(top))):
            whole = builder.select(builder.fcmp_ordered(comparison, whole, limit), whole, limit)
        return whole

    return value(value, bound), emit


@intrinsic
def larger_magnitude(_: Any, largest: Any, value: Any) -> Emitter:
    """The fp32 `max(largest, abs(value))`. It compares the bits, which sort as magnitudes do, NaN last."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = [builder.bitcast(each, _WORDS) for each in (args[0], _call(builder, "fabs", args[1]))]
        return builder.bitcast(builder.select(builder.icmp_signed(">", *bits), *bits), args[0].type)

    return largest(largest, largest), emit


@intrinsic
def largest_magnitude(_: Any, magnitudes: Any) -> Emitter:
    """The largest lane of what `larger_magnitude` gave."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        signature, name = ir.FunctionType(_WORD, [_WORDS]), f"llvm.vector.reduce.smax.v{LANES}i32"
        reduce = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.bitcast(builder.call(reduce, [builder.bitcast(args[0], _WORDS)]), ir.FloatType())

    return types.float32(magnitudes), emit


@intrinsic
def add_squares(_: Any, totals: Any, value: Any) -> Emitter:
    """`totals + value * value` in the type of `totals`, fused where it can be. None adds nothing."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if value == types.none:
            return args[0]
        wide = converted(context, builder, args[1], value, totals)
        return _call(builder, "fmuladd", wide, wide, args[0])

    return totals(totals, value), emit


@intrinsic
def sum_lanes(_: Any, value: Any) -> Emitter:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes = [builder.extract_element(args[0], _WORD(lane)) for lane in range(LANES)]
        return functools.reduce(builder.fadd, lanes)

    return value.dtype(value), emit
