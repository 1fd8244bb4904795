"""What the first rank shows and logs."""

import json
import math
import os
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradkit.tools.limits import cannot_write, check_writable

LINES_WITHOUT_TERMINAL = 10


class Display:
    """A progress bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, steps: int, metrics: Path | None, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._steps, self._metrics = steps, None if quiet else metrics
        columns = (MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self.bar = Progress(*columns, console=self._console, disable=quiet or not self._console.is_terminal)
        self._task = self.bar.add_task("compiling kernels", total=steps)

    def check_metrics(self) -> None:
        if self._metrics is not None:
            check_writable(self._metrics, "--metrics")
            self._append("\n" if _ends_inside_a_line(self._metrics) else "")

    def say(self, line: str) -> None:
        self._console.print(line)

    def step(self, step: int, loss: float, grad_norm: float, skipped: bool) -> None:
        status = f"loss {loss:.3f}  gradient norm {grad_norm:.3f}{'  skipped' * skipped}"
        self.bar.update(self._task, completed=step, description=status)
        steps_a_line = math.ceil(self._steps / LINES_WITHOUT_TERMINAL)
        if self.bar.disable and (step % steps_a_line == 0 or step == self._steps):
            self.say(f"step {step}/{self._steps}  {status}")
        numbers = {"loss": loss, "grad_norm": grad_norm}
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        self._append(json.dumps({"step": step, **finite, "skipped": skipped}) + "\n")

    def _append(self, text: str) -> None:
        if self._metrics is not None:
            try:
                with self._metrics.open("a", encoding="utf-8") as file:
                    file.write(text)
            except OSError as error:
                raise cannot_write(self._metrics, "--metrics", error) from None


def _ends_inside_a_line(path: Path) -> bool:
    """As after a full disk, or an editor. The next record would be lost in that line."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
