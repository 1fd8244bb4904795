"""A value of `LANES` floats or words, with its arithmetic. Words wrap, and `>>` shifts in zeros.

Every loop but the rarer norms' is written on these. Left to vectorise by itself, LLVM gives AVX2 too few
lanes to hide a division or to narrow in one step, and cannot store past the cache.
"""

import functools
import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types

from gradkit.kernels.cpu.intrinsics import call_llvm, instruction

LANES = 16

_WORD = ir.IntType(32)
_WORDS, _FLOATS = ir.VectorType(_WORD, LANES), ir.VectorType(ir.FloatType(), LANES)


class Whole(NamedTuple):
    """The place of `LANES` elements."""

    start: int


class Rest(NamedTuple):
    """The place of fewer. The other lanes load as zero and are not stored."""

    start: int
    length: int


Position = Whole | Rest


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@extending.register_model(Vector)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


FLOATS, WORDS = Vector(types.float32), Vector(types.int32)


def _fill_lanes(context: Any, builder: Any, kind: Any, wanted: Vector, value: Any) -> Any:
    empty = context.get_value_type(wanted)(None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, wanted.dtype), _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _change_width(context: Any, builder: Any, kind: Vector, wanted: Vector, value: Any) -> Any:
    cast = builder.fpext if wanted.dtype == types.float64 else builder.fptrunc
    return cast(value, context.get_value_type(wanted))


# Numba applies these wherever a signature names a vector.
extending.lower_cast(types.Number, Vector)(_fill_lanes)
extending.lower_cast(Vector, Vector)(_change_width)


def _define(symbol: Any, on_words: Any, on_floats: Any = None) -> None:
    """An operator on two vectors, or on a vector and a number. Floats take the wider of their dtypes."""

    def result_of(left: Any, right: Any) -> Vector | None:
        if left == WORDS:
            return WORDS if on_words else None
        if on_floats and (isinstance(left, Vector) or isinstance(right, Vector)):
            return Vector(max(getattr(left, "dtype", left), getattr(right, "dtype", right)))
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = signature.return_type
        lanes = [context.cast(builder, *pair, result) for pair in zip(args, signature.args, strict=True)]
        return (on_words if result == WORDS else on_floats)(builder, *lanes)

    extending.type_callable(symbol)(lambda _: result_of)
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Float, Vector)):
        extending.lower_builtin(symbol, *kinds)(emit)


_define(operator.add, ir.IRBuilder.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.mul, ir.IRBuilder.fmul)
_define(operator.truediv, None, ir.IRBuilder.fdiv)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.lshr)


def _like_first(first: Vector, *others: Any) -> Any:
    """The signature in which every argument, and the result, has the type of the first."""
    return first(first, *[first] * len(others))


def _call(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    return call_llvm(builder, f"{name}.v{LANES}{kind.element.intrinsic_name}", kind, *values)


@instruction(lambda model, _: Vector(model)(model, Vector(model)))
def lanes_like(builder: Any, model: Any, value: Any) -> Any:
    """A number or a vector, as a vector of the dtype of the number `model`."""
    return value


@instruction(lambda left, right, chosen, otherwise: otherwise(left, left, otherwise, otherwise))
def where_less(builder: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, on signed words or on fp32. `right` and `chosen` may be numbers."""
    compare = builder.icmp_signed if left.type == _WORDS else builder.fcmp_ordered
    return builder.select(compare("<", left, right), chosen, otherwise)


@instruction(_like_first)
def root(builder: Any, value: Any) -> Any:
    return _call(builder, "sqrt", value)


@instruction(_like_first)
def rounded_within(builder: Any, value: Any, bound: Any) -> Any:
    """The nearest whole numbers from `-bound` to `bound`. Ties go to the even one."""
    whole = _call(builder, "rint", value)
    for comparison, limit in (("<", bound), (">", builder.fneg(bound))):
        whole = builder.select(builder.fcmp_ordered(comparison, whole, limit), whole, limit)
    return whole


@instruction(_like_first)
def larger_magnitude(builder: Any, largest: Any, value: Any) -> Any:
    """The fp32 `max(largest, abs(value))`. It compares the bits, which sort as magnitudes do, NaN last."""
    bits = [builder.bitcast(each, _WORDS) for each in (largest, _call(builder, "fabs", value))]
    return builder.bitcast(builder.select(builder.icmp_signed(">", *bits), *bits), _FLOATS)


@instruction(types.float32)
def largest_magnitude(builder: Any, magnitudes: Any) -> Any:
    """The largest lane of what `larger_magnitude` gave."""
    bits = call_llvm(builder, f"vector.reduce.smax.v{LANES}i32", _WORD, builder.bitcast(magnitudes, _WORDS))
    return builder.bitcast(bits, ir.FloatType())


@instruction(lambda totals, value: totals(totals, value if value == types.none else totals))
def add_squares(builder: Any, totals: Any, value: Any) -> Any:
    """`totals + value * value` in the type of `totals`, fused where it can be. None adds nothing."""
    return _call(builder, "fmuladd", value, value, totals) if value.type == totals.type else totals


@instruction(lambda value: value.dtype(value))
def sum_lanes(builder: Any, value: Any) -> Any:
    lanes = [builder.extract_element(value, _WORD(lane)) for lane in range(LANES)]
    return functools.reduce(builder.fadd, lanes)


@instruction(lambda *_: WORDS(WORDS, WORDS))
def counting_from(builder: Any, first: Any, stride: Any) -> Any:
    return builder.add(first, builder.mul(stride, _WORDS(list(range(LANES)))))


@instruction(WORDS)
def bits_of(builder: Any, values: Any) -> Any:
    return builder.bitcast(values, _WORDS)


@instruction(FLOATS)
def with_bits(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, _FLOATS)


@instruction(FLOATS)
def as_floats(builder: Any, words: Any) -> Any:
    return builder.sitofp(words, _FLOATS)


@instruction(WORDS)
def truncated(builder: Any, values: Any) -> Any:
    return builder.fptosi(values, _WORDS)
