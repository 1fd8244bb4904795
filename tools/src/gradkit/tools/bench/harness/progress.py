"""Showing on stderr how far a benchmark has come. It draws only when told, so never while a clock runs."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gradkit.tools.bench.harness.workload import ACTIVITY

# Seconds between updates. Whoever reads them takes a core for a moment, so they are rare.
TERMINAL_INTERVAL, PIPE_INTERVAL = 1.0, 5.0


@contextlib.contextmanager
def showing_progress(label: str, done: int, total: int, quiet: bool) -> Iterator[None]:
    """For one workload: a bar on a terminal, gone before the results come, and plain lines anywhere else."""
    console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
    title = f"[{done + 1}/{total}] {label}"
    if quiet or not console.is_interactive:
        console.out(title)
        with _Listener(lambda activity: console.out(f"{title}: {activity}"), PIPE_INTERVAL):
            yield
        return
    columns = BarColumn(bar_width=10), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(f"{title}: setting up", total=total, completed=done)

    def draw(activity: str) -> None:
        bar.update(task, description=f"{title}: {activity}", refresh=True)

    with bar, _Listener(draw, TERMINAL_INTERVAL, always_from=logging.INFO):
        console.show_cursor()  # Ctrl-C kills a rank before it could bring the cursor back
        yield


class _Listener(logging.Handler):
    def __init__(
        self, show: Callable[[str], None], interval: float, always_from: int = logging.ERROR
    ) -> None:
        super().__init__()
        self._show, self._interval, self._always_from = show, interval, always_from
        self._shown_at = time.monotonic()

    def __enter__(self) -> None:
        ACTIVITY.addHandler(self)

    def __exit__(self, *_: object) -> None:
        ACTIVITY.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= self._always_from or time.monotonic() - self._shown_at >= self._interval:
            self._show(record.getMessage())
            self._shown_at = time.monotonic()
