"""Timing contenders in turn, so that a noisy machine slows them all alike."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from gradkit.tools.bench.activity import ACTIVITY
from gradkit.tools.bench.workload import Run, Workload

T = TypeVar("T")

WARM_UP_RUNS = 2
GPU_CACHE_BYTES = 256 << 20  # several times the L2 of an H100
# torch's threads spin for a while after each operation, which would slow whoever is timed next.
OPENMP_SPIN_SECONDS = 0.02

YARDSTICK = ""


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
    runs = {**workload.contenders, **({YARDSTICK: workload.yardstick} if workload.yardstick else {})}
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
