"""`gpu_check.py` on the CPU: the same checks and the same driver as on a GPU."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpu_checks import parts, schedule
from gpu_checks.checks import buffers
from gpu_checks.commands import ROOT, Command
from gpu_checks.outcome import Outcome, Status
from gpu_checks.parts import CHECKS, Job, all_jobs, marked_tests
from gpu_checks.report import Report
from gpu_checks.schedule import Settings, run_jobs
from gpu_checks.set_ups import SetUp
from gpu_checks.trial import Check
from gpu_checks.world import World
from gradkit import kernels
from testing.nccl import placement

LONG = os.environ.get("GRADKIT_LONG") == "1"
ABSENT = ["pytest", "xdist", "hypothesis", "typer", "rich", "numba", "numpy"]


def gpu_check(*flags, **environment):
    command = [sys.executable, ROOT / "tools/scripts/gpu_check.py", "--device=cpu", "--short", *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def counts_in(report):
    """By part: how many passed, failed, ran out of time and were not run, and the reason."""
    rows = re.findall(r"^\| ([\w-]+) \| (\d*) \| (\d*) \| (\d*) \| (\d*) \| (.*) \|$", report, re.MULTILINE)
    return {part: (*(int(count or 0) for count in counts), why) for part, *counts, why in rows}


@pytest.mark.slow
def test_the_checks_pass_on_torch_and_the_standard_library_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    skipped = [] if LONG else ["--skip", "time-compiled"]
    done = gpu_check(
        "--all", "--out", tmp_path, "--patience=300", "--seconds=3000", *skipped, PYTHONPATH=str(tmp_path)
    )
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, done.stderr + report[:20_000]
    assert report.startswith("# gpu-check passed\n\nNo GPU was used.")

    counts, jobs = counts_in(report), all_jobs("cpu", 0, tmp_path, short=True)
    for part in CHECKS.keys() - set(skipped):
        on_gpu = [job.work.needs_gpu for job in jobs if job.part == part]
        assert counts[part][:4] == (on_gpu.count(False), 0, 0, on_gpu.count(True)), part
    assert counts["tests"] == (0, 0, 0, 1, "this Python has no pytest, hypothesis, numpy, numba")
    assert counts["doctor"] == counts["train"] == (0, 0, 0, 1, "this Python has no typer, rich")
    assert all(f"| {title} |" in report for title in ("device ms", "Python ms", "_foreach", "fused AdamW"))
    assert ("| torch.compile |" in report) == LONG
    assert "needs numba" in (tmp_path / "logs/streams-on-4-rank-3.log").read_text()  # the ranks lacked it too


@pytest.mark.slow
def test_the_default_has_every_kernel_and_timing_and_each_named_check_on_at_most_two_ranks(tmp_path):
    chosen = [job for job in all_jobs("cuda", 1, tmp_path, short=False) if job.is_default]
    named = [job for job in chosen if job.part not in ("kernels", "rules", "time-kernels", "time-step")]
    assert len(named) == sum(map(len, parts._BY_DEFAULT.values()))  # so no name is misspelt
    assert max(job.ranks for job in chosen) == 2
    assert gpu_check("--list").stdout.splitlines() == list(map(str, chosen))


def test_kernels_come_first_then_timings_then_ranks_and_one_world_runs_at_a_time(tmp_path):
    started, open_worlds = [], set()

    class Recording:
        def __init__(self, *_, **__):
            assert not open_worlds
            open_worlds.add(self)

        def run(self, check, seconds):
            started.append(check.name)
            return Outcome(Status.PASSED)

        def close(self):
            open_worlds.discard(self)

    order = [
        ("kernels", 1),
        ("time-kernels", 1),
        ("time-step", 1),
        ("step", 1),
        ("step", 2),
        ("time-compiled", 1),
    ]
    jobs = [Job(part, Check(f"{part} {ranks}", right), ranks) for part, ranks in order]
    with mock.patch.object(schedule, "World", Recording):
        assert run([jobs[at] for at in (5, 4, 3, 1, 2, 0)], tmp_path)[0]
    assert started == [job.work.name for job in jobs]


if LONG:  # it takes a minute

    def test_the_commands_run_where_their_packages_are(tmp_path):
        done = gpu_check("--out", tmp_path, "--only", "doctor", "train")
        assert counts_in(done.stdout) == dict.fromkeys(["doctor", "train"], (1, 0, 0, 0, ""))


class SumsOnePercentTooMuch(kernels.ReferenceBackend):
    def sum_rows(self, dst, rows, own, scale, *rest, **options):
        return super().sum_rows(dst, rows, own, scale * 1.01, *rest, **options)


def right(trial):
    with kernels.use_backend("reference"):
        buffers.reduces(SetUp("ZeRO-1", "bf16"), trial)


def wrong(trial):
    with kernels.use_backend(SumsOnePercentTooMuch() if trial.rank else "reference"):
        buffers.reduces(SetUp("ZeRO-1"), trial)


def raises(trial):
    if trial.rank:
        raise ValueError("a planted error")
    dist.barrier()


def crashes(trial):
    if trial.rank:
        os.write(2, b"some last words")
        os.kill(os.getpid(), signal.SIGSEGV)


def hangs(trial):
    threading.Event().wait() if trial.rank else dist.barrier()


def compares_nothing(trial):
    pass


def run(jobs, folder, seconds=600, patience=300):
    report = Report(folder / "report.md", "A machine.", jobs)
    run_jobs(jobs, Settings("cpu", 0, folder, time.monotonic() + seconds, patience, 1, True), report)
    return report.passed, (folder / "report.md").read_text()


def planted(*functions):
    return [Job("planted", Check(function.__name__, function), 2) for function in functions]


def details_of(name, status, report):
    return re.search(rf"## [^\n]*: {name}: {status}\n\n````text\n(.*?)````", report, re.DOTALL)[1]


def test_each_fault_is_reported_with_its_details_and_later_checks_still_run(tmp_path):
    passed, report = run(planted(wrong, raises, crashes, compares_nothing, right), tmp_path)
    assert not passed
    assert report.startswith("# gpu-check did not pass")
    assert counts_in(report) == {"planted": (1, 4, 0, 0, "")}
    assert re.search(
        r"gradient of 0.weight is off by 0.00\d+, and 5e-07", details_of("wrong", "failed", report)
    )
    assert re.search(
        r"(?s)rank 0 hangs at.* in raises.*rank 1 raised.*a planted error",
        details_of("raises", "failed", report),
    )
    assert re.search(
        r"(?s)rank 1 died.*Segmentation fault.* in crashes.*some last words",
        details_of("crashes", "failed", report),
    )
    assert "it compared nothing" in report


@pytest.mark.slow
def test_a_hang_leaves_each_ranks_stack(tmp_path):
    with contextlib.closing(World(2, "cpu", tmp_path / "world", short=True)) as world:
        first, second = planted(right, hangs)
        report = Report(tmp_path / "report.md", "A machine.", [first, second])
        report.record(first, world.run(first.work, 300))  # so that starting does not count toward the second
        report.record(second, world.run(second.work, 2))
    assert not report.passed
    details = details_of("hangs", "ran out of time", (tmp_path / "report.md").read_text())
    assert re.search(r"(?s)rank 0 hangs at.* in barrier.*rank 1 hangs at.* in wait.* in hangs", details)


def test_nothing_passes_once_time_has_run_out(tmp_path):
    passed, report = run(planted(right), tmp_path, seconds=0)
    assert (passed, counts_in(report)) == (False, {"planted": (0, 0, 1, 0, "")})


def test_a_run_in_which_nothing_could_run_does_not_pass(tmp_path):
    passed, report = run([Job("tests", Command("absent", ["-c", ""], ("no_such_package",)))], tmp_path)
    assert (passed, counts_in(report)) == (
        False,
        {"tests": (0, 0, 0, 1, "this Python has no no_such_package")},
    )


STUCK_TESTS = """
import pathlib, threading
def test_fails():
    assert 1 + 1 == 3
def test_is_stuck():
    pathlib.Path(__file__).with_name("stuck").touch()
    threading.Event().wait()
"""


def test_pytests_failures_are_kept_when_it_is_stopped(tmp_path):
    (tmp_path / "test_stuck.py").write_text(STUCK_TESTS)
    (tests,) = (job.work for job in all_jobs("cuda", 1, tmp_path, short=False) if job.part == "tests")
    flags = [flag for flag in tests.arguments if flag.startswith(("--tb", "--no-summary"))]
    command = Command("pytest", ["-m", "pytest", "-p", "gpu_checks.early_failures", *flags, str(tmp_path)])
    real_wait = subprocess.Popen.wait

    def expires_once_stuck(process, timeout=None):
        while timeout == 300 and process.poll() is None and not (tmp_path / "stuck").exists():
            time.sleep(0.05)
        return real_wait(process, 0 if timeout == 300 else timeout)

    with (
        mock.patch.object(subprocess.Popen, "wait", expires_once_stuck),
        mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
    ):
        os.environ.pop("PYTEST_XDIST_WORKER", None)
        outcome = command.run(tmp_path / "log", 300)
    assert outcome.status.value == "ran out of time"
    assert re.search(r"(?s)FAILED .*test_fails.*assert \(1 \+ 1\) == 3.* in test_is_stuck", outcome.details)


def test_a_commands_exit_status_decides(tmp_path):
    jobs = [
        Job(name, Command(name, ["-c", f"raise SystemExit({code})"]))
        for name, code in [("a", 0), ("b", "'no'")]
    ]
    passed, report = run(jobs, tmp_path)
    assert (passed, counts_in(report)) == (False, {"a": (1, 0, 0, 0, ""), "b": (0, 1, 0, 0, "")})
    assert details_of("b", "failed", report) == "no\n"


def test_the_files_with_gpu_tests_are_found():
    assert {"kernels/tests", "packages/clip/tests/test_clip_devices.py"} <= set(marked_tests())


def test_ranks_pose_as_nodes_only_where_they_must_share_a_gpu():
    for gpus, expected in [(1, [0, 0, 0, 0]), (2, [0, 1, 0, 1]), (8, [0, 1, 2, 3])]:
        indices, environments = zip(*(placement(rank, 4, gpus) for rank in range(4)), strict=True)
        assert list(indices) == expected
        assert len({each.get("NCCL_HOSTID") for each in environments}) == (4 if gpus < 4 else 1)
        assert {each["NCCL_SOCKET_IFNAME"] for each in environments} == {"lo"}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
def test_gpu_check_fails_without_a_gpu():
    script = ROOT / "tools/scripts/gpu_check.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, "finds no GPU" in done.stderr) == (1, True)
