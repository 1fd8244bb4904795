"""`gradkit bench step` and `bench training`: right contenders pass the check, and wrong ones do not."""

import functools
import importlib.util
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from gradkit import kernels
from gradkit.tools import shapes
from gradkit.tools.bench import suites
from gradkit.tools.bench.peers import chunked
from gradkit.tools.bench.peers.training import TrainingJob
from gradkit.tools.bench.workloads import step, table, training
from testing.command import bench_on_rank, gradkit, is_timed, slow

LONG = os.environ.get("GRADKIT_LONG") == "1"
CPU = torch.device("cpu")
STEP = functools.partial(step.whole_step, "tiny", 2, device=CPU)
TRAINING = functools.partial(training.training_step, TrainingJob(16, 2, 2, 8, CPU))


def test_every_row_of_the_step_names_its_wire_and_precision(ranks, tmp_path):
    peers = [peer for peer in step.PEERS if "deepspeed" not in peer]
    assert {"zero2", "flat", "fsdp2", "ddp"} <= set(peers)  # released
    suite = functools.partial(suites.step_suite, ["tiny"], [3], peers)
    printed = ranks(2, bench_on_rank, suite, tmp_path / "out")[0]
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert {result["contender"]: result["wire"] for result in results} == {
        "gradkit, ZeRO-1": "bf16",
        "gradkit, ZeRO-1, default wire": "fp32",
        "gradkit, ZeRO-2": "bf16",
        "gradkit, ZeRO-1, compact sums": "bf16",
        "gradkit, ZeRO-1, int8 state": "bf16",
        "tuned ZeRO-1 in torch": "bf16",
        "flat fp32 buffers in torch": "fp32",
        "FSDP2": "fp32",
        "FSDP2, bf16 reduction": "bf16",
        "DDP wholly in bf16": "bf16",
    }
    assert all(result["precision"] in printed for result in results)


def errors_on_ragged_layers():
    layers = [[(70, 131), (5,)], [(1,)], [(3, 1001), (77,), (2,)]]
    with mock.patch.dict(shapes.MODELS, ragged=lambda: layers), mock.patch.object(chunked, "CHUNK", 1000):
        workloads = [step.whole_step("ragged", count, ["tuned", "flat"], CPU) for count in (1, 3)]
    return [workload.error_of(name) for workload in workloads for name in workload.contenders]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 3] if LONG else [2])
def test_the_peers_in_plain_torch_are_as_exact_as_gradkit(ranks, count):
    assert all(error < 0.01 for errors in ranks(count, errors_on_ragged_layers) for error in errors)


def test_the_stages_that_watch_a_run_are_checked_and_timed(ranks, tmp_path):
    ranks(2, bench_on_rank, functools.partial(suites.diagnostics_suite, ["tiny"]), tmp_path / "out")
    names = " ".join(result["contender"] for result in json.loads((tmp_path / "out").read_text())["results"])
    assert all(stage in names for stage in ("SkipNonFinite", "SkipSpikes", "NoiseScale", "CheckReplicas"))


def training_with_a_small_table(path):
    with mock.patch.object(table, "ROWS", 1000):
        return bench_on_rank(functools.partial(suites.training_suite, [16], 2, 2, 8, []), path)


@pytest.mark.slow
def test_training_is_checked_and_reported(ranks, tmp_path):
    printed = ranks(2, training_with_a_small_table, tmp_path / "out")[0]
    results = json.loads((tmp_path / "out").read_text())["results"]
    pairs, others = results[: -1 - len(training.PEERS)], results[-1 - len(training.PEERS) :]
    assert {result["workload"] for result in others} == {"width 16: 0.0M parameters, 2 x 8 tokens a rank"}
    assert [result["contender"] for result in pairs] == ["gradkit", "the script alone"] * 12
    first_table = printed[: printed.index("width 16: 0.0M")].splitlines()
    for ours, peer in zip(pairs[::2], pairs[1::2], strict=True):
        (row,) = (line for line in first_table if line.startswith(ours["workload"]))
        assert row.split()[-1] == f"{peer['ratio']:.2f}x"


def times_the_line_without_an_update(build):
    with kernels.use_backend(WrongAdamW("no update")):
        workload = build(options={})
    return is_timed(workload, "gradkit")


def test_a_16_bit_script_that_is_not_updated_is_not_timed(ranks):
    job = TrainingJob(16, 1, 2, 8, CPU, torch.bfloat16, microbatches=2)
    assert (
        ranks(2, times_the_line_without_an_update, functools.partial(training.added_line, "", job))
        == [False] * 2
    )


class WrongAdamW(kernels.ReferenceBackend):
    def __init__(self, mistake):
        self.mistake = mistake

    def adamw(self, tensors, settings, factor, skip):
        changes = {"no decay": {"weight_decay": 0.0}, "no momentum": {"beta1": 0.0}}.get(self.mistake, {})
        if self.mistake != "no update":
            super().adamw(
                tensors, replace(settings, **changes), 1.0 if self.mistake == "no clip" else factor, skip
            )


def mistakes_that_are_timed(build):
    timed = []
    for mistake in ("none", "no update", "no decay", "no momentum", "no clip"):
        with kernels.use_backend(WrongAdamW(mistake)):
            timed += [mistake] * is_timed(build([]), "gradkit, ZeRO-1")
    return timed


@pytest.mark.parametrize("build", [STEP, slow(TRAINING)], ids=["step", "training"])
def test_a_wrong_update_is_not_timed(ranks, build):
    assert ranks(2, mistakes_that_are_timed, build) == [["none"]] * 2


def times_a_peer_that_lacks(build, peer, missing):
    with mock.patch(missing):
        workload = build([peer])
    return is_timed(workload, list(workload.contenders)[1])


@pytest.mark.parametrize(
    ("build", "peer", "missing"),
    [
        (STEP, "tuned", "gradkit.tools.bench.tuned_zero1.step_with_clip"),
        slow(STEP, "tuned", "gradkit.tools.bench.peers.chunked.Widener.add_"),
        slow(STEP, "flat", "gradkit.tools.bench.peers.step.foreach_copy_"),
        slow(TRAINING, "ddp-tuned", "gradkit.tools.bench.peers.training.step_with_clip"),
    ],
)
def test_a_peer_that_leaves_work_out_is_not_timed(ranks, build, peer, missing):
    assert ranks(2, times_a_peer_that_lacks, build, peer, missing) == [False, False]


if LONG:  # it compiles C++

    @pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
    def test_deepspeed_passes_and_leaves_no_segment(tmp_path):
        segments = set(Path("/dev/shm").glob("deepspeed*"))
        flags = [
            "--model=tiny",
            "--microbatches=2",
            "--repeats=2",
            "--peer=deepspeed",
            "--peer=deepspeed-shm",
        ]
        status, _, errors = gradkit("bench", "step", "--device=cpu", *flags, "--json", tmp_path / "out")
        assert status == 0, errors
        assert "DeepSpeed ZeRO-1" in (tmp_path / "out").read_text()
        assert set(Path("/dev/shm").glob("deepspeed*")) <= segments
