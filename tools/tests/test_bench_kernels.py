"""`gradkit bench kernels`: its report, and a user's back end beside the built-in one."""

import json

import pytest
import torch

from gradkit import kernels
from gradkit.tools.bench.harness import timing
from gradkit.tools.bench.workloads.kernels import BENCHMARKS
from testing.command import gradkit

QUICK = ["--device=cpu", "--size=3000", "--repeats=2", "--threads=1"]


class ForgetsTheScale(kernels.ReferenceBackend):
    name = "forgetful"

    def accumulate(self, dst, src, scale, overwrite):
        super().accumulate(dst, src, 1.0, overwrite)


class ForgetsTheNorm(kernels.ReferenceBackend):
    def sum_rows(self, *arguments, **options):
        return super().sum_rows(*arguments, **options) * 0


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
