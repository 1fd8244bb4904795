"""What an `optimizer_class` that is not gradkit's is given, and what it may do with that."""

import pytest
import torch
from torch import nn, optim

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, FusedAdamW, SkipNonFinite
from testing.buffers import give, weights
from testing.optimizers import Counting
from testing.steps import BUFFERS, composed_weights


class Tagged(optim.Optimizer):
    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        (group,) = self.param_groups
        for name, p in zip(group["param_names"], group["params"], strict=True):
            if isinstance(p, nn.Parameter) and p.is_leaf and p.grad is not None and name != "1":
                p.data.sub_(p.grad * getattr(p, "lr_scale", 1))


def as_in_torch():
    for options in BUFFERS:
        for dtype in (torch.float32, torch.bfloat16):
            model, _, optimizer = composed_weights(
                options, 200, kind=Counting, dtype=dtype, stages=[SkipNonFinite()]
            )
            for gradient in (1.0, torch.nan, 2.0):
                give(model, [gradient])
                optimizer.step()
            assert (model[0] == -0.5).all()
            assert optimizer.param_groups[0]["step"] == 2
            again = composed_weights(options, 200, kind=Counting, dtype=dtype, stages=[SkipNonFinite()])
            again[2].load_state_dict(optimizer.consolidate_state_dict())
            give(again[0], [9.0])
            again[2].step()
            assert (again[0][0] == 0).all()

            model, _, optimizer = composed_weights(options, 200, 3, kind=Tagged, dtype=dtype)
            model[0].lr_scale = 3
            give(model, [1.0, 1.0])
            optimizer.step()
            assert (model[0] == -2).all()
            assert (model[1] == 1).all()


def test_an_optimizer_finds_its_parameters_and_counts_as_in_torch(ranks):
    ranks(2, as_in_torch)


def test_a_whole_weight_with_no_master_is_the_parameter_itself():
    model, seen = weights(2), []
    hooked = lambda params, lr: (inner := optim.SGD(params, lr), seen.extend(params))[0]  # noqa: E731, F841
    optimizer = ComposedOptimizer(model, hooked, lr=1)
    give(model, [1.0])
    optimizer.step()
    assert seen[-1] is model[0]
    assert model[0].grad is None


def test_an_inner_optimizer_may_find_all_of_one_set_of_buffers_unused():
    model = weights(1, 1)
    for weight in model:
        GradBuffers([weight])
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1)
    for gradients in ([1.0, 1.0], [1.0, None]):
        give(model, gradients)
        optimizer.step()
    assert torch.cat(list(model)).tolist() == [-1, 0]


def test_an_inner_optimizer_that_raises_keeps_no_gradient():
    class Picky(optim.SGD):
        def step(self, closure=None):
            if any(p.grad is not None and p.grad.max() > 50 for p in self.param_groups[0]["params"]):
                raise KeyError
            super().step()

    optimizer = ComposedOptimizer(model := weights(1, 1), Picky, lr=1.0)
    give(model, [100, 1])
    with pytest.raises(KeyError):
        optimizer.step()
    give(model, [None, 1])
    optimizer.step()
    assert [parameter.item() for parameter in model] == [1, 0]


def test_an_inner_optimizer_may_assign_to_data():
    class Assigns(optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.data = p.data - p.grad

    for dtype in (torch.float32, torch.bfloat16):
        optimizer = ComposedOptimizer(model := weights(1, dtype=dtype), Assigns)
        for _ in range(2):
            give(model, [1])
            optimizer.step()
        assert model[0].item() == -1


def a_matrix_optimizer_is_refused_on_element_shards():
    GradBuffers(model := nn.Linear(4, 4, bias=False), shard="dp")
    for kind in (optim.Muon, type("ChangedRule", (FusedAdamW,), {})):
        with pytest.raises(ValueError, match="split='tensors'"):
            ComposedOptimizer(model, kind)


def test_a_matrix_optimizer_is_refused_on_element_shards(ranks):
    ranks(2, a_matrix_optimizer_is_refused_on_element_shards, timeout=40)
