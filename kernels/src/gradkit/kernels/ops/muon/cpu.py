"""Muon's first pass on the CPU."""

import functools
from typing import Any

from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.cpu.intrinsics import helper
from gradkit.kernels.cpu.launch import operand, read_scalar, run
from gradkit.kernels.cpu.memory import load, stash, store
from gradkit.kernels.cpu.spans import Loop, Span, over_span
from gradkit.kernels.cpu.vectors import Position, lanes_like, with_bits
from gradkit.kernels.formats import cpu as formats
from gradkit.kernels.formats.cpu import RUN, random_words, scratch_for_run
from gradkit.kernels.ops.muon.api import Momenta


def push_momenta(
    tensors: Momenta, momentum: float, nesterov: bool, factor: Scalar, skip: Tensor | None
) -> None:
    if skip is None or not read_scalar(skip):
        grads, momenta, scales, directions, steps, random_offsets = tensors
        numbers = (operand(number, momenta[0]) for number in (factor, 1 - momentum, momentum))
        loop = _pushing(formats.moment_format(momenta[0].dtype, is_mean=True))
        run(
            loop,
            momenta,
            [scales, grads, directions, steps],
            *numbers,
            bool(nesterov),
            integers=random_offsets,
        )


@helper
def _counters(random_offset: int, step: Any) -> Any:
    return formats.first_counters(random_offset, 0.0 if step is None else step[0])


@functools.cache
def _pushing(moments: formats.Moment) -> Loop:
    load_mean, store_mean = moments.load, moments.store

    @helper
    def pushed(at: Position, tensors: Any, numbers: Any) -> Any:
        (stored, scales, grad, direction), (factor, rate, momentum, nesterov) = tensors, numbers
        scaled, mean = lanes_like(factor, load(grad, at)) * factor, load_mean(stored, scales, at)
        new = mean + (scaled - mean) * rate
        store(direction, at, scaled + (new - scaled) * momentum if nesterov else new, False)
        return new

    @helper
    @over_span()
    def on_floats(at: Position, tensors: Any, numbers: Any, counters: Any) -> None:
        store_mean(tensors[0], at, pushed(at, tensors, numbers), random_words(counters, at.start))

    @helper
    @over_span()
    def stash_means(
        at: Position, tensors: Any, numbers: Any, counters: Any, means: Any, randoms: Any
    ) -> None:
        stash(means, at.start & RUN - 1, pushed(at, tensors, numbers))
        stash(randoms, at.start & RUN - 1, with_bits(random_words(counters, at.start)))

    @helper
    def on_codes(span: Span, tensors: Any, numbers: Any, counters: Any) -> None:
        means, randoms = scratch_for_run(), scratch_for_run()
        for start in range(span.start, span.stop, RUN):
            part = Span(span.number, start, min(start + RUN, span.stop))
            formats.clear_last_block(means, part)
            stash_means(part, tensors, numbers, counters, means, randoms)
            store_mean(tensors[0], tensors[1], part, means, randoms)

    update = on_codes if moments.is_coded else on_floats

    def _push(span: Span, *operands: Any) -> None:
        tensors, (step, random_offset), numbers = operands[:4], operands[4:6], operands[6:]
        update(span, tensors, numbers, _counters(random_offset, step))

    return _push
