"""`ReportNorms` against norms worked out by hand."""

from torch import optim

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, ReportNorms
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
