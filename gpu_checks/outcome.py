"""What became of one check or command."""

from dataclasses import dataclass, field
from enum import Enum

from gradkit.tools.bench.harness.timing import SplitResult


class Status(Enum):
    PASSED = "passed"
    FAILED = "failed"
    OUT_OF_TIME = "ran out of time"
    NOT_RUN = "not run"  # this machine lacks something that it needs


@dataclass(frozen=True)
class Outcome:
    status: Status
    note: str = ""  # one line
    details: str = ""
    seconds: float = 0.0
    timings: list[SplitResult] = field(default_factory=list)
