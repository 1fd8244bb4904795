"""What `gradkit bench` has shown by the time that each piece of work begins."""

import contextlib
import functools
import io
import signal
import sys
import threading
from unittest import mock

import pytest
import torch

from gradkit.tools.bench.harness import progress, timing
from gradkit.tools.bench.harness.workload import Workload
from gradkit.tools.bench.run import Settings, run_suite
from gradkit.tools.bench.suites import Task
from testing.command import GRADKIT, started


class Stream(io.StringIO):
    """As with a pipe, its reader gets only what was flushed."""

    def __init__(self, is_terminal):
        super().__init__()
        self.shown, self.isatty = "", lambda: is_terminal

    def flush(self):
        self.shown = self.getvalue()


def run_two_workloads(is_terminal):
    """What stdout and stderr showed at each moment, and the threads that began before a clock ran."""
    out, errors, moments = Stream(is_terminal), Stream(is_terminal), {}
    threads, new_threads = set(threading.enumerate()), set()

    def build(name):
        moments[f"building {name}"] = out.shown, errors.shown
        return Workload(f"the {name} job", {"gradkit": lambda: None}, lambda _: 0.0, 0.0)

    def clock(run, flush):
        moments["last round"] = out.shown, errors.shown
        new_threads.update(set(threading.enumerate()) - threads)
        return 1.0

    tasks = [Task(name, functools.partial(build, name)) for name in ("first", "second")]
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        mock.patch.dict("os.environ", TERM="xterm"),
        mock.patch.object(timing, "elapsed", clock),
        mock.patch.multiple(progress, PIPE_INTERVAL=0, TERMINAL_INTERVAL=0),
    ):
        run_suite(lambda _: tasks, Settings(2, None, None, None, None), torch.device("cpu"))
    return moments | {"end": (out.shown, errors.shown)}, len(new_threads)


@pytest.mark.parametrize("is_terminal", [False, True], ids=["pipe", "terminal"])
def test_the_first_rank_shows_each_thing_as_soon_as_it_has_it(ranks, is_terminal):
    (moments, new_threads), (others, _) = ranks(2, run_two_workloads, is_terminal)
    out, errors = moments["building first"]
    assert ("ranks: 2" in out, "job" in out, "[1/2] first" in errors) == (True, False, True)
    out, errors = moments["building second"]
    assert ("first job" in out, "second job" in out, "[2/2] second" in errors) == (True, False, True)
    assert "[2/2] second: round 4 of 4" in moments["last round"][1]
    out, errors = moments["end"]
    assert ("second job" in out, "/2]" in out, "\x1b" in errors) == (True, False, is_terminal)
    assert (new_threads, others["end"]) == (0, ("", ""))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")
def test_an_endless_run_shows_its_header_and_leaves_nothing_after_ctrl_c(tmp_path):
    flags = ["--device=cpu", "--model=tiny", "--repeats=1000000", f"--folder={tmp_path}"]
    with started([*GRADKIT, "bench", "checkpoint", *flags]) as process:
        assert "ranks: 2" in process.stdout.readline()
        assert any("[1/1] tiny" in line for line in process.stderr)
        assert any(tmp_path.iterdir())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not any(tmp_path.iterdir())
