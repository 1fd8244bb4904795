"""The rest of `torch.optim.Optimizer`: lists of parameters, hooks and closures."""

import pytest
import torch
from torch import nn, optim

from gradkit.core import GradkitError
from gradkit.norms import grad_norm
from gradkit.step import ComposedOptimizer, FusedAdamW
from testing.buffers import give, weights
from testing.steps import composed_weights


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("kind", [ComposedOptimizer, FusedAdamW])
def test_a_parameter_listed_twice_is_refused(kind):
    (weight,) = weights(1)
    with pytest.raises(GradkitError, match="twice"):
        kind([weight, weight]).step()


def test_two_parameters_on_one_memory_both_count_or_are_refused():
    def pair(dtype):
        memory = torch.ones(1, dtype=dtype)
        return [nn.Parameter(memory), nn.Parameter(memory)]

    optimizer = ComposedOptimizer(both := pair(torch.float32), optim.SGD, lr=0.125)
    give(both, [1.0, 2.0])
    optimizer.step()
    assert both[0] == both[1] == 0.625
    for dtype, kind in ((torch.bfloat16, optim.SGD), (torch.float32, FusedAdamW)):
        with pytest.raises(GradkitError, match="one memory"):
            ComposedOptimizer([{"params": [each]} for each in pair(dtype)], kind)


def test_a_gradient_that_a_closure_assigns_after_a_norm_counts():
    model, _, optimizer = composed_weights({}, 1)

    def closure():
        give(model, [1.0])
        grad_norm(model)
        model[0].grad = torch.full([1], 7.0)

    optimizer.step(closure)
    assert optimizer.report["grad_norm"] == 7


@pytest.mark.parametrize("kind", [ComposedOptimizer, FusedAdamW])
def test_step_hooks_run_once_for_a_subclass_with_its_own_step(kind):
    class Own(kind):
        def step(self, closure=None):
            return super().step(closure)

    calls = []
    for each in (kind, Own):
        optimizer = each(weights(1).parameters())
        optimizer.register_step_post_hook(lambda stepped, *_: calls.append(type(stepped)))
        optimizer.step()
    assert calls == [kind, Own]


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ValueError, match="on its own"):
        ComposedOptimizer(nn.Linear(1, 1), optim.LBFGS)


def test_hooks_run_and_the_callers_group_stays_live():
    group, calls = {"params": [nn.Parameter(torch.ones(1))]}, []
    optimizer = ComposedOptimizer([group])
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]
    assert optimizer.param_groups[0] is group
