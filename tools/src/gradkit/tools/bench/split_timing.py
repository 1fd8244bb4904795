"""Timing a GPU's work and the Python that launches it apart."""

import functools
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradkit.tools.bench.timing import YARDSTICK, cache_flusher, check_all, elapsed, in_turn, median_ratio
from gradkit.tools.bench.torch_private import keep_gpu_busy
from gradkit.tools.bench.workload import Run, Workload

LEAST_HEAD_START = 1e-3  # seconds


@dataclass(frozen=True)
class SplitResult:
    """Medians of the rounds. On a CPU, the host is the device."""

    workload: str
    contender: str
    device_seconds: float  # with everything launched before the device begins
    python_seconds: float  # until the call returns
    seconds: float  # with no head start for the host, as `gradkit bench` times it
    device_ratio: float  # over gradkit's
    ratio: float
    share_of_memory_limit: float | None  # by device time
    is_apart: bool  # if not, the host waited or the queue was full, and each time holds some of the other


class _Reading(NamedTuple):
    device: float
    python: float
    is_apart: bool


def measure_apart(workload: Workload, device: torch.device, repeats: int) -> list[SplitResult]:
    """Checks every contender, then times it. For one rank."""
    check_all(workload)
    flush = cache_flusher(device)
    whole = in_turn(workload, repeats, functools.partial(elapsed, flush=flush))
    head_start = LEAST_HEAD_START + 2 * max(map(statistics.median, whole.values()))
    apart = in_turn(workload, repeats, functools.partial(_read, flush=flush, head_start=head_start))
    busy = {name: [reading.device for reading in readings] for name, readings in apart.items()}
    ours = next(iter(workload.contenders))
    return [
        SplitResult(
            workload=workload.name,
            contender=name,
            device_seconds=statistics.median(busy[name]),
            python_seconds=statistics.median(reading.python for reading in apart[name]),
            seconds=statistics.median(whole[name]),
            device_ratio=median_ratio(busy[name], busy[ours]),
            ratio=median_ratio(whole[name], whole[ours]),
            share_of_memory_limit=median_ratio(busy[YARDSTICK], busy[name]) if YARDSTICK in busy else None,
            is_apart=2 * sum(reading.is_apart for reading in apart[name]) > repeats,
        )
        for name in workload.contenders
    ]


def _read(run: Run, flush: torch.Tensor | None, head_start: float) -> _Reading:
    if flush is None:
        seconds = elapsed(run, None)
        return _Reading(seconds, seconds, is_apart=False)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.zero_()
    keep_gpu_busy(head_start)
    start.record()
    began = time.perf_counter()
    run()
    python = time.perf_counter() - began
    end.record()
    is_apart = not start.query()
    end.synchronize()
    return _Reading(start.elapsed_time(end) / 1000, python, is_apart)
