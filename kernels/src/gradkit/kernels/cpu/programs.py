"""A traced program as LLVM's instructions: its numbers on fp64 values, and its elements on vectors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradkit.kernels.cpu.intrinsics import Emitter, call_llvm, intrinsic
from gradkit.kernels.cpu.series import SERIES
from gradkit.kernels.cpu.spans import Loop
from gradkit.kernels.cpu.vectors import FLOATS, LANES, Vector
from gradkit.kernels.float_bits import float_from
from gradkit.kernels.tracing.program import NUMBER, Listing, listing_of
from gradkit.kernels.tracing.terms import CONSTANT, OPTION, STEP, TENSOR, leaf

_DOUBLE, _WORD = ir.DoubleType(), ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "fma": "fmuladd", "copysign": "copysign"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}


def computing_numbers(listing: Listing, is_fp64: bool) -> Callable[..., Any]:
    """`numbers(options, step)`: a tuple in the dtype of the elements' arithmetic."""
    wide = types.float64 if is_fp64 else types.float32
    result = types.Tuple([wide] * len(listing.results))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        leaves: dict[str, Any] = {
            OPTION: functools.partial(builder.extract_value, args[0]),
            STEP: lambda: args[1],
        }
        values = listing.run(_table(context, builder, types.float64) | leaves)
        return context.make_tuple(
            builder, result, [context.cast(builder, v, types.float64, wide) for v in values]
        )

    def numbers(_: Any, options: Any, step: Any) -> Emitter:
        return result(options, types.float64), emit

    return intrinsic(numbers)


def computing_elements(listing: Listing, loads: Sequence[Loop], is_fp64: bool) -> Callable[..., Any]:
    """`elements(numbers, tensors, at)`: some vectors. `loads[i](tensors, at)` runs at its first use."""
    wide = Vector(types.float64) if is_fp64 else FLOATS
    result = types.UniTuple(wide, len(listing.results))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def number(index: int) -> Any:
            return context.cast(builder, builder.extract_value(args[0], index), wide.dtype, wide)

        def tensor(index: int) -> Any:
            load = types.Dispatcher(loads[index])
            called = context.typing_context.resolve_function_type(load, signature.args[1:], {})
            values = context.get_function(load, called)(builder, args[1:])
            return context.cast(builder, values, called.return_type, wide)

        values = listing.run(_table(context, builder, wide) | {NUMBER: number, TENSOR: tensor})
        return context.make_tuple(builder, result, values)

    def elements(_: Any, numbers: Any, tensors: Any, at: Any) -> Emitter:
        return result(numbers, tensors, at), emit

    return intrinsic(elements)


def _table(context: Any, builder: Any, kind: Any) -> dict[str, Callable[..., Any]]:
    """For values of a Numba type: fp64, or a vector."""

    def constant(value: float) -> Any:
        return context.cast(builder, _DOUBLE(value), types.float64, kind)

    def calling(name: str) -> Callable[..., Any]:
        llvm = context.get_value_type(kind)
        suffix = f"v{LANES}{llvm.element.intrinsic_name}" if isinstance(kind, Vector) else llvm.intrinsic_name
        return functools.partial(call_llvm, builder, f"{name}.{suffix}", llvm)

    def comparing(symbol: str) -> Callable[..., Any]:
        return lambda *pair: builder.select(builder.fcmp_ordered(symbol, *pair), constant(1.0), constant(0.0))

    def where(condition: Any, *sides: Any) -> Any:
        return builder.select(builder.fcmp_unordered("!=", condition, constant(0.0)), *sides)

    def by_series(name: str, *values: Any) -> Any:
        listing = listing_of([SERIES[name](*(leaf(TENSOR, i) for i in range(len(values))))], lambda _: None)
        return listing.run(table | _on_bits(builder, constant) | {TENSOR: values.__getitem__})[0]

    function = by_series if kind == FLOATS else functools.partial(_by_libm, builder)
    table: dict[str, Callable[..., Any]] = {
        CONSTANT: lambda bits: constant(float_from(bits)),
        **{name: getattr(builder, f"f{name}") for name in ("add", "sub", "mul", "div", "neg")},
        **{name: calling(theirs) for name, theirs in _INTRINSICS.items()},
        **{name: comparing(symbol) for name, symbol in _COMPARISONS.items()},
        **{name: functools.partial(function, name) for name in SERIES},
        "cos": functools.partial(_by_libm, builder, "cos"),
        "where": where,
    }
    return table


def _on_bits(builder: Any, constant: Callable[[float], Any]) -> dict[str, Callable[..., Any]]:
    """What the series need, on fp32 vectors."""

    def power_of_two(k: Any) -> Any:
        biased = builder.fadd(k, constant(2.0**23 + 127))  # which leaves it in the lowest bits
        return builder.bitcast(builder.shl(builder.bitcast(biased, _WORDS), _WORDS(23)), k.type)

    def exponent(x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, _WORDS), _WORDS(23))
        return builder.sitofp(builder.sub(biased, _WORDS(127)), x.type)

    def fraction(x: Any) -> Any:
        bits = builder.and_(builder.bitcast(x, _WORDS), _WORDS((1 << 23) - 1))
        return builder.bitcast(builder.or_(bits, _WORDS(127 << 23)), x.type)

    return {each.__name__: each for each in (power_of_two, exponent, fraction)}


def _by_libm(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    if values[0].type == _DOUBLE:
        return builder.call(function, values)
    result = values[0]
    for lane in map(_WORD, range(LANES)):
        one = builder.call(function, [builder.extract_element(value, lane) for value in values])
        result = builder.insert_element(result, one, lane)
    return result
