"""Ranks that run one check after another, and start afresh after one that raised, died or hung."""

import functools
import gc
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from gpu_checks import cuda
from gpu_checks.outcome import Outcome, Status
from gpu_checks.trial import Check, Comparison, Trial
from gradkit.core.internal import Team
from testing.nccl import START_METHOD, join_nccl, join_through_tcp, serve
from testing.ranks import RankFailure, RankPools

MOST_WRONG_SHOWN = 12  # a rank
MOST_OUTPUT = 4000  # characters a rank


class World:
    def __init__(self, ranks: int, kind: str, logs: Path, *, short: bool) -> None:
        self._ranks, self._kind, self._short = ranks, kind, short
        self._logs = [logs.with_name(f"{logs.name}-rank-{rank}.log") for rank in range(ranks)]
        for log in self._logs:
            log.write_bytes(b"")
        self._store = serve()
        join = functools.partial(_join, kind, self._logs, self._store.port)
        self._pools = RankPools(join, START_METHOD if kind == "cuda" else "forkserver")

    def run(self, check: Check, seconds: float) -> Outcome:
        began, printed = time.monotonic(), [log.stat().st_size for log in self._logs]
        try:
            with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
                trials = self._pools(
                    self._ranks, _run, check, self._kind, folder, self._short, timeout=seconds
                )
        except RankFailure as failure:
            details, took = str(failure) + self._output_since(printed), time.monotonic() - began
            if took >= seconds:
                return Outcome(Status.OUT_OF_TIME, f"stopped after {seconds:.0f} s", details, took)
            return Outcome(Status.FAILED, "a rank raised or died", details, took)
        if check.spoils_ranks:
            self.close()
        return _judge(trials, time.monotonic() - began)

    def close(self) -> None:
        self._pools.close()

    def _output_since(self, offsets: list[int]) -> str:
        texts = [
            log.read_bytes()[offset:].decode(errors="replace")[-MOST_OUTPUT:]
            for log, offset in zip(self._logs, offsets, strict=True)
        ]
        return "".join(f"\n--- rank {rank} printed:\n{text}" for rank, text in enumerate(texts) if text)


def _judge(trials: list[Trial], seconds: float) -> Outcome:
    if not all(trial.comparisons for trial in trials):
        return Outcome(Status.FAILED, "it compared nothing", seconds=seconds)
    wrong = [[each for each in trial.comparisons if not each.holds] for trial in trials]
    every = [each for trial in trials for each in trial.comparisons]
    if any(wrong):
        lines = [
            f"rank {rank}: {_told(each)}"
            for rank, some in enumerate(wrong)
            for each in some[:MOST_WRONG_SHOWN]
        ]
        note = f"{sum(map(len, wrong))} of {len(every)} comparisons are wrong"
        return Outcome(Status.FAILED, note, "\n".join(lines), seconds)
    note = f"{len(every)} comparison{'s' * (len(every) > 1)}"
    if inexact := [each for each in every if each.allowed]:
        closest = max(inexact, key=lambda each: each.error / each.allowed)
        note += f"; at worst {closest.error:.1e} of {closest.allowed:.1e} allowed"
    return Outcome(Status.PASSED, note, seconds=seconds, timings=trials[0].timings)


def _told(wrong: Comparison) -> str:
    if wrong.error == float("inf") and not wrong.allowed:
        return f"it is not so that {wrong.what}"
    return f"{wrong.what} is off by {wrong.error:.2g}, and {wrong.allowed:.2g} is allowed"


def _join(kind: str, logs: list[Path], port: int, rank: int, ranks: int, name: str) -> None:
    with logs[rank].open("ab") as log:
        for descriptor in (1, 2):  # NCCL writes to these, past `sys.stdout`
            os.dup2(log.fileno(), descriptor)
    if kind == "cuda":
        # The GPU stands idle while the CPU works out the answers in fp64.
        torch.set_num_threads(min(8, max(1, len(os.sched_getaffinity(0)) // (2 * ranks))))
        return join_nccl(port, rank, ranks, name)
    # Hosts then meet through the store, as they do in a world of NCCL alone.
    mock.patch.object(Team, "carries_cpu_tensors", False).start()
    join_through_tcp("gloo", port, rank, ranks, name)


def _run(check: Check, kind: str, folder: str, short: bool) -> Trial:
    device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    trial = Trial(device, dist.get_rank(), dist.get_world_size(), Path(folder), short)
    torch.manual_seed(0)
    gc.freeze()  # so that the collection below need not search all of torch's objects
    check.run(trial)
    cuda.finish(device)  # a kernel's fault belongs to this check, not to the next
    gc.collect()  # frees its communicators for the next
    torch.cuda.empty_cache()  # and its memory for other processes
    return trial
