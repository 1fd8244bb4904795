"""Gradients at the end of fp32's range."""

import math

import pytest
import torch
from torch import nn

from gradkit import clip


def with_grad(grad, weight=0.0):
    parameter = nn.Parameter(torch.full_like(grad, weight))
    parameter.grad = grad
    return parameter


def after_norms_of(limit, rule):
    for _ in range(2):
        rule.threshold(torch.tensor(limit, dtype=torch.float64))
    return rule


TO_A_LIMIT = {
    "norm": clip.clip_grad_norm_,
    "groups": lambda p, limit: clip.clip_grad_norms_({"all": p}, limit),
    "AutoClip": lambda p, limit: after_norms_of(limit, clip.AutoClip(50)).clip_(p),
    "ZClip": lambda p, limit: after_norms_of(limit, clip.ZClip(warmup_steps=2)).clip_(p),
    "ZClip's limit": lambda p, limit: clip.ZClip(max_norm=limit).clip_(p),
    "unit-wise": lambda p, limit: clip.clip_grad_unitwise_(p, limit, eps=1.0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("limit", [1.0, 1e-3, 1e-9])
@pytest.mark.parametrize("rule", TO_A_LIMIT)
def test_the_largest_gradients_are_clipped_to_full_precision(rule, limit, dtype):
    parameter = with_grad(torch.full((4,), 3e38, dtype=dtype))
    TO_A_LIMIT[rule](parameter, limit)
    expected = torch.full((4,), limit / 2, dtype=torch.float64)
    torch.testing.assert_close(parameter.grad.double(), expected, rtol=torch.finfo(dtype).eps, atol=0)


def test_a_norm_beyond_fp32_enters_the_history_as_it_is():
    rule = clip.AutoClip()
    assert rule.clip_(with_grad(torch.full((4,), 3e38))) == math.inf
    assert rule.state_dict()["norms"].tolist() == pytest.approx([6e38])
