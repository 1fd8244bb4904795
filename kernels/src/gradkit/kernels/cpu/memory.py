"""Loads and stores of any dtype. `at` is a `Whole` or a `Rest`; `load` also takes an index, for one value."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradkit.kernels.compact import BLOCK_BITS
from gradkit.kernels.cpu import intrinsics
from gradkit.kernels.cpu.casts import narrow, rounds_to, widen
from gradkit.kernels.cpu.intrinsics import CACHE_LINE, COMPACT_POINTER, Emitter, instruction, intrinsic
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.vectors import FLOATS, LANES, WORDS, Rest, Vector

_WORD = ir.IntType(32)


@intrinsic
def load(_: Any, pointer: Any, at: Any) -> Emitter:
    """`pointer[at]` as fp32, or as fp64 if that is what is stored."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return widen(context, builder, _read(builder, pointer, at, *args), pointer.dtype)

    def emit_compact(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (codes, exponents), kind = cgutils.unpack_tuple(builder, args[0]), pointer[0]
        index = args[1] if isinstance(at, types.Integer) else builder.extract_value(args[1], 0)
        exponent = builder.load(builder.gep(exponents, [builder.lshr(index, index.type(BLOCK_BITS))]))
        power = builder.bitcast(builder.shl(builder.zext(exponent, _WORD), _WORD(23)), ir.FloatType())
        values = widen(context, builder, _read(builder, kind, at, codes, args[1]), kind.dtype)
        return builder.fmul(values, context.cast(builder, power, types.float32, signature.return_type))

    if pointer == COMPACT_POINTER:
        return _loaded_type(pointer[0], at)(pointer, at), emit_compact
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
        stored = narrow(context, builder, args[2], pointer.dtype)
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

    return result(pointer, at, result, types.boolean), emit


def _word_loader(extend: Callable[..., Any]) -> Callable[..., Any]:
    def load_words(_: Any, pointer: Any, at: Any) -> Emitter:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return extend(builder, _read(builder, pointer, at, *args), ir.VectorType(_WORD, LANES))

        return WORDS(pointer, at), emit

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
def zero_past_end(_: Any, values: Any, at: Any) -> Emitter:
    """The lanes that a `Rest` does not store become zero."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if at.instance_class is not Rest:
            return args[0]
        length = context.cast(builder, builder.extract_value(args[1], 1), at[1], WORDS)
        exists = builder.icmp_signed("<", length.type(list(range(LANES))), length)
        return builder.select(exists, args[0], args[0].type(None))

    return values(values, at), emit


@instruction(lambda scratch, *_: types.void(scratch, types.int64, FLOATS))
def stash(builder: Any, scratch: Any, index: Any, value: Any) -> None:
    """Puts an fp32 vector into the stack's memory, for a later loop to `recall`."""
    builder.store(value, builder.bitcast(builder.gep(scratch, [index]), value.type.as_pointer()))


@instruction(lambda scratch, _: FLOATS(scratch, types.int64))
def recall(builder: Any, scratch: Any, index: Any) -> Any:
    lanes = ir.VectorType(ir.FloatType(), LANES)
    return builder.load(builder.bitcast(builder.gep(scratch, [index]), lanes.as_pointer()))


@instruction(lambda pointer, _: types.void(pointer, types.int64))
def fetch_ahead(builder: Any, pointer: Any, index: Any) -> None:
    """What `load` does in passing, for memory that is only stored to, and not past the cache."""
    _prefetch(builder, builder.gep(pointer, [index]), FETCHING.bytes_ahead)


def _loaded_type(pointer: Any, at: Any) -> Any:
    wide = types.float64 if pointer.dtype == types.float64 else types.float32
    return wide if isinstance(at, types.Integer) else Vector(wide)


def _address(builder: Any, at: Any, pointer: Any, place: Any) -> Any:
    return builder.gep(pointer, [place if isinstance(at, types.Integer) else builder.extract_value(place, 0)])


def _read(builder: Any, kind: Any, at: Any, pointer: Any, place: Any) -> Any:
    intrinsics.prefer_wide_vectors(builder)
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
    line = builder.gep(builder.bitcast(source, ir.IntType(8).as_pointer()), [_WORD(offset)])
    to_read, into_every_cache, as_data = _WORD(0), _WORD(3), _WORD(1)
    intrinsics.call_llvm(builder, "prefetch.p0", ir.VoidType(), line, to_read, into_every_cache, as_data)
