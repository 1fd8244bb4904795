"""Every rule refuses bad input before it changes a gradient."""

import math
import re
import warnings

import pytest
import torch
from torch import nn

from gradkit import clip
from gradkit.core import GradkitError, Mesh
from gradkit.norms import total_norm
from testing.layouts import with_grad

RULES = {
    "norm": clip.clip_grad_norm_,
    "known norm": lambda model, limit: clip.clip_grads_with_norm_(model, limit, 10.0),
    "groups": lambda model, limit: clip.clip_grad_norms_(dict(model.named_children()), limit),
    "value": clip.clip_grad_value_,
    "unitwise": clip.clip_grad_unitwise_,
    "history": lambda model, limit: clip.ZClip(max_norm=limit).clip_(model),
}


@pytest.fixture
def model():
    model = nn.ModuleDict({"first": nn.Linear(2, 2), "last": nn.Linear(2, 2)})
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 9.0)
    yield model
    assert all(parameter.grad.eq(9).all() for parameter in model.parameters())


@pytest.mark.parametrize("limit", [-1, math.nan])
@pytest.mark.parametrize("rule", RULES)
def test_a_negative_or_nan_limit(model, rule, limit):
    with pytest.raises(ValueError, match="must be 0 or more"):
        RULES[rule](model, limit)


@pytest.mark.parametrize("rule", RULES)
def test_an_integer_gradient_is_named(model, rule):
    model["last"].bias.main_grad = torch.ones(2, dtype=torch.int32)
    with pytest.raises(GradkitError, match=r"'last\.bias'.*int32"):
        RULES[rule](model, 0.1)


@pytest.mark.parametrize("rule", RULES)
def test_a_gradient_that_cannot_be_written(model, rule):
    model["last"].bias.grad = torch.tensor(9.0).expand(2)
    with pytest.raises(GradkitError, match=r"'last\.bias'.*share memory"):
        RULES[rule](model, 0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda model: clip.clip_grad_norm_(model, 1, mesh=Mesh.create({"dp": 1}), pipeline="pp"),
            "Unknown axis",
        ),
        (lambda model: clip.clip_grad_norm_(model, 1, -2), "norm_type"),
        (lambda model: clip.clip_grads_with_norm_(model, 1, torch.ones(2)), "one number"),
        (lambda model: clip.clip_grads_with_norm_(model, 1, -5.0), "cannot be -5"),
        (
            lambda model: clip.clip_grad_norms_({"a": model, "b": model["last"]}, 1),
            "weight.*both 'a' and 'b'",
        ),
        (lambda model: clip.clip_grad_norms_(model, {"first": 1}), r"no limit for \['last'\]"),
        (lambda model: clip.clip_grad_norms_(model, {"first": 1, "last": -1}), r"max_norm\['last'\]"),
        (
            lambda model: clip.clip_grad_value_([*model.parameters(), with_grad([1j], torch.cfloat)], 1),
            "Complex",
        ),
    ],
)
def test_other_mistakes(model, mistake, message):
    with pytest.raises(GradkitError, match=message):
        mistake(model)


@pytest.mark.parametrize("rule", [name for name in RULES if name != "groups"])
def test_an_exhausted_generator_warns(rule):
    with pytest.warns(UserWarning, match="exhausted") as caught:
        RULES[rule](iter([]), 1)
    assert caught[0].filename == __file__


def test_a_refused_step_stays_out_of_the_history():
    rule = clip.AutoClip()
    with pytest.raises(GradkitError, match=r"Tensor 1, of shape \(2,\).*share memory"):
        rule.clip_([with_grad(torch.ones(1)), with_grad(torch.ones(1).expand(2))])
    assert not len(rule.state_dict()["norms"])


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
