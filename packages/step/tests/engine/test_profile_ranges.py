"""A profile names each part of the step, and without a profiler that costs nothing."""

import torch
from torch import nn

from gradkit.step import ClipNorm, SkipNonFinite, compose
from testing.buffers import batch, mlp
from testing.steps import step_mlp


def labels_in_a_profile():
    model = nn.Sequential(*mlp())
    stages = [SkipNonFinite(), ClipNorm(1.0)]
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=stages)
    with torch.profiler.profile() as profile:
        with optimizer.no_sync():
            model(batch(0)).sum().backward()
        step_mlp(model, optimizer)
    return {event.name for event in profile.events() if event.name.startswith("gradkit::")}


def test_a_default_profile_has_a_range_for_each_part_of_the_step(ranks):
    parts = ["accumulate", "pack", "reduce", "stage/SkipNonFinite", "stage/ClipNorm", "update", "gather"]
    assert ranks(2, labels_in_a_profile) == [{f"gradkit::{part}" for part in parts}] * 2


def test_no_range_is_made_without_a_profiler(monkeypatch):
    monkeypatch.setattr(torch.profiler, "record_function", None)
    model = mlp()
    step_mlp(model, compose(model, torch.optim.AdamW(model.parameters()), stages=[ClipNorm(1.0)]))
    assert not torch.equal(model[0].weight, mlp()[0].weight)
