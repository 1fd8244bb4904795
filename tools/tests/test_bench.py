import contextlib
import functools
import io
import json
import re
from types import SimpleNamespace

import pytest
import torch

from gradkit import kernels
from gradkit.tools.bench import checkpoint_workloads, split_timing, suites, timing
from gradkit.tools.bench.collective_workloads import WORKLOADS
from gradkit.tools.bench.run import Settings, run_suite
from gradkit.tools.bench.workload import Workload
from gradkit.tools.errors import CommandError
from gradkit.tools.kernel_table import BENCHMARKS
from testing.command import gradkit

QUICK = ["--device=cpu", "--size=3000", "--repeats=2", "--threads=1"]


class ForgetsTheScale(kernels.ReferenceBackend):
    name = "forgetful"

    def accumulate(self, dst, src, scale, overwrite):
        super().accumulate(dst, src, 1.0, overwrite)


class ForgetsTheNorm(kernels.ReferenceBackend):
    def sum_rows(self, *arguments, **options):
        return super().sum_rows(*arguments, **options) * 0


class NeverClips(kernels.ReferenceBackend):
    def scale(self, tensors, factor):
        pass

    def adamw(self, tensors, settings, factor, skip):
        super().adamw(tensors, settings, 1.0, skip)


def test_kernels_are_checked_and_reported(tmp_path):
    pytest.importorskip("matplotlib")
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    status, output, errors = gradkit("bench", "kernels", *QUICK, "--size=5x100", *files)
    assert status == 0, errors
    assert all(
        title in output for title in ("spread", "GB/s", "of limit", "gradkit is", "fused AdamW", "_foreach")
    )
    document = json.loads((tmp_path / "out.json").read_text())
    ours = [result for result in document["results"] if result["contender"] == "gradkit"]
    assert len(ours) == sum(1 + benchmark.takes_many for benchmark in BENCHMARKS.values())
    assert document["machine"]["kernels"] == "cpu"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_ratio_is_the_median_of_a_peers_time_over_gradkits(monkeypatch):
    """On a clock that reads what each run returns. The first two rounds warm up."""
    monkeypatch.setattr(timing, "elapsed", lambda run, flush: run())
    seconds = {"gradkit": [50, 50, 1, 2, 4], "slow": [1, 1, 3, 20, 8], "fast": [1, 1, 0.5, 1, 2]}
    contenders = {name: iter(times).__next__ for name, times in seconds.items()}
    workload = Workload("a job", contenders, lambda _: 0.0, 0.0, nbytes=8 * 10**9, yardstick=lambda: 1)
    results = timing.measure(workload, torch.device("cpu"), 3)
    assert [(r.seconds, r.ratio, r.gigabytes_per_second, r.share_of_memory_limit) for r in results] == [
        (2, 1, 4, 0.5),
        (8, 3, 1, 0.125),
        (1, 0.5, 8, 1),
    ]


def test_a_plot_says_what_its_ratios_mean(tmp_path):
    pytest.importorskip("matplotlib")
    assert gradkit("bench", "kernels", *QUICK, "--only=scale", "--plot", tmp_path / "out.svg")[0] == 0
    assert "Above 1, gradkit is faster" in (tmp_path / "out.svg").read_text()


def test_the_released_workloads_keep_their_names():
    released = (
        "accumulate scale sum-of-squares adamw clip clip-under sum-rows pack unpack pack-int8 unpack-int8"
    )
    assert set(released.split()) <= BENCHMARKS.keys()


def test_a_wrong_back_end_is_not_timed():
    backend = f"--backend={__name__}:ForgetsTheScale"
    status, output, errors = gradkit("bench", "kernels", *QUICK, "--only=accumulate", backend)
    assert (status, output) == (1, "")
    assert "forgetful (yours) FAILED" in errors


@pytest.mark.parametrize(("backend", "name"), [("ForgetsTheScale", "forgetful"), ("ForgetsTheNorm",) * 2])
def test_your_back_end_is_timed_under_its_name_beside_the_built_in_one(tmp_path, monkeypatch, backend, name):
    monkeypatch.setattr(timing, "elapsed", lambda run, flush: calls.clear() or (run(), 1 + len(calls))[1])
    calls, scale = [], kernels.ReferenceBackend.scale
    monkeypatch.setattr(globals()[backend], "scale", lambda *arguments: calls.append(scale(*arguments)))
    flags = ["--only=scale", f"--backend={__name__}:{backend}", "--json", tmp_path / "out.json"]
    assert gradkit("bench", "kernels", *QUICK, *flags)[0] == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["machine"]["kernels"] == "cpu"
    # The clock counts a second for a run, and one more for each call of that back end.
    rows = [(result["contender"], result["seconds"]) for result in document["results"]]
    assert rows[:3] == [("gradkit", 1), (f"{name} (yours)", 2), ("eager torch", 1)]


def test_a_sum_of_rows_without_its_norm_is_not_timed():
    backend = f"--backend={__name__}:ForgetsTheNorm"
    assert "A wrong result is not timed" in gradkit("bench", "kernels", *QUICK, "--only=sum-rows", backend)[2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
def test_the_interpreter_is_never_timed():
    pytest.importorskip("triton")
    status, output, _ = gradkit("bench", "kernels", *QUICK, "--only=accumulate", "--backend=triton")
    assert (status, "Not timed" in output, "GB/s" in output) == (0, True, False)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--size=lots", "Cannot read the size"),
        ("--only=nothing", "Choose from accumulate"),
        ("--dtype=fp8", "Choose from bf16"),
        ("--backend=nowhere:Class", "Cannot load"),
        ("--backend=:Class", "Cannot load"),
        ("--backend=.here:Class", "Cannot load"),
        ("--size=1000000G", "out of memory"),
        ("--json=no/such/folder.json", "Cannot write"),
        ("--plot=picture.bmp", ".png"),
    ],
)
def test_bad_flags_get_one_line(flag, message):
    status, _, errors = gradkit("bench", "kernels", *QUICK, flag)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize("size", ["nan", "inf"])
def test_megabytes_must_be_finite(size):
    status, _, errors = gradkit("bench", "collectives", f"--megabytes={size}")
    assert (status, "Invalid value" in errors) == (2, True)


OVERHEAD = ["bench", "overhead", "--device=cpu", "--tensors=5", "--repeats=2"]


def test_overhead_is_checked_and_reported(tmp_path):
    status, output, errors = gradkit(*OVERHEAD, "--json", tmp_path / "out.json")
    assert status == 0, errors
    assert "backward and composed step, 5x64 fp32" in output
    document = json.loads((tmp_path / "out.json").read_text())
    assert [result["contender"] == "gradkit" for result in document["results"]] == [True, False] * 4
    assert (document["machine"]["threads"], document["machine"]["ranks"]) == (1, 1)


@pytest.mark.parametrize("workload", ["clip", "step", "backward-and-step"])
def test_overhead_is_not_timed_unless_it_clips(workload):
    errors = gradkit(*OVERHEAD, f"--only={workload}", f"--backend={__name__}:NeverClips")[2]
    assert "A wrong result is not timed" in errors


def test_a_gpus_time_and_pythons_are_read_apart(monkeypatch):
    """On a model of a stream, in which a launch takes the host 3 ms and the device 2."""
    now = SimpleNamespace(host=0.0, device=0.0)

    def launch(seconds, python=0.0):
        now.host += python
        now.device = max(now.device, now.host) + seconds

    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = max(now.device, now.host)

        def query(self):
            return self.at <= now.host

        def synchronize(self):
            now.host = max(now.host, self.at)

        def elapsed_time(self, end):
            return (end.at - self.at) * 1000

    def waits():
        launch(0.002, python=0.003)
        now.host = now.device

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(split_timing, "keep_gpu_busy", launch)
    monkeypatch.setattr(split_timing, "cache_flusher", lambda _: torch.empty(1))
    monkeypatch.setattr(split_timing, "time", SimpleNamespace(perf_counter=lambda: now.host))
    contenders = {"gradkit": lambda: launch(0.002, python=0.003), "waits": waits}
    workload = Workload("a job", contenders, lambda _: 0.0, 0.0, yardstick=lambda: launch(0.001))
    ours, theirs = split_timing.measure_apart(workload, torch.device("cuda"), 3)
    times = ours.device_seconds, ours.python_seconds, ours.seconds, ours.share_of_memory_limit
    assert times == pytest.approx((0.002, 0.003, 0.005, 0.5))
    assert (ours.is_apart, theirs.is_apart) == (True, False)

    workload.error_of = lambda _: 1.0
    with pytest.raises(CommandError, match="not timed"):
        split_timing.measure_apart(workload, torch.device("cuda"), 3)


def test_overhead_at_scale_counts_launches(tmp_path):
    flags = ["--model=tiny", "--as-rank-of=4", "--repeats=2", "--json", tmp_path / "out.json"]
    status, output, errors = gradkit("bench", "overhead", *flags)
    assert status == 0, errors
    assert re.search(r"Launches in the backward: [1-9].*\nLaunches in the step: .*adamw [1-9]", output)
    document = json.loads((tmp_path / "out.json").read_text())
    assert [result["workload"].partition(",")[0] for result in document["results"]] == ["backward", "step"]
    assert document["machine"]["ranks"] == 4
    assert "Leave --only" in gradkit("bench", "overhead", *flags, "--only=clip")[2]


def run_quietly(suite, path):
    with contextlib.redirect_stdout(io.StringIO()):
        run_suite(suite, Settings(2, None, None, path, None), torch.device("cpu"))


def test_collectives_agree_with_their_peers(ranks, tmp_path):
    ranks(2, run_quietly, functools.partial(suites.collective_suite, [], [0.05]), tmp_path / "collectives")
    results = json.loads((tmp_path / "collectives").read_text())["results"]
    assert len({result["workload"] for result in results}) == len(WORKLOADS)


def test_each_saver_is_checked_before_its_pause_is_timed(ranks, tmp_path):
    ranks(2, run_quietly, functools.partial(suites.checkpoint_suite, ["tiny"], tmp_path), tmp_path / "pause")
    assert len(json.loads((tmp_path / "pause").read_text())["results"]) == 4 + (torch.__version__ >= (2, 13))
    assert [file.name for file in tmp_path.iterdir()] == ["pause"]


def test_a_saver_that_loses_state_is_not_timed(monkeypatch):
    monkeypatch.setattr(checkpoint_workloads, "load_checkpoint", lambda *_: None)
    errors = gradkit("bench", "checkpoint", "--device=cpu", "--ranks=1", "--model=tiny")[2]
    assert "A wrong result is not timed" in errors
