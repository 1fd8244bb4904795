"""`gradkit bench overhead`, on real tensors and as one rank of many."""

import json
import re

import pytest

from gradkit import kernels
from testing.command import gradkit

OVERHEAD = ["bench", "overhead", "--device=cpu", "--tensors=5", "--repeats=2"]


class NeverClips(kernels.ReferenceBackend):
    def scale(self, tensors, factor):
        pass

    def adamw(self, tensors, settings, factor, skip):
        super().adamw(tensors, settings, 1.0, skip)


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


def test_overhead_at_scale_counts_launches(tmp_path):
    flags = ["--model=tiny", "--as-rank-of=4", "--repeats=2", "--json", tmp_path / "out.json"]
    status, output, errors = gradkit("bench", "overhead", *flags)
    assert status == 0, errors
    assert re.search(r"Launches in the backward: [1-9].*\nLaunches in the step: .*adamw [1-9]", output)
    document = json.loads((tmp_path / "out.json").read_text())
    assert [result["workload"].partition(",")[0] for result in document["results"]] == ["backward", "step"]
    assert document["machine"]["ranks"] == 4
    assert "Leave --only" in gradkit("bench", "overhead", *flags, "--only=clip")[2]
