"""Whole models, optimizers and stages that a release pickled name classes that have since moved."""

from pathlib import Path

import torch
from torch import nn

from gradkit import step
from gradkit.grad_buffers import GradBuffers
from testing.fake_world import fake_world

FIXTURE = Path(__file__).with_name("fixtures") / "objects-v2.pt"


def trained():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    stages = [step.LossScale(4.0), step.SkipNonFinite(), step.SkipSpikes(), step.ClipNorm(1.0)]
    optimizers = [step.Muon([model.weight], matmul_dtype=torch.float32), step.FusedAdamW([model.bias])]
    return train({"model": model, "optimizers": optimizers, "stages": stages})


def train(run):
    run["model"](torch.arange(4.0)).square().sum().backward()
    for optimizer in run["optimizers"]:
        optimizer.step()
        optimizer.zero_grad()
    return run


def write(file):
    """How the fixture was made, by commit 132b956."""
    with fake_world(2, rank=0):
        hooked = nn.Linear(2, 2)
        buffers = GradBuffers(hooked, shard="dp", overlap_gather=True, broadcast=False)
        step.ComposedOptimizer(hooked)
        torch.save({**trained(), "hooked": hooked}, file)
        buffers.close()


def test_they_go_on_training():
    loaded, expected = train(torch.load(FIXTURE, weights_only=False)), train(trained())
    for run in (loaded, expected):
        optimizer = step.ComposedOptimizer(run["model"], torch.optim.SGD, stages=run["stages"], lr=0.1)
        run["stages"][0].scale(run["model"](torch.ones(4)).sum()).backward()
        optimizer.step()
    torch.testing.assert_close(loaded["model"].state_dict(), expected["model"].state_dict())


def test_a_model_with_the_hooks_of_overlap_gather_runs():
    model = torch.load(FIXTURE, weights_only=False)["hooked"]
    assert b"forward_overlap" in FIXTURE.read_bytes()
    assert torch.equal(model(torch.zeros(2)), model.bias)
