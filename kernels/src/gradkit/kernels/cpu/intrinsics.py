"""The operations that the loops need and Numba lacks."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# Each function gets the Numba types of its arguments, and returns a signature and what emits its code.
Emitter = tuple[Any, Callable[..., Any]]
intrinsic: Callable[[Callable[..., Emitter]], Callable[..., Any]] = extending.intrinsic

CACHE_LINE = 64
OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}  # no test for zero before each division

_Function = TypeVar("_Function", bound=Callable[..., Any])


def helper(function: _Function) -> _Function:
    """Lets loops call a function."""
    jitted: _Function = numba.njit(function, no_cpython_wrapper=True, forceinline=True, **OPTIONS)
    return jitted


def prefer_wide_vectors(builder: Any) -> None:
    """Lets the function being built use all of AVX-512, where LLVM would stop at half."""
    # llvmlite's own `add` knows no such name.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


@intrinsic
def take_number(_: Any, counter: Any) -> Emitter:
    """`counter[0]`, which is advanced atomically."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        prefer_wide_vectors(builder)
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def data_of(_: Any, array: Any) -> Emitter:
    """A pointer to the first element of an array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


def pointer_reader(elements: list[Any]) -> Callable[..., Any]:
    """`read(table, first, stride)`: a tuple of pointers to these element types, from `table[first::stride]`.

    An element type of None takes no place in the table, and gives None. One of int64 gives the word itself.
    """
    kinds = [
        types.none if each is None else each if each == types.int64 else types.CPointer(each)
        for each in elements
    ]
    result = types.Tuple(kinds)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        table, position, stride = args
        pointers = []
        for kind in kinds:
            if kind == types.none:
                pointers.append(context.get_dummy_value())
            else:
                word = builder.load(builder.gep(table, [position]))
                pointers.append(
                    word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))
                )
                position = builder.add(position, stride)
        return context.make_tuple(builder, result, pointers)

    def read(_: Any, table: Any, first: Any, stride: Any) -> Emitter:
        return result(table, types.int64, types.int64), emit

    return intrinsic(read)


@intrinsic
def floats_at(_: Any, pointer: Any, index: Any) -> Emitter:
    """The address of `pointer[index]`, as a pointer to fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(args[0], [args[1]])
        return builder.bitcast(address, context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(pointer, types.int64), emit


def scratch_of(size: int) -> Callable[..., Any]:
    """`scratch()`: a pointer to that many fp32 values on the stack."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.FloatType(), size=size)
        memory.align = CACHE_LINE
        return memory

    def scratch(_: Any) -> Emitter:
        return types.CPointer(types.float32)(), emit

    return intrinsic(scratch)


@intrinsic
def fence(_: Any) -> Emitter:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def like(_: Any, model: Any, value: Any) -> Emitter:
    """`value` converted to the type of `model`."""
    return model(model, model), lambda context, builder, _, args: args[1]


@intrinsic
def add_in_any_order(_: Any, total: Any, value: Any) -> Emitter:
    """An fp64 addition that LLVM may spread over vector lanes. `fastmath` would loosen the whole function."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        prefer_wide_vectors(builder)
        return builder.fadd(*args, flags=("reassoc",))

    return types.float64(types.float64, types.float64), emit


@intrinsic
def magnitude_bits(_: Any, value: Any) -> Emitter:
    """The bits of `abs(value)`. They sort as magnitudes do, NaN last, and their maximum vectorises."""
    integer = ir.IntType(value.bitwidth)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        prefer_wide_vectors(builder)
        return builder.and_(builder.bitcast(args[0], integer), integer((1 << value.bitwidth - 1) - 1))

    return types.Integer.from_bitwidth(value.bitwidth)(value), emit


@intrinsic
def from_bits(_: Any, bits: Any) -> Emitter:
    """The float of the same width that has these bits."""
    result = types.float64 if bits.bitwidth == 64 else types.float32

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(bits), emit


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Emitter:
    """`coefficients[0] + coefficients[1] * x + ...` in fp64, unrolled, with fused multiply-adds."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        double = ir.DoubleType()
        kind = ir.FunctionType(double, [double] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.f64")
        *lower, total = cgutils.unpack_tuple(builder, args[1])
        for coefficient in reversed(lower):
            total = builder.call(multiply_add, [total, args[0], coefficient])
        return total

    return types.float64(types.float64, coefficients), emit
