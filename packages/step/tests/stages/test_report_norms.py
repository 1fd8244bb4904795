"""`ReportNorms` against norms worked out by hand."""

import math
from unittest import mock

import pytest
import torch
from torch import optim

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, ReportNorms
from gradkit.step.stages import report_norms
from testing.buffers import give, weights
from testing.narrow import precise
from testing.steps import ones, step_along


def norms_are_reported_every_other_step():
    GradBuffers(model := ones(size=4), shard="dp")
    optimizer = ComposedOptimizer(model, optim.SGD, stages=[ReportNorms({"a": model.a}, 2)], lr=2.0)
    step_along(optimizer, model.a)
    assert "grad_norm/a" not in optimizer.report
    step_along(optimizer, model.a)
    assert [optimizer.report[f"{kind}_norm/a"] for kind in ("grad", "weight", "update")] == [2, 6, 4]


def test_norms_are_reported_every_other_step(ranks):
    ranks(2, norms_are_reported_every_other_step, timeout=40)


@mock.patch.object(report_norms, "CHUNK_ELEMENTS", 100)
def chunks_add_up(order):
    model = weights((70,), (9, 30), (0, 2), (), (40,), dtype=torch.bfloat16)
    GradBuffers(model, shard="dp")
    stages = [ReportNorms({"all": model}, norm_type=order)]
    optimizer = ComposedOptimizer(
        model, stages=stages, lr=0.3, eps=1.0, weight_decay=0, master_dtype=torch.int16
    )
    give(model, [torch.arange(1, p.numel() + 1.0).view_as(p) for p in model])
    optimizer.step()
    state = optimizer.consolidate_state_dict()["state"]
    masters = torch.cat(
        [precise(p.detach(), state.get(at, {})).flatten() for at, p in enumerate(model)]
    ).double()
    for kind, values in (("weight", masters), ("update", masters - 1)):
        assert optimizer.report[f"{kind}_norm/all"].item() == pytest.approx(
            values.norm(order).item(), rel=1e-6
        )


@pytest.mark.parametrize("order", [0, 1, 3, math.inf, -math.inf])
def test_norms_of_weights_are_taken_a_few_at_a_time(ranks, order):
    ranks(2, chunks_add_up, order)
