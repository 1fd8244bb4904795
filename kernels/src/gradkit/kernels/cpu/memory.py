"""Loads and stores of any dtype. `at` is a `Whole` or a `Rest`; `load` also takes an index, for one value."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradkit.kernels.cpu.formats import narrow, rounds_to, widen
from gradkit.kernels.cpu.intrinsics import CACHE_LINE, Emitter, intrinsic, prefer_wide_vectors
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.vectors import LANES, Rest, Vector, converted
from gradkit.kernels.cpu.words import WORDS, Words

_WORD = ir.IntType(32)


@intrinsic
def load(_: Any, pointer: Any, at: Any) -> Emitter:
    """`pointer[at]` as fp32, or as fp64 if that is what is stored."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return widen(context, builder, _read(builder, pointer, at, *args), pointer.dtype)

    return _loaded_type(pointer, at)(pointer, at), emit


@intrinsic
def load_unless_rounded(_: Any, pointer: Any, at: Any, precise: Any) -> Emitter:
    """As `load` of 16 bits, but the fp32 `precise` wherever those are its rounding."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        loaded = widen(context, builder, _read(builder, pointer, at, *args[:2]), pointer.dtype)
        return builder.select(rounds_to(context, builder, args[2], loaded, pointer.dtype), args[2], loaded)

    return precise(pointer, at, precise), emit


@intrinsic
def store(_: Any, pointer: Any, at: Any, value: Any, streaming: Any) -> Emitter:
    """`pointer[at] = value`, rounded to nearest even. fp64 reaches 16 bits through fp32.

    Returns what `load` would now. With `streaming`, a `Whole` of a tensor that starts a cache line goes past
    the cache, which saves reading it first. Other threads see such a store only after a `fence`.
    """
    result = _loaded_type(pointer, at)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored = narrow(context, builder, converted(context, builder, args[2], value, result), pointer.dtype)
        target, size = _address(builder, at, *args[:2]), pointer.dtype.bitwidth // 8
        if at.instance_class is Rest:
            _copy_rest(builder, target, cgutils.alloca_once_value(builder, stored), args[1], size)
            stored = _read(builder, pointer, at, *args[:2])
        else:
            target = builder.bitcast(target, stored.type.as_pointer())
            offset = builder.and_(builder.ptrtoint(args[0], _WORD), _WORD(CACHE_LINE - 1))
            streams = builder.and_(args[3], cgutils.is_null(builder, offset))
            with builder.if_else(streams) as (past_the_cache, through_it):
                with past_the_cache:
                    written = builder.store(stored, target, align=min(CACHE_LINE, LANES * size))
                    written.set_metadata("nontemporal", builder.module.add_metadata([_WORD(1)]))
                with through_it:
                    builder.store(stored, target, align=size)
        return widen(context, builder, stored, pointer.dtype)

    return result(pointer, at, value, types.boolean), emit


def _word_loader(extend: Callable[..., Any]) -> Callable[..., Any]:
    def load_words(_: Any, pointer: Any, at: Any) -> Emitter:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return extend(builder, _read(builder, pointer, at, *args), WORDS)

        return Words()(pointer, at), emit

    return intrinsic(load_words)


load_signed, load_unsigned = _word_loader(ir.IRBuilder.sext), _word_loader(ir.IRBuilder.zext)


@intrinsic
def store_words(_: Any, pointer: Any, at: Any, words: Any) -> Emitter:
    """Stores the low bits of each."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        stored = builder.trunc(args[2], ir.VectorType(args[0].type.pointee, LANES))
        target, size = _address(builder, at, *args[:2]), pointer.dtype.bitwidth // 8
        if at.instance_class is Rest:
            _copy_rest(builder, target, cgutils.alloca_once_value(builder, stored), args[1], size)
        else:
            builder.store(stored, builder.bitcast(target, stored.type.as_pointer()), align=size)

    return types.void(pointer, at, words), emit


@intrinsic
def stash(_: Any, scratch: Any, index: Any, value: Any) -> Emitter:
    """Puts an fp32 vector into the stack's memory, for a later loop to `recall`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer()))

    return types.void(scratch, types.int64, value), emit


@intrinsic
def recall(_: Any, scratch: Any, index: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(builder.gep(args[0], [args[1]]), lanes.as_pointer()))

    return Vector(types.float32)(scratch, types.int64), emit


def _loaded_type(pointer: Any, at: Any) -> Any:
    wide = types.float64 if pointer.dtype == types.float64 else types.float32
    return wide if isinstance(at, types.Integer) else Vector(wide)


def _address(builder: Any, at: Any, pointer: Any, place: Any) -> Any:
    return builder.gep(pointer, [place if isinstance(at, types.Integer) else builder.extract_value(place, 0)])


def _read(builder: Any, kind: Any, at: Any, pointer: Any, place: Any) -> Any:
    prefer_wide_vectors(builder)
    source, size = _address(builder, at, pointer, place), kind.dtype.bitwidth // 8
    if isinstance(at, types.Integer):
        return builder.load(source)
    lanes = ir.VectorType(pointer.type.pointee, LANES)
    if at.instance_class is Rest:
        padded = cgutils.alloca_once_value(builder, lanes(None))
        _copy_rest(builder, padded, source, place, size)
        return builder.load(padded)
    for offset in range(0, LANES * size, CACHE_LINE):
        _prefetch(builder, source, FETCHING.bytes_ahead + offset)
    return builder.load(builder.bitcast(source, lanes.as_pointer()), align=size)


def _copy_rest(builder: Any, target: Any, source: Any, rest: Any, size: int) -> None:
    cgutils.raw_memcpy(builder, target, source, builder.extract_value(rest, 1), size)


def _prefetch(builder: Any, source: Any, offset: int) -> None:
    """Past the end of a tensor this does no harm."""
    address = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [address, _WORD, _WORD, _WORD])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    line = builder.gep(builder.bitcast(source, address), [_WORD(offset)])
    builder.call(function, [line, _WORD(0), _WORD(3), _WORD(1)])  # to read, into every cache, as data


@intrinsic
def shifted(_: Any, pointer: Any, index: Any) -> Emitter:
    """The address of `pointer[index]`."""
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])
