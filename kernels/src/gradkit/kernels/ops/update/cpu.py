"""A traced rule on the CPU. LLVM drops the random bits that no format uses."""

import functools
import hashlib
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.cpu.intrinsics import helper, scratches_of
from gradkit.kernels.cpu.launch import read_scalar, run
from gradkit.kernels.cpu.memory import load, recall, stash, zero_past_end
from gradkit.kernels.cpu.programs import computing_elements, computing_numbers
from gradkit.kernels.cpu.spans import Loop, Span, over_span
from gradkit.kernels.cpu.vectors import Position, bits_of, with_bits
from gradkit.kernels.formats import cpu as formats
from gradkit.kernels.formats.cpu import RUN, random_words, scratch_for_run
from gradkit.kernels.ops.update.api import UpdateTensors
from gradkit.kernels.tracing.program import Program


def traced_update(
    tensors: UpdateTensors, program: Program, options: Sequence[Scalar], skip: Tensor | None
) -> None:
    if skip is not None and read_scalar(skip):
        return
    weights, grads, masters, moments, steps, scales, random_offsets = tensors
    dtypes = weights[0].dtype, masters[0].dtype if masters else None, *(each[0].dtype for each in moments)
    columns = [masters, grads, steps, *moments, *(scales or repeat(None, len(moments)))]
    numbers = tuple([float(read_scalar(each)) for each in options])
    run(_composed(program, *dtypes), weights, columns, numbers, integers=random_offsets or [0] * len(weights))


@functools.cache
def _composed(
    program: Program, dtype: torch.dtype, master_dtype: torch.dtype | None, *dtypes: torch.dtype
) -> Loop:
    load_master, store_master = formats.master_format(dtype, master_dtype)
    moments = list(map(formats.moment_format, dtypes, program.signed))
    is_coded, count = any(moment.is_coded for moment in moments), len(moments)
    store_moments = _storing(moments)

    @helper
    def load_weight(tensors: Any, at: Position) -> Any:
        return load_master(tensors[0], tensors[1], at)

    loads = [load_weight, _load_grad, *map(_loading, moments, range(count))]
    numbers_of = computing_numbers(program.numbers, dtype == torch.float64)
    results_at = computing_elements(program.elements, loads, dtype == torch.float64)

    @helper
    @over_span()
    def on_floats(at: Position, tensors: Any, numbers: Any, counters: Any) -> None:
        results, random = results_at(numbers, tensors, at), random_words(counters, at.start)
        store_master(tensors[0], tensors[1], at, results[0], random)
        store_moments(tensors[3], at, results[1:], random)

    @helper
    @over_span()
    def stash_results(
        at: Position, tensors: Any, numbers: Any, counters: Any, room: Any, randoms: Any
    ) -> None:
        results, i = results_at(numbers, tensors, at), at.start & RUN - 1
        for index in range(1 + count):
            stash(room[index], i, zero_past_end(results[index], at))
        stash(randoms, i, with_bits(random_words(counters, at.start)))

    @helper
    @over_span()
    def store_weights(at: Position, weight: Any, master: Any, values: Any, randoms: Any) -> None:
        i = at.start & RUN - 1
        store_master(weight, master, at, recall(values, i), bits_of(recall(randoms, i)))

    new_room = scratches_of(RUN, 1 + count)

    @helper
    def on_codes(span: Span, tensors: Any, numbers: Any, counters: Any) -> None:
        room, randoms = new_room(), scratch_for_run()
        for start in range(span.start, span.stop, RUN):
            part = Span(span.number, start, min(start + RUN, span.stop))
            for values in room[1:]:
                formats.clear_last_block(values, part)
            stash_results(part, tensors, numbers, counters, room, randoms)
            store_weights(part, tensors[0], tensors[1], room[0], randoms)
            store_moments(tensors[3], tensors[4], part, room[1:], randoms)

    update = on_codes if is_coded else on_floats
    first_scales, after_scales = 4 + count, 4 + 2 * count

    def loop(span: Span, *operands: Any) -> None:
        weight, master, grad, step = operands[:4]
        tensors = weight, master, grad, operands[4:first_scales], operands[first_scales:after_scales]
        random_offset, options = operands[after_scales:]
        done = _count_in(step)
        update(span, tensors, numbers_of(options, done + 1.0), formats.first_counters(random_offset, done))

    # The disk cache tells loops apart by name.
    loop.__name__ = f"update_{hashlib.sha256(repr(program).encode()).hexdigest()[:32]}"
    return loop


@helper
def _count_in(step: Any) -> Any:
    return 0.0 if step is None else step[0]


@helper
def _load_grad(tensors: Any, at: Position) -> Any:
    return load(tensors[2], at)


@functools.cache
def _loading(moment: formats.Moment, index: int) -> Loop:
    load_stored = moment.load

    @helper
    def load_moment(tensors: Any, at: Position) -> Any:
        return load_stored(tensors[3][index], tensors[4][index], at)

    return load_moment


def _storing(moments: Sequence[formats.Moment]) -> Loop:
    """Numba cannot loop over different types. So each helper stores the first, and calls the next."""
    if not moments:
        return _nothing
    store_first, store_rest = moments[0].store, _storing(moments[1:])

    @helper
    def store_floats(stored: Any, at: Position, values: Any, random: Any) -> None:
        store_first(stored[0], at, values[0], random)
        store_rest(stored[1:], at, values[1:], random)

    @helper
    def store_codes(stored: Any, scales: Any, part: Span, values: Any, randoms: Any) -> None:
        store_first(stored[0], scales[0], part, values[0], randoms)
        store_rest(stored[1:], scales[1:], part, values[1:], randoms)

    return store_codes if moments[0].is_coded else store_floats


@helper
def _nothing(*_: Any) -> tuple[()]:
    return ()
