"""Gradients at the end of fp32's range, gradients that share memory, and torch's messages."""

import math
import re
import warnings

import pytest
import torch
from torch import nn

from gradkit import clip
from gradkit.core import GradkitError
from gradkit.norms import total_norm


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


def test_a_refused_step_stays_out_of_the_history():
    rule = clip.AutoClip()
    with pytest.raises(GradkitError, match=r"Tensor 1, of shape \(2,\).*share memory"):
        rule.clip_([with_grad(torch.ones(1)), with_grad(torch.ones(1).expand(2))])
    assert not len(rule.state_dict()["norms"])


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


@pytest.mark.parametrize("order", [2, 0.5, "inf"])
def test_a_non_finite_norm_has_torchs_message(order):
    parameter = with_grad(torch.tensor([math.nan]))
    with pytest.raises(RuntimeError) as torchs:
        nn.utils.clip_grad_norm_(parameter, 1, order, error_if_nonfinite=True)
    start = re.escape(str(torchs.value).partition(" To disable")[0])
    for call in (
        lambda: clip.clip_grad_norm_(parameter, 1, order, True),
        lambda: clip.ZClip().clip_(parameter, order, True),
        lambda: total_norm(parameter.grad, order, True),
    ):
        with pytest.raises(RuntimeError, match=f"^{start} The total norm is non-finite"):
            call()
    with pytest.raises(RuntimeError, match=rf"^{start} The norm of \['a'\] is non-finite"):
        clip.clip_grad_norms_({"a": parameter}, 1, order, True)


def test_a_filter_for_torchs_warning_of_an_empty_generator_matches():
    with pytest.warns(UserWarning, match="empty generator") as torchs:
        nn.utils.clip_grad_norm_((p for p in ()), 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", re.escape(str(torchs[0].message)))
        for call in (clip.clip_grad_norm_, clip.clip_grad_value_, clip.AutoClip().clip_):
            with pytest.raises(UserWarning, match="Got an empty generator"):
                call((p for p in ()), 1)
