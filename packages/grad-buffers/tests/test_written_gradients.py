"""Other optimizers on the buffers, and writes by hand: each counts, or is refused."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import ComposedOptimizer
from testing.buffers import assert_gradients, assert_near, every_path, give, weights
from testing.layouts import by_rank


def sgd(model, **options):
    return ComposedOptimizer(model, torch.optim.SGD, lr=1.0, **options)


class Descent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.data.sub_(p.grad)


def gradient_of(p):
    return getattr(p, "main_grad", p.grad)


class ReadsMainGrad(Descent):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(gradient_of(p))


class HandsOver(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = p.main_grad
        super().step()
        self.zero_grad()


class Wrapper(Descent):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"])
        self.inner = inner

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "way", ["plain", "compiled", "view", "copy", "hook", "main_grad", "subclass", "wrapper"]
)
def test_any_optimizer_gets_the_gradient(way):
    def hand_over(*_):
        for p in model:
            p.grad = buffers.full_grad(p) if way == "copy" else buffers.local_grad(p)

    buffers = GradBuffers(model := weights(2, 3))
    optimizer = {
        "main_grad": lambda: ReadsMainGrad(model),
        "subclass": lambda: HandsOver(model, lr=1.0),
        "wrapper": lambda: Wrapper(sgd(model)),
    }.get(way, lambda: torch.optim.SGD(model, lr=1.0))()
    if way == "hook":
        optimizer.register_step_pre_hook(hand_over)
    for _ in range(2):
        give(model, [2, 2])
        buffers.finish()
        if way in ("view", "copy"):
            hand_over()
        (torch.compile(optimizer.step, backend="eager") if way == "compiled" else optimizer.step)()
        buffers.zero()
    assert [p.unique().item() for p in model] == [-3, -3]


def late_writes():
    for path in every_path().values():
        model = weights(200)
        buffers, optimizer = GradBuffers(model, **path), sgd(model)
        give(model, [1])
        grad_norm(model)
        model[0].grad = by_rank(None, torch.full([200], 5.0))
        buffers.add(model[0], torch.ones(200))
        buffers.local_grad(model[0]).add_(2.5)
        optimizer.step()
        assert_near(model[0], -5)

        give(model, [1])
        if dist.get_rank() == 0:
            buffers.local_grad(model[0])  # meets the other's finish() inside its step
        optimizer.step()
        assert_near(model[0], -6)


def test_what_is_assigned_added_or_written_after_a_norm_counts(ranks):
    ranks(2, late_writes, timeout=60)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda model: setattr(model[0], "main_grad", model[0].main_grad * 2), "assigned after"),
        (lambda model: model[1].requires_grad_(), "was frozen"),
        (lambda model: setattr(model[0], "grad", model[0].main_grad), None),
    ],
)
def test_other_changes_after_a_norm(write, message):
    model = weights(2, 2)
    model[1].requires_grad_(False)
    GradBuffers(model)
    optimizer = sgd(model)
    give(model, [1, None])
    grad_norm(model)
    write(model)
    with pytest.raises(GradkitError, match=message) if message else nullcontext():
        optimizer.step()
    assert_near(model[0], 1 if message else 0)


def by_hand_under_ddp():
    module = torch.nn.Module()
    module.weights = model = weights(2, 2)
    module.forward = lambda: model[0].sum()
    ddp = torch.nn.parallel.DistributedDataParallel(module)
    ddp.register_comm_hook(Fp32AccumState(buffers := GradBuffers(model)), fp32_accum_hook)
    model[1].grad = torch.full([2], by_rank(2.0, 4.0))
    with ddp.no_sync():
        ddp().backward()
    assert_gradients(buffers, model, [1, 3], 0)


def test_a_gradient_set_by_hand_survives_a_backward_under_ddp(ranks):
    ranks(2, by_hand_under_ddp)


class AddsToMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        context.weight = weight
        return weight.sum()

    @staticmethod
    def backward(context, gradient):
        context.weight.main_grad.add_(gradient)


def refuses_stray_writes():
    used, unused = weights = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    buffers = GradBuffers(weights)
    (AddsToMainGrad.apply(used) + unused.sum()).backward()
    with pytest.raises(GradkitError, match="was written while it stood for no gradient"):
        buffers.finish()
    used.sum().backward()
    buffers.finish()
    for weight in weights:
        weight.main_grad.mul_(3)
    used.sum().backward()
    assert buffers.full_grad(used).tolist() == [4, 4]


def test_a_layer_that_adds_to_main_grad_is_refused(ranks):
    refuses_stray_writes()
    ranks(2, refuses_stray_writes)


def test_zeroing_one_gradient_twice_in_a_call_leaves_the_other():
    model = nn.Linear(1, 1)
    GradBuffers(model)
    model(torch.full((1,), 3.0)).backward()
    torch._foreach_zero_([model.weight.grad] * 2)
    assert (model.weight.grad.item(), model.bias.grad.item()) == (0, 1)


def test_adding_twice_to_a_spent_gradient_leaves_one_that_is_pending():
    model = nn.Linear(1, 1)
    buffers = GradBuffers(model)
    optimizer = sgd([model.weight])
    model(torch.full((1,), 3.0)).backward()
    optimizer.step()
    buffers.add([model.weight] * 2, [torch.ones(1, 1)] * 2)
    assert (model.weight.grad.item(), model.bias.grad.item()) == (2, 1)
