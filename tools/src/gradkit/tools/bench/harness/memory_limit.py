"""The least time in which a device moves a kernel's bytes."""

import functools
import importlib.util
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

from gradkit import kernels
from gradkit.tools.bench.harness.workload import Run

_TRIALS = 3


class Traffic(NamedTuple):
    """The bytes of an element in each tensor that a kernel visits. Each kind costs a CPU a different time."""

    read: Sequence[float] = ()
    updated: Sequence[float] = ()  # read, and written back to the same place
    written: Sequence[float] = ()

    @property
    def total(self) -> float:
        return sum(self.read) + 2 * sum(self.updated) + sum(self.written)


def memory_yardstick(elements: int, traffic: Traffic, device: torch.device) -> Run:
    """On a CPU, the fastest of several loops with that very traffic. On a GPU, a copy of as many bytes.

    It is made in its first run, which is a warm-up, so a workload that is only checked costs nothing.
    """
    make = functools.cache(
        functools.partial(_fastest_loop if device.type == "cpu" else _copy, elements, traffic, device)
    )
    return lambda: make()()


def _copy(elements: int, traffic: Traffic, device: torch.device) -> Run:
    values = torch.ones(max(1, int(elements * traffic.total) // 8), device=device)
    return functools.partial(torch.empty_like(values).copy_, values)


def _fastest_loop(elements: int, traffic: Traffic, device: torch.device) -> Run:
    if importlib.util.find_spec("numba") is None:
        return _copy(elements, traffic, device)
    with kernels.use_backend("cpu") as backend:
        ways_to_move = cast(Any, backend).ways_to_move
    whole = Traffic(*([width for size in kind for width in _widths(size)] for kind in traffic))
    # The length makes up for the parts of a byte that were rounded away, such as the scales of blocks.
    ways: list[Run] = ways_to_move(max(1, round(elements * traffic.total / whole.total)), *whole)
    times = [list(map(_seconds, ways)) for _ in range(_TRIALS)]
    return min(zip(ways, map(min, *times), strict=True), key=lambda pair: pair[1])[0]


def _widths(size: float) -> list[int]:
    """The loops take elements of 4, 2 and 1 bytes, so a wider one counts as several."""
    fours, rest = divmod(round(size), 4)
    return [4] * fours + [2] * (rest // 2) + [1] * (rest % 2)


def _seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started
