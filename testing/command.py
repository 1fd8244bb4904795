"""Running the `gradkit` command: in this process, on pooled ranks, or as a user would."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from gradkit.tools import cli
from gradkit.tools.bench.run import Settings, run_suite
from gradkit.tools.errors import CommandError
from gradkit.tools.train.options import Options
from gradkit.tools.train.run import train
from gradkit.tools.train.text import read_text

GRADKIT = [sys.executable, "-m", "gradkit.tools"]
SMALL = {"batch": 6, "context": 16}
SMALL_FLAGS = ["--device=cpu", *(f"--{name}={value}" for name, value in SMALL.items())]


def slow(*values, **options):
    """A further case of a parametrized test, which `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def gradkit(*arguments):
    """The status, output and errors of a command that needs at most one rank."""
    out, errors, threads = io.StringIO(), io.StringIO(), torch.get_num_threads()
    with (
        mock.patch.object(sys, "argv", ["gradkit", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        try:
            cli.main()
        except SystemExit as ending:
            return ending.code, out.getvalue(), errors.getvalue()
        finally:
            torch.set_num_threads(threads)
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


def train_on_rank(**options):
    """For the `ranks` fixture. Returns what the rank printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        train(Options(**{**SMALL, **options}), read_text(None), torch.device("cpu"))
    return out.getvalue()


def bench_on_rank(suite, json_file):
    """For the `ranks` fixture. Returns what the rank printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run_suite(suite, Settings(2, None, None, json_file, None), torch.device("cpu"))
    return out.getvalue()


def is_timed(workload, contender):
    """Whether the contender passes the check that `gradkit bench` makes first."""
    try:
        workload.check(contender)
    except CommandError:
        return False
    return True


def logged(path):
    """The last record of each step."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {record["step"]: record for record in map(json.loads, lines)}


@contextlib.contextmanager
def started(command):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # A shell's background job ignores Ctrl-C, and the command would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    signal.signal(signal.SIGINT, handler)
    try:
        yield process
    finally:
        if process.poll() is None:
            for pid in [*ranks_of(process), process.pid]:
                os.kill(pid, signal.SIGKILL)
        process.communicate()


def wait_for_step(process, log, step, seconds=180):
    deadline = time.monotonic() + seconds
    while step not in logged(log):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, f"step {step} did not come"
        time.sleep(0.01)


def ranks_of(process):
    """The ids of the ranks that a process started. Linux only."""
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    return [pid for pid in children if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes()]
