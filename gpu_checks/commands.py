"""Parts that are programs of their own, and need more packages than torch."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from gpu_checks.outcome import Outcome, Status

ROOT = Path(__file__).resolve().parents[1]
MOST_OUTPUT = 20_000  # characters in the report. The log has them all.

running: set[int] = set()  # process groups, which Ctrl-C does not reach


class Command(NamedTuple):
    name: str
    arguments: list[str]  # of Python
    packages: tuple[str, ...] = ()
    gpus: int = 0

    def lacks(self, gpus: int) -> str:
        """Why it cannot run here, if it cannot."""
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            return f"this Python has no {', '.join(missing)}"
        return f"it needs {self.gpus} GPU{'s' * (self.gpus > 1)}" if gpus < self.gpus else ""

    def run(self, log: Path, seconds: float) -> Outcome:
        began = time.monotonic()
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *self.arguments],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        running.add(process.pid)
        try:
            code = process.wait(seconds)
            status, note = (Status.FAILED, f"exit status {code}") if code else (Status.PASSED, "")
        except subprocess.TimeoutExpired:
            status, note = Status.OUT_OF_TIME, f"stopped after {seconds:.0f} s"
            os.killpg(process.pid, signal.SIGABRT)  # faulthandler prints every thread's stack
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        end(process.pid)
        process.wait()
        return Outcome(status, note, _shortened(log), time.monotonic() - began)


def end(group: int) -> None:
    running.discard(group)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _shortened(log: Path) -> str:
    text, half = log.read_text(errors="replace"), MOST_OUTPUT // 2
    return text if len(text) <= MOST_OUTPUT else f"{text[:half]}\n[more in logs/{log.name}]\n{text[-half:]}"
