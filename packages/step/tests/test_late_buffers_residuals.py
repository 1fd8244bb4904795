"""Buffers that are built after their optimizer learn of it only at its next call."""

import pytest
import torch
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import ComposedOptimizer


def norm_after_a_dropped_spike(by_the_optimizer):
    """Over the true norm. Every rank has the same batch."""
    torch.manual_seed(0)
    model, batch = nn.Linear(64, 64), torch.randn(8, 64)
    true = torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))
    optimizer = ComposedOptimizer(model, torch.optim.SGD)
    buffers = GradBuffers(model, wire=torch.int8)
    (2**14 * model(batch).square().mean()).backward()
    grad_norm(model)
    drop = optimizer.zero_grad if by_the_optimizer else buffers.zero
    drop()
    model(batch).square().mean().backward()
    return float(grad_norm(model) / nn.utils.get_total_norm(true))


KNOWN_LIMIT = pytest.mark.xfail(strict=True, raises=AssertionError, reason="see docs/limits.md")


@pytest.mark.parametrize("by_the_optimizer", [True, pytest.param(False, marks=KNOWN_LIMIT)])
def test_a_dropped_first_batch_leaves_no_residual(ranks, by_the_optimizer):
    assert ranks(2, norm_after_a_dropped_spike, by_the_optimizer) == pytest.approx([1, 1], rel=0.01)
