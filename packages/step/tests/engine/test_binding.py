"""The optimizer follows its weights and buffers when they come late, change or are shared."""

import copy
import io

import pytest
import torch
from torch import nn, optim

from gradkit.core import GradkitError, Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import ClipNorm, ComposedOptimizer
from testing.buffers import give, weights
from testing.layouts import by_rank
from testing.steps import BUFFERS, composed_weights, ones, step_along


def weights_set_from_outside_are_adopted():
    for dtype in (torch.float32, torch.bfloat16):
        GradBuffers(model := ones(dtype=dtype), shard="dp")
        optimizer = ComposedOptimizer(model, optim.SGD, lr=0.5)
        step_along(optimizer, model.a)
        model.load_state_dict({"a": torch.full((5,), 5.0), "b": torch.ones(5)})
        step_along(optimizer, model.a)
        model.a.data, model.b.data = model.b.data, model.a.data
        step_along(optimizer, model.a)
        assert (model.a.tolist(), model.b.tolist()) == ([0.5] * 5, [4.5] * 5)


def test_weights_set_from_outside_are_adopted(ranks):
    ranks(2, weights_set_from_outside_are_adopted, timeout=40)


def weights_that_move_to_shared_memory_go_on_training():
    GradBuffers(model := ones(), shard="dp")
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1.0)
    for _ in range(3):
        step_along(optimizer, model.a)
        model.share_memory()
    assert model.a.tolist() == [-2] * 5


def test_weights_that_move_to_shared_memory_go_on_training(ranks):
    ranks(2, weights_that_move_to_shared_memory_go_on_training, timeout=40)


def a_cast_after_the_buffers_is_not_undone():
    GradBuffers(model := ones(), shard="dp")
    with pytest.raises(RuntimeError, match="cast the model first"):
        ComposedOptimizer(model.bfloat16())


def test_a_cast_after_the_buffers_is_not_undone(ranks):
    ranks(2, a_cast_after_the_buffers_is_not_undone, timeout=40)


def a_pickled_model_trains_on_its_own():
    for path in ({"shard": "dp"}, {"replicate": "dp"}):
        GradBuffers(model := ones(), **path)
        step_along(ComposedOptimizer(model, optim.SGD, lr=1.0), model.a)
        torch.save(model, file := io.BytesIO())
        for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            step_along(ComposedOptimizer(other, optim.SGD, lr=1.0), other.a, 3.0)
            assert (other.a.tolist(), model.a.tolist()) == ([-3] * 5, [0] * 5)


def test_a_pickled_model_trains_on_its_own(ranks):
    ranks(2, a_pickled_model_trains_on_its_own, timeout=40)


def a_stage_with_no_parameters_takes_part():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = ComposedOptimizer(by_rank([weight], []), stages=[ClipNorm(1)], mesh=Mesh.create({"pp": 2}))
    step_along(optimizer, weight, torch.tensor([3.0, 4.0]))
    assert optimizer.report["grad_norm"] == 5


def test_a_stage_with_no_parameters_takes_part(ranks):
    ranks(2, a_stage_with_no_parameters_takes_part, timeout=40)


def overlapping_optimizers():
    for order in (1, -1):
        GradBuffers(model := weights(1, 1), shard="dp")
        first, second = [ComposedOptimizer(list(model)[:count], optim.SGD, lr=1) for count in (1, 2)][::order]
        for optimizer in (first, second, first):  # in turn, each has gradients of its own
            give(model, [1.0, 1.0])
            optimizer.step()
        assert model[0] == -2
        second.step()  # as in torch, it has not applied these yet
        assert model[0] == -3


def test_optimizers_may_share_a_gradient(ranks):
    ranks(2, overlapping_optimizers)


def new_buffers_under_state_on_one_rank():
    for momentum in (0.5, 0.0):
        model, buffers, optimizer = composed_weights(BUFFERS[3], 1, momentum=momentum)
        give(model, [1.0])
        optimizer.step()
        buffers.close()
        GradBuffers(model)
        give(model, [1.0])
        if momentum:
            with pytest.raises(GradkitError, match="consolidate_state_dict"):
                optimizer.step()
            whole, optimizer = optimizer.consolidate_state_dict(), ComposedOptimizer(model, optim.SGD)
            optimizer.load_state_dict(whole)
        optimizer.step()
        assert model[0] == -1 - momentum


def test_all_ranks_refuse_new_buffers_if_any_has_state_for_the_old(ranks):
    ranks(2, new_buffers_under_state_on_one_rank)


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
