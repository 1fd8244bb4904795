"""Running the jobs within a time limit: the checks side by side, and then the timings alone."""

import itertools
import multiprocessing
import resource
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_checks import commands
from gpu_checks.commands import Command
from gpu_checks.outcome import Outcome, Status
from gpu_checks.parts import Job
from gpu_checks.report import Report
from gpu_checks.trial import Check
from gpu_checks.world import World

SHARE_OF_CHECKS = 0.6  # of the time, where timings follow. They get whatever the checks leave.


@dataclass(frozen=True)
class Settings:
    kind: str  # of device
    gpus: int
    folder: Path
    deadline: float  # by `time.monotonic`
    patience: float  # seconds for one check
    worlds: int  # of each size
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
    timed = [job for job in possible if job.is_timed]
    now = time.monotonic()
    checks_end = now + (settings.deadline - now) * (SHARE_OF_CHECKS if timed else 1)
    queues = _side_by_side([job for job in possible if not job.is_timed], settings.worlds)
    _run_queues(queues, checks_end, settings, report)
    _run_queues({"timings": timed}, settings.deadline, settings, report)


def _lacks(work: Check | Command, gpus: int) -> str:
    if isinstance(work, Command):
        return work.lacks(gpus)
    return "it needs a GPU" if work.needs_gpu and not gpus else ""


def _side_by_side(jobs: Sequence[Job], worlds: int) -> dict[str, list[Job]]:
    """A queue for each command and each world. The same flags always give a world the same checks."""
    queues = {job.part: [job] for job in jobs if isinstance(job.work, Command)}
    for ranks in sorted({job.ranks for job in jobs}):
        checks = [job for job in jobs if job.ranks == ranks and isinstance(job.work, Check)]
        parts = [list(part) for _, part in itertools.groupby(checks, lambda job: job.part)]
        for index in range(worlds):
            queues[f"world-{index}-of-{ranks}"] = _in_turn(part[index::worlds] for part in parts)
    return queues


def _in_turn(parts: Iterable[list[Job]]) -> list[Job]:
    """So that a part in which every check hangs does not take all the time of the later ones."""
    return [job for turn in itertools.zip_longest(*parts) for job in turn if job]


def _run_queues(queues: dict[str, list[Job]], end: float, settings: Settings, report: Report) -> None:
    threads = [
        threading.Thread(target=_run_queue, args=(name, jobs, end, settings, report), daemon=True)
        for name, jobs in queues.items()
    ]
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
                if world:
                    world.close()
                outcome = job.work.run(logs / f"{job.work.name.replace(' ', '-')}.log", left)
            else:
                world = world or World(job.ranks, settings.kind, logs / name, short=settings.short)
                # Nothing waits behind the timings, and torch.compile may take minutes.
                outcome = world.run(job.work, left if job.is_timed else min(left, settings.patience))
        except Exception:
            outcome = Outcome(Status.FAILED, "it could not be started", traceback.format_exc())
        if not _interrupted.is_set():
            report.record(job, outcome)
    if world:
        world.close()
