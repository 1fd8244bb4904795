"""`gradkit bench collectives`, `checkpoint`, `state` and `muon` pass what is right, and nothing else."""

import functools
import json
from unittest import mock

import pytest
import torch

from gradkit import kernels
from gradkit.step import FusedAdamW, Muon
from gradkit.tools.bench import suites
from gradkit.tools.bench.harness.timing import check_all
from gradkit.tools.bench.workloads import checkpoint, muon, state
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.collectives import WORKLOADS
from gradkit.tools.errors import CommandError
from testing.command import bench_on_rank, gradkit

CPU = torch.device("cpu")


def test_collectives_agree_with_their_peers(ranks, tmp_path):
    ranks(2, bench_on_rank, functools.partial(suites.collective_suite, [], [0.05]), tmp_path / "collectives")
    results = json.loads((tmp_path / "collectives").read_text())["results"]
    assert len({result["workload"] for result in results}) == len(WORKLOADS)


def test_each_saver_is_checked_before_its_pause_is_timed(ranks, tmp_path):
    ranks(
        2, bench_on_rank, functools.partial(suites.checkpoint_suite, ["tiny"], tmp_path), tmp_path / "pause"
    )
    assert len(json.loads((tmp_path / "pause").read_text())["results"]) == 4 + (torch.__version__ >= (2, 13))
    assert [file.name for file in tmp_path.iterdir()] == ["pause"]


def test_a_saver_that_loses_state_is_not_timed(monkeypatch):
    monkeypatch.setattr(checkpoint, "load_checkpoint", lambda *_: None)
    errors = gradkit("bench", "checkpoint", "--device=cpu", "--ranks=1", "--model=tiny")[2]
    assert "A wrong result is not timed" in errors


def test_state_reports_measured_bytes_and_refuses_a_wrong_update(monkeypatch):
    case = Case("small", [(64, 128)], torch.bfloat16, torch.device("cpu"))
    with kernels.use_backend("reference"):
        check_all(workload := state.formats(case, with_peers=False))
        sizes = [numerics.precision.split()[0] for numerics in workload.numerics.values()]
        assert sizes == ["12.00", "10.00", "6.00", "5.00", "4.00", "3.13", "2.13"]
        monkeypatch.setattr(
            state, "FusedAdamW", lambda *a, **k: FusedAdamW(*a, **{**k, "weight_decay": 0.15})
        )
        with pytest.raises(CommandError, match="wrong result"):
            check_all(state.formats(case, with_peers=False))


def checks_muon():
    check_all(workload := muon.transformer(32, 2, CPU))
    assert workload.collectives["gradkit"] == 2 < 12 < workload.collectives["torch's Muon on DTensors"]
    wrong = mock.patch.object(muon, "Muon", functools.partial(Muon, nesterov=False))
    with wrong, pytest.raises(CommandError, match="gradkit is off by"):
        check_all(muon.transformer(32, 1, CPU))


def test_muon_counts_collectives_and_refuses_a_wrong_update(ranks):
    ranks(2, checks_muon)
