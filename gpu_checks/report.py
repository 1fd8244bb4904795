"""The report, which is written again after every outcome, so that a run that is killed leaves one too."""

import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpu_checks.outcome import Outcome, Status
from gpu_checks.parts import Job
from gradkit.tools.bench.harness.timing import SplitResult
from gradkit.tools.bench.harness.workload import OURS

_WAITING = Outcome(Status.OUT_OF_TIME, "the run has not got this far")
_BAD = (Status.FAILED, Status.OUT_OF_TIME)
_TIMINGS = """\
`device` is the time with all launches queued beforehand, `Python` that until the call returns, and `both`
that with no head start. `of limit` is the speed on the device as a share of a copy's. A ratio above 1 means
that gradkit is faster. A `*` marks times that could not be told apart: the host waited, it filled the queue,
or the device is the CPU."""


class Report:
    def __init__(self, path: Path, machine: str, jobs: Sequence[Job]) -> None:
        self._path, self._machine, self._jobs = path, machine, jobs
        self._outcomes = {str(job): _WAITING for job in jobs}
        assert len(self._outcomes) == len(jobs), "two jobs have one name"
        self._lock = threading.Lock()
        self._write()

    def record(self, job: Job, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[str(job)] = outcome
            self._write()
            if outcome.status in _BAD and outcome.seconds:
                print(f"{job}: {outcome.status.value}", flush=True)

    @property
    def passed(self) -> bool:
        statuses = {outcome.status for outcome in self._outcomes.values()}
        return Status.PASSED in statuses and statuses.isdisjoint(_BAD)

    def summary(self) -> str:
        lines = [f"# gpu-check {'passed' if self.passed else 'did not pass'}", "", self._machine, ""]
        rows = []
        for part, outcomes in self._by_part().items():
            counts = Counter(outcome.status for _, outcome in outcomes)
            reasons = {outcome.note for _, outcome in outcomes if outcome.status is Status.NOT_RUN}
            rows.append([part, *(str(counts[status] or "") for status in Status), "; ".join(sorted(reasons))])
        return "\n".join([*lines, _table(["part", *(status.value for status in Status), "because"], rows)])

    def _by_part(self) -> dict[str, list[tuple[Job, Outcome]]]:
        parts: dict[str, list[tuple[Job, Outcome]]] = {}
        for job in self._jobs:
            parts.setdefault(job.part, []).append((job, self._outcomes[str(job)]))
        return parts

    def _write(self) -> None:
        sections = [self.summary()]
        failures_first = sorted(self._outcomes.items(), key=lambda item: item[1].status not in _BAD)
        sections += [
            f"## {name}: {outcome.status.value}\n\n````text\n{outcome.details.rstrip()}\n````"
            for name, outcome in failures_first
            if outcome.details
        ]
        for part, outcomes in self._by_part().items():
            sections.append(f"## {part}")
            if timings := [timing for _, outcome in outcomes for timing in outcome.timings]:
                sections += [_TIMINGS, _table_of_timings(timings)]
            rows = [
                [job.work.name, str(job.ranks), each.status.value, f"{each.seconds:.1f}", each.note]
                for job, each in outcomes
            ]
            sections.append(_table(["check", "ranks", "outcome", "seconds", "note"], rows))
        draft = self._path.with_suffix(".draft")
        draft.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        draft.replace(self._path)


def _table_of_timings(timings: Sequence[SplitResult]) -> str:
    rows = []
    for each in timings:
        is_ours, mark = each.contender.startswith(OURS), "" if each.is_apart else "*"
        rows.append(
            [
                each.workload if is_ours else "",
                each.contender,
                *(f"{seconds * 1e3:.3f}{mark}" for seconds in (each.device_seconds, each.python_seconds)),
                f"{each.seconds * 1e3:.3f}",
                "" if each.share_of_memory_limit is None else f"{each.share_of_memory_limit:.0%}",
                *("" if is_ours else f"{ratio:.2f}x" for ratio in (each.device_ratio, each.ratio)),
            ]
        )
    times = ["device ms", "Python ms", "both ms"]
    return _table(["workload", "contender", *times, "of limit", "ratio, device", "ratio, both"], rows)


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
