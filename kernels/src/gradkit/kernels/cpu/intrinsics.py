"""The operations that the loops need and Numba lacks."""

import functools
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
# To the fp16 codes of a compact tensor, and to its exponents.
COMPACT_POINTER = types.Tuple([types.CPointer(types.int16), types.CPointer(types.uint8)])
OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}  # no test for zero before each division

_Function = TypeVar("_Function", bound=Callable[..., Any])


def helper(function: _Function) -> _Function:
    """Lets loops call a function."""
    jitted: _Function = numba.njit(function, no_cpython_wrapper=True, forceinline=True, **OPTIONS)
    return jitted


def instruction(signature_for: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an intrinsic of `emit(builder, *values)`, which gets LLVM's values and returns one.

    `signature_for` gets the Numba types of a call's arguments. They are converted to those that it names.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)
        def typed(_: Any, *kinds: Any) -> Emitter:
            return signature_for(*kinds), lambda context, builder, _, values: emit(builder, *values)

        return intrinsic(typed)

    return declare


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def prefer_wide_vectors(builder: Any) -> None:
    """Lets the function being built use all of AVX-512, where LLVM would stop at half."""
    # llvmlite's own `add` knows no such name.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


@instruction(types.int64)
def take_number(builder: Any, counter: Any) -> Any:
    """`counter[0]`, which is advanced atomically."""
    prefer_wide_vectors(builder)
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


@intrinsic
def data_of(_: Any, array: Any) -> Emitter:
    """A pointer to the first element of an array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


def pointer_reader(elements: list[Any]) -> Callable[..., Any]:
    """`read(table, first, stride)`: a tuple of pointers to these element types, from `table[first::stride]`.

    An element type of None takes no place in the table, and gives None. One of int64 gives the word itself.
    `COMPACT_POINTER` takes two.
    """
    special = {None: types.none, types.int64: types.int64, COMPACT_POINTER: COMPACT_POINTER}
    kinds = [special[each] if each in special else types.CPointer(each) for each in elements]
    result = types.Tuple(kinds)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        table, position, stride = args

        def take(kind: Any) -> Any:
            nonlocal position
            if kind == types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, list(map(take, kind)))
            word, position = builder.load(builder.gep(table, [position])), builder.add(position, stride)
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        return take(result)

    def read(_: Any, table: Any, first: Any, stride: Any) -> Emitter:
        return result(table, types.int64, types.int64), emit

    return intrinsic(read)


@instruction(lambda pointer, _: pointer(pointer, types.int64))
def shifted(builder: Any, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`."""
    return builder.gep(pointer, [index])


@instruction(lambda pointer, _: types.CPointer(types.float32)(pointer, types.int64))
def floats_at(builder: Any, pointer: Any, index: Any) -> Any:
    """The same, as a pointer to fp32."""
    return builder.bitcast(builder.gep(pointer, [index]), ir.FloatType().as_pointer())


def scratch_of(size: int) -> Callable[..., Any]:
    """`scratch()`: a pointer to that many fp32 values on the stack."""

    @instruction(types.CPointer(types.float32))
    def scratch(builder: Any) -> Any:
        return _on_stack(builder, size)

    return scratch


def scratches_of(size: int, count: int) -> Callable[..., Any]:
    """`scratches()`: a tuple of `count` such pointers."""

    @instruction(types.UniTuple(types.CPointer(types.float32), count))
    def scratches(builder: Any) -> Any:
        return cgutils.pack_array(builder, [_on_stack(builder, size) for _ in range(count)])

    return scratches


def _on_stack(builder: Any, size: int) -> Any:
    memory = cgutils.alloca_once(builder, ir.FloatType(), size=size)
    memory.align = CACHE_LINE
    return memory


@instruction(types.void)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@instruction(lambda *_: types.float64(types.float64, types.float64))
def add_in_any_order(builder: Any, total: Any, value: Any) -> Any:
    """An fp64 addition that LLVM may spread over vector lanes. `fastmath` would loosen the whole function."""
    prefer_wide_vectors(builder)
    return builder.fadd(total, value, flags=("reassoc",))


@instruction(lambda value: types.Integer.from_bitwidth(value.bitwidth)(value))
def magnitude_bits(builder: Any, value: Any) -> Any:
    """The bits of `abs(value)`. They sort as magnitudes do, NaN last, and their maximum vectorises."""
    prefer_wide_vectors(builder)
    integer = ir.IntType(64 if value.type == ir.DoubleType() else 32)
    return builder.and_(builder.bitcast(value, integer), integer((1 << integer.width - 1) - 1))


@instruction(lambda bits: (types.float64 if bits.bitwidth == 64 else types.float32)(bits))
def from_bits(builder: Any, bits: Any) -> Any:
    """The float of the same width that has these bits."""
    return builder.bitcast(bits, ir.DoubleType() if bits.type.width == 64 else ir.FloatType())


@instruction(lambda _, coefficients: types.float64(types.float64, coefficients))
def polynomial(builder: Any, x: Any, coefficients: Any) -> Any:
    """`coefficients[0] + coefficients[1] * x + ...` in fp64, unrolled, with fused multiply-adds."""
    *lower, total = cgutils.unpack_tuple(builder, coefficients)
    for coefficient in reversed(lower):
        total = call_llvm(builder, "fmuladd.f64", x.type, total, x, coefficient)
    return total
