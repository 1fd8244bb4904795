"""Running the jobs within a time limit, the most valuable first, with few processes on the GPU at a time."""

import contextlib
import itertools
import multiprocessing
import resource
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_checks import commands
from gpu_checks.commands import Command
from gpu_checks.outcome import Outcome, Status
from gpu_checks.parts import PARTS, Job
from gpu_checks.report import Report
from gpu_checks.trial import Check
from gpu_checks.world import World

# The parts that run in turn, and the share of the remaining time that each may take if others follow.
# A kernel's time means nothing unless it is right. The last two take long, and so come last.
PHASES = [
    (["kernels"], 0.35),
    (["time-kernels", "time-step"], 0.7),
    ([part for part in PARTS if not part.startswith(("kernels", "time-"))], 0.7),
    (["time-compiled", "time-ranks"], 1.0),
]


@dataclass(frozen=True)
class Settings:
    kind: str  # of device
    gpus: int
    folder: Path
    deadline: float  # by `time.monotonic`
    patience: float  # seconds for one check
    worlds: int  # side by side, except in timings
    short: bool


def run_jobs(jobs: Sequence[Job], settings: Settings, report: Report) -> None:
    (settings.folder / "logs").mkdir(exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an aborted rank would dump gigabytes
    possible = []
    for job in jobs:
        if reason := _lacks(job.work, settings.gpus):
            report.record(job, Outcome(Status.NOT_RUN, reason))
        else:
            possible.append(job)
    phase_of = {part: number for number, (parts, _) in enumerate(PHASES) for part in parts}
    phases: dict[int, list[Job]] = {}
    for job in possible:
        phases.setdefault(phase_of.get(job.part, 0), []).append(job)
    for number, own in sorted(phases.items()):
        share, now = 1 if number == max(phases) else PHASES[number][1], time.monotonic()
        _run_phase(own, now + (settings.deadline - now) * share, settings, report)


def _lacks(work: Check | Command, gpus: int) -> str:
    if isinstance(work, Command):
        return work.lacks(gpus)
    return "it needs a GPU" if work.needs_gpu and not gpus else ""


def _queues(jobs: Sequence[Job]) -> Iterator[tuple[str, list[Job]]]:
    """One for each size of world, and then one for each command."""
    checks = [job for job in jobs if isinstance(job.work, Check)]
    for ranks in sorted({job.ranks for job in checks}):
        own = [job for job in checks if job.ranks == ranks]
        parts = [list(part) for _, part in itertools.groupby(own, lambda job: job.part)]
        yield f"{own[0].part}-on-{ranks}", _in_turn(parts)
    yield from ((job.part, [job]) for job in jobs if isinstance(job.work, Command))


def _in_turn(parts: Iterable[list[Job]]) -> list[Job]:
    """So that a part in which every check hangs does not take all the time of the later ones."""
    return [job for turn in itertools.zip_longest(*parts) for job in turn if job]


def _run_phase(jobs: Sequence[Job], end: float, settings: Settings, report: Report) -> None:
    queues = deque(_queues(jobs))

    def serve() -> None:
        with contextlib.suppress(IndexError):  # none is left
            while True:
                _run_queue(*queues.popleft(), end, settings, report)

    worlds = 1 if jobs[0].is_timed else settings.worlds
    threads = [threading.Thread(target=serve, daemon=True) for _ in range(worlds)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt:
        _interrupted.set()
        for group in list(commands.running):
            commands.end(group)
        for process in multiprocessing.active_children():
            process.kill()
        raise


_interrupted = threading.Event()


def _run_queue(name: str, jobs: list[Job], end: float, settings: Settings, report: Report) -> None:
    logs, world = settings.folder / "logs", None
    for job in jobs:
        if (left := end - time.monotonic()) <= 0 or _interrupted.is_set():
            break
        report.record(job, Outcome(Status.OUT_OF_TIME, "it was running when this was written"))
        try:
            if isinstance(job.work, Command):
                outcome = job.work.run(logs / f"{job.work.name.replace(' ', '-')}.log", left)
            else:
                world = world or World(job.ranks, settings.kind, logs / name, short=settings.short)
                is_slow = job.part == "time-compiled"  # torch.compile may take minutes
                outcome = world.run(job.work, left if is_slow else min(left, settings.patience))
        except Exception:
            outcome = Outcome(Status.FAILED, "it could not be started", traceback.format_exc())
        if not _interrupted.is_set():
            report.record(job, outcome)
    if world:
        world.close()
