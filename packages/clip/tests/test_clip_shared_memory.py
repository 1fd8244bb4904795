"""Gradients that lie in the same memory."""

import pytest
import torch
from torch import nn

from gradkit import clip
from gradkit.core import GradkitError


def with_grad(grad, weight=0.0):
    parameter = nn.Parameter(torch.full_like(grad, weight))
    parameter.grad = grad
    return parameter


def test_shared_memory_is_scaled_once():
    shared = torch.ones(2, 2)
    parameters = [with_grad(view) for view in (shared, shared, shared.t(), shared.view(4))]
    assert clip.clip_grad_norm_(parameters * 2, 2) == 4
    assert shared.flatten().tolist() == pytest.approx([0.5] * 4)


EACH_ITS_OWN = {
    "groups": lambda a, b: clip.clip_grad_norms_({"a": a, "b": b}, {"a": 1.0, "b": 3.0}),
    "unit-wise": lambda a, b: clip.clip_grad_unitwise_([a, b], 0.5),
}


@pytest.mark.parametrize("rule", EACH_ITS_OWN)
def test_one_gradient_of_two_parameters_gets_each_its_own_factor(rule):
    shared = torch.full((4,), 5.0)
    first, second = with_grad(shared, weight=1.0), with_grad(shared, weight=3.0)
    EACH_ITS_OWN[rule](first, second)
    assert [*first.grad, *second.grad] == pytest.approx([0.5] * 4 + [1.5] * 4)


@pytest.mark.parametrize("rule", EACH_ITS_OWN)
def test_a_shared_main_grad_is_refused_where_factors_differ(rule):
    first, second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    first.main_grad = second.main_grad = torch.full((4,), 5.0)
    with pytest.raises(GradkitError, match="clipped twice"):
        EACH_ITS_OWN[rule](first, second)
    assert first.main_grad.tolist() == [5] * 4


def test_gradients_that_share_some_elements_are_refused():
    memory = torch.ones(6)
    with pytest.raises(GradkitError, match=r"Tensor 1.*clipped twice"):
        clip.clip_grad_norm_([with_grad(memory[:4]), with_grad(memory[2:])], 0.1)
    assert memory.tolist() == [1] * 6


@pytest.mark.parametrize("rule", EACH_ITS_OWN)
def test_interleaved_gradients_stay_where_they_are(rule):
    memory = torch.full((4, 2), 5.0)
    EACH_ITS_OWN[rule](with_grad(memory[:, 0], weight=1.0), with_grad(memory[:, 1], weight=3.0))
    assert memory.flatten().tolist() == pytest.approx([0.5, 1.5] * 4)
