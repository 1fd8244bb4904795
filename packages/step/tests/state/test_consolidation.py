"""Whole state dicts: gathered from shards, and loaded into them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, FusedAdamW, LossScale, load_checkpoint, save_checkpoint
from testing.buffers import assert_near, give
from testing.checkpoints import assert_identical, rank, reloaded
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh
from testing.steps import BUFFERS, composed_weights, ones, step_along


def test_masters_and_stages_load_and_a_later_lr_is_used():
    def build():
        weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        return weight, ComposedOptimizer(
            [weight], optim.SGD, stages=[LossScale(1, growth_interval=1)], lr=1e-3
        )

    (weight, first), (other, second) = build(), build()
    weight.grad = -torch.ones_like(weight)
    first.step()
    second.load_state_dict(reloaded(first.state_dict()))
    assert second.state[other]["master"].item() == pytest.approx(1.001)
    optim.lr_scheduler.LambdaLR(second, lambda _: 500)
    other.grad = torch.ones_like(other)
    second.step()
    assert second.state[other]["master"].item() == pytest.approx(1.001 - 0.5 / 2)


def plain_state_loads_before_late_buffers_and_consolidates():
    plain, slope = ones(size=300), torch.linspace(-1, 2, 300)
    step_along(reference := optim.AdamW(plain.parameters()), plain.a, slope)
    optimizer = ComposedOptimizer(model := copy.deepcopy(plain))
    optimizer.load_state_dict(reference.state_dict())
    GradBuffers(model, shard="dp")
    reference.zero_grad()
    step_along(reference, plain.a)
    step_along(optimizer, model.a)
    torch.testing.assert_close(model.a, plain.a)
    dist.all_gather_object(shards := [None, None], optimizer.shard_state_dict())
    optimizer.load_state_dict(by_rank(*shards))
    with pytest.raises(ValueError, match="shard of"):
        optimizer.load_state_dict(by_rank(*reversed(shards)))
    torch.testing.assert_close(optimizer.consolidate_state_dict()["state"], reference.state_dict()["state"])


def test_plain_state_loads_before_late_buffers_and_consolidates(ranks):
    ranks(2, plain_state_loads_before_late_buffers_and_consolidates, timeout=40)


def fsdp_state_consolidates_whole():
    fully_shard(model := nn.Linear(2, 3), mesh=device_mesh(dp=2))
    step_along(optimizer := ComposedOptimizer(model), model(torch.ones(2)))
    whole, plain = optimizer.consolidate_state_dict(), nn.Linear(2, 3)
    (alone := ComposedOptimizer(plain)).load_state_dict(whole)
    optimizer.load_state_dict(whole)
    for moment in (
        alone.state[plain.weight]["exp_avg"],
        optimizer.state[model.weight]["exp_avg"].full_tensor(),
    ):
        torch.testing.assert_close(moment, torch.full((3, 2), 0.1))


def test_fsdp_state_consolidates_whole(ranks):
    ranks(2, fsdp_state_consolidates_whole, timeout=40)


def saved_after_close(folder):
    for options in BUFFERS[2:]:
        model, buffers, optimizer = composed_weights(options, 200, 3, kind=FusedAdamW, dtype=torch.bfloat16)
        give(model, [torch.arange(200.0), 1.0])
        optimizer.step()
        expected = copy.deepcopy(optimizer.state_dict()["state"]), optimizer.consolidate_state_dict()["state"]
        buffers.close()
        assert_identical(optimizer.consolidate_state_dict()["state"], expected[1])
        save_checkpoint(folder, model, optimizer)
        model, _, other = composed_weights(options, 200, 3, kind=FusedAdamW, dtype=torch.bfloat16)
        load_checkpoint(folder, model, other)
        assert_identical(other.state_dict()["state"], expected[0])


def test_the_state_is_saved_after_the_buffers_have_closed(ranks, tmp_path):
    ranks(2, saved_after_close, tmp_path)


class Tiny(optim.Optimizer):
    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p]["last"] = p.grad.to(torch.float8_e4m3fn)


def gathers_on_one_rank():
    ramp, mesh = torch.arange(40_000.0) % 9, device_mesh(outer=2, dp=2)
    for path in ("zero", "hsdp", "fsdp", "float8"):
        model = nn.Linear(1, 40_000, bias=False)
        if path == "fsdp":
            fully_shard(model, mesh=device_mesh(dp=4))
        else:
            GradBuffers(
                model,
                mesh,
                **{"shard": "dp", "replicate": "outer"} if path == "hsdp" else {"shard": ("outer", "dp")},
            )
        optimizer = ComposedOptimizer(model, *[Tiny] if path == "float8" else [], lr=0.1)
        (model(torch.ones(1)) * ramp).sum().backward()
        optimizer.step()
        with record_collectives() as calls:
            whole = optimizer.consolidate_state_dict(to=1)
        if rank() == 1:
            found = (
                whole["state"][0]["last"].float() if path == "float8" else whole["state"][0]["exp_avg"] * 10
            )
            assert_near(found, ramp[:, None])
        else:
            assert whole is None
            assert sum(call.received for call in calls) < 4000


def test_only_the_rank_that_wants_the_whole_state_receives_it(ranks):
    ranks(4, gathers_on_one_rank)
