"""Joining and splitting on the CPU."""

import functools
from typing import Any

from torch import Tensor

from gradkit.kernels.cpu.launch import read_scalar, run
from gradkit.kernels.cpu.memory import load, store
from gradkit.kernels.cpu.spans import Loop, over_span
from gradkit.kernels.cpu.vectors import Position
from gradkit.kernels.formats.cpu import first_counters, master_format, random_words


def join_master(value: Tensor, weight: Tensor, master: Tensor) -> None:
    run(_joining(master_format(weight.dtype, master.dtype).load), [value], [[weight], [master]])


def split_master(
    value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, random_offset: int
) -> None:
    loop = _splitting(master_format(weight.dtype, getattr(remainder, "dtype", None)).store)
    run(
        loop,
        [value],
        [[weight], None if remainder is None else [remainder]],
        random_offset,
        read_scalar(step),
    )


@functools.cache
def _joining(load_master: Loop) -> Loop:
    @over_span()
    def _join(at: Position, value: Any, weight: Any, master: Any) -> None:
        store(value, at, load_master(weight, master, at), False)

    return _join


@functools.cache
def _splitting(store_master: Loop) -> Loop:
    @over_span()
    def _split(
        at: Position, value: Any, weight: Any, remainder: Any, random_offset: int, step: float
    ) -> None:
        store_master(
            weight,
            remainder,
            at,
            load(value, at),
            random_words(first_counters(random_offset, step), at.start),
        )

    return _split
