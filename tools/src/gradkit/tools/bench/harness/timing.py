"""Timing contenders in turn, so that a noisy machine slows them all alike."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from gradkit.tools.bench.harness.workload import ACTIVITY, Run, Workload
from gradkit.tools.bench.torch_private import keep_gpu_busy

T = TypeVar("T")

WARM_UP_RUNS = 2
GPU_CACHE_BYTES = 256 << 20  # several times the L2 of an H100
# torch's threads spin for a while after each operation, which would slow whoever is timed next.
OPENMP_SPIN_SECONDS = 0.02
LEAST_HEAD_START = 1e-3  # seconds

YARDSTICK = ""  # its key among the contenders' times


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    seconds: float  # the median
    spread: float  # between the quartiles, as a share of the median
    ratio: float  # this time over gradkit's: the median of the ratios of each round
    gigabytes_per_second: float | None
    share_of_memory_limit: float | None
    bytes_per_parameter: float | None
    wire: str | None = None
    precision: str | None = None
    collectives: int | None = None


def measure(workload: Workload, device: torch.device, repeats: int) -> list[Result]:
    """Checks every contender, then times it. Where there are several ranks, the slowest counts."""
    check_all(workload)
    rounds = in_turn(workload, repeats, functools.partial(elapsed, flush=cache_flusher(device)))
    table = torch.tensor(list(rounds.values()), dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(table, dist.ReduceOp.MAX)
    times = dict(zip(rounds, table.tolist(), strict=True))
    return [_summary(workload, name, times) for name in workload.contenders]


def check_all(workload: Workload) -> None:
    for name in workload.contenders:
        ACTIVITY.info("checking %s", name)
        workload.check(name)


def in_turn(workload: Workload, repeats: int, clock: Callable[[Run], T]) -> dict[str, list[T]]:
    """What `clock` reads in each round after the warm-up, for each contender and the yardstick."""
    runs = dict(workload.contenders)
    if workload.yardstick:
        runs[YARDSTICK] = workload.yardstick
    readings: dict[str, list[T]] = {name: [] for name in runs}
    ACTIVITY.info("timing")
    for done in range(WARM_UP_RUNS + repeats):
        ACTIVITY.debug("round %d of %d", done + 1, WARM_UP_RUNS + repeats)
        for name, run in runs.items():
            workload.prepare.get(name, workload.before)()
            readings[name].append(clock(run))
            workload.after()
    return {name: values[WARM_UP_RUNS:] for name, values in readings.items()}


def cache_flusher(device: torch.device) -> torch.Tensor | None:
    """Memory that, once written, has pushed all else out of a GPU's cache. None for a CPU."""
    return torch.empty(GPU_CACHE_BYTES, dtype=torch.uint8, device=device) if device.type == "cuda" else None


def elapsed(run: Run, flush: torch.Tensor | None) -> float:
    """Seconds until the work is done. A GPU's include those in which it waits for Python to launch more."""
    if flush is None and torch.get_num_threads() > 1:
        time.sleep(OPENMP_SPIN_SECONDS)
    if dist.is_initialized():
        dist.barrier()
    if flush is None:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _summary(workload: Workload, name: str, times: dict[str, list[float]]) -> Result:
    seconds = statistics.median(times[name])
    low, _, high = statistics.quantiles(times[name], n=4, method="inclusive")
    wire, precision = workload.numerics.get(name, (None, None))
    return Result(
        workload=workload.name,
        contender=name,
        seconds=seconds,
        spread=(high - low) / seconds,
        ratio=median_ratio(times[name], next(iter(times.values()))),
        gigabytes_per_second=None if workload.nbytes is None else workload.nbytes / seconds / 1e9,
        share_of_memory_limit=median_ratio(times[YARDSTICK], times[name]) if YARDSTICK in times else None,
        bytes_per_parameter=workload.bytes_per_parameter.get(name),
        wire=wire,
        precision=precision,
        collectives=workload.collectives.get(name),
    )


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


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
    """As `measure`, for one rank, but it times a GPU's work and the Python that launches it apart."""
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
