"""Checkpoints that earlier releases wrote. Never rewrite a fixture: add one for each new format."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from gradkit.core import Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, LossScale, SkipNonFinite, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical, rank
from testing.narrow import precise
from testing.resumable import Counter

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
VERSION_1_PER_RANK = VERSION_1.with_name("checkpoint-v1-per-rank")
SHAPES = {"kernel": (3, 2, 2, 2), "bias": (5,), "matrix": (2, 3)}


def ramp(shape, first):
    """Exact in fp32, and not in bf16."""
    return first + torch.arange(torch.Size(shape).numel()).view(shape) * (1 + 2**-12)


def expected_state():
    """By position in the optimizer. The fourth parameter has none."""
    state = {
        number: {
            "step": torch.tensor(7.0),
            "master": ramp(SHAPES[name], 1),
            "exp_avg": ramp(SHAPES[name], -100),
            "exp_avg_sq": ramp(SHAPES[name], 200),
        }
        for number, name in enumerate(["kernel", "bias"])
    }
    factors = {"row_var": ramp((2, 1), 300), "col_var": ramp((1, 3), 400)}
    state[2] = {"step": torch.tensor(5.0), "master": ramp(SHAPES["matrix"], 1), **factors}
    return state


def expected_model():
    weights = {name: ramp(shape, 1).bfloat16() for name, shape in SHAPES.items()}
    rest = {"unused": torch.full((1, 2), 9.0).bfloat16(), "tied": weights["matrix"]}
    return {**weights, **rest, "counter.total": torch.tensor(42), "counter._extra_state": {"calls": 21}}


def build(**formats):
    model = nn.Module()
    for name, shape in {**SHAPES, "unused": (1, 2)}.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)))
    model.tied, model.counter = model.matrix, Counter()
    model.to(memory_format=torch.channels_last)
    GradBuffers(model, shard="dp", split=lambda p: "tensors" if p.dim() == 2 else "elements")
    groups = [
        {"params": [model.kernel, model.bias], **formats},
        {"params": [model.matrix, model.unused], "optimizer_class": torch.optim.Adafactor},
    ]
    return model, ComposedOptimizer(groups, stages=[LossScale(), SkipNonFinite()])


def write(path):
    """How the fixture was made, on 3 ranks."""
    model, optimizer = build()
    model.load_state_dict(expected_model())
    saved = optimizer.consolidate_state_dict()
    saved["state"] = expected_state()
    saved["param_groups"][0].update(lr=0.125, initial_lr=0.5, betas=(0.5, 0.75))
    saved["gradkit"]["stages"]["LossScale.0"]["value"].fill_(512)
    optimizer.load_state_dict(saved)
    save_checkpoint(path, model, optimizer, extra={"rank": rank(), "seen": torch.tensor([1, 2])})


def check(path):
    model, optimizer = build()
    extra = load_checkpoint(path, model, optimizer, if_ranks_differed="first")
    assert_identical(dict(model.state_dict()), expected_model())
    assert_identical(optimizer.consolidate_state_dict()["state"], expected_state())
    group = optimizer.param_groups[0]
    assert (group["lr"], group["initial_lr"], group["betas"]) == (0.125, 0.5, (0.5, 0.75))
    assert optimizer.stages[0].value == 512
    assert extra["seen"].tolist() == [1, 2]
    return extra["rank"]


def test_version_1_opens_in_narrow_formats():
    model, optimizer = build(master_dtype=torch.int16, moment_dtype=torch.int8)
    load_checkpoint(VERSION_1, model, optimizer, if_ranks_differed="first")
    found, expected = optimizer.state_dict()["state"][0], expected_state()[0]
    torch.testing.assert_close(precise(model.kernel, found).float(), expected["master"], rtol=2e-7, atol=0)
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(found[name].float(), expected[name], rtol=0.01, atol=0)


def test_version_1_opens(ranks):
    assert check(VERSION_1) == 0
    assert ranks(2, check, VERSION_1) == [0, 0]
    assert ranks(3, check, VERSION_1) == [0, 1, 2]


def per_rank(path, saves=False):
    """A slice with no dimension named, and a weight that differs between ranks. Saved on 2."""
    values = {"slice": ramp((2,), rank()), "own": ramp((3,), 10 * rank())}
    model = nn.ParameterDict({name: value * saves for name, value in values.items()})
    set_layout(model["slice"], Mesh.create({"tp": 2}), sharded="tp")
    (save_checkpoint if saves else load_checkpoint)(path, model, None)
    assert_identical(dict(model.state_dict()), values)


def test_version_1_opens_with_values_that_belong_to_one_rank(ranks):
    ranks(2, per_rank, VERSION_1_PER_RANK)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_opens_old_and_new_generations(ranks, tmp_path):
    ranks(3, write, tmp_path)
    assert check(tmp_path) == 0
    for path in (VERSION_1, tmp_path):
        (generation,) = path.glob("generation-*")
        model, moment = build()[0], torch.zeros(SHAPES["kernel"])
        weights = {name: torch.zeros_like(p) for name, p in model.named_parameters(remove_duplicate=False)}
        dcp.load({"model": weights, "optimizer/kernel/state/exp_avg": moment}, checkpoint_id=generation)
        assert_identical(weights, {name: expected_model()[name] for name in weights})
        assert_identical(moment, expected_state()[0]["exp_avg"])


def test_a_checkpoint_holds_no_path(tmp_path):
    write(tmp_path)
    for path in (VERSION_1, VERSION_1_PER_RANK, tmp_path):
        for file in filter(Path.is_file, path.rglob("*")):
            assert not re.search(rb"/(tmp|home|var|Users)/|pathlib", file.read_bytes())
