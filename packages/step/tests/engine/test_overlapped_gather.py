"""Gathers overlap the update, and with `overlap_gather` no forward reads a weight before it has arrived."""

import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from gradkit import kernels
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.weights.sharded import FlatWeights
from gradkit.step import ComposedOptimizer, FusedAdamW
from gradkit.step.engine import plan
from testing.buffers import give, weights
from testing.steps import step_along


class FusedInOneMode(nn.Module):
    """Reads its child's weights itself in one mode, as a block with a fused path does."""

    def __init__(self, fused_in_training):
        super().__init__()
        self.linear, self.fused_in_training = nn.Linear(8, 8), fused_in_training

    def forward(self, inputs):
        if self.training == self.fused_in_training:
            return nn.functional.linear(inputs, self.linear.weight, self.linear.bias)
        return self.linear(inputs)


def forwards_while_the_gather_is_late():
    gather = FlatWeights.gather

    def gather_only_when_awaited(weights):
        gather(weights)
        weights.wait()
        arrived = weights._flat.clone()
        weights._flat.fill_(math.nan)
        weights._gather = mock.Mock(wait=lambda: weights._flat.copy_(arrived))

    def outputs(overlap_gather):
        torch.manual_seed(0)
        attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        model = nn.Sequential(attention, FusedInOneMode(True), FusedInOneMode(False))
        GradBuffers(model, shard="dp", bucket_bytes=1, overlap_gather=overlap_gather)
        optimizer, data = ComposedOptimizer(model, lr=0.1), torch.randn(2, 2, 5, 8)[dist.get_rank()]
        for training in (True, True, False, True, True, False):
            with torch.set_grad_enabled(training):
                output = model.train(training)(data)
            if training:
                output[..., 0].sum().backward()
                optimizer.step()
            yield output.detach()

    expected = list(outputs(overlap_gather=False))
    with mock.patch.object(FlatWeights, "gather", gather_only_when_awaited):
        torch.testing.assert_close(list(outputs(overlap_gather=True)), expected)


def test_a_module_waits_for_the_weights_of_children_that_it_does_not_call(ranks):
    ranks(2, forwards_while_the_gather_is_late)


class CountsItsCalls(optim.SGD):
    elementwise = True

    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        super().step()


def updates_and_gathers(kind, batch_elements):
    """The order of one step's events, for three buckets."""
    GradBuffers(model := weights(128, 128, 128), shard="dp", bucket_bytes=512)
    with mock.patch.object(plan, "CPU_BATCH_ELEMENTS", batch_elements):
        optimizer = ComposedOptimizer(model, kind, lr=1.0)
    give(model, [1, 1, 1])
    events, gather = [], FlatWeights.gather

    class Spy(kernels.ReferenceBackend):
        def adamw(self, *arguments):
            events.append("u")
            super().adamw(*arguments)

    def sgd(*arguments, update=sys.modules["torch.optim.sgd"].sgd, **options):
        events.append("u")
        update(*arguments, **options)

    with (
        kernels.use_backend(Spy()),
        mock.patch.object(sys.modules["torch.optim.sgd"], "sgd", sgd),
        mock.patch.object(FlatWeights, "gather", lambda flat: (events.append("g"), gather(flat))),
    ):
        optimizer.step()
    assert all(parameter.abs().max() < 0.02 for parameter in model)
    return "".join(events), optimizer.param_groups[0].get("calls")


def every_order():
    for kind in (FusedAdamW, optim.SGD):
        assert updates_and_gathers(kind, 64) == ("ugugug", None)
        assert updates_and_gathers(kind, 128) == ("uggug", None)
    events, calls = updates_and_gathers(CountsItsCalls, 64)
    assert (events.lstrip("u"), calls) == ("ggg", 1)


def test_gathers_overlap_updates_and_small_buckets_share_one(ranks):
    ranks(2, every_order)


def saved_while_the_gather_overlaps():
    from safetensors.torch import load, save

    model = nn.Linear(300, 2)
    model.bias.requires_grad_(False)
    GradBuffers(model, shard="dp", overlap_gather=True)
    expected = {"weight": model.weight.detach() - 1, "bias": model.bias.clone()}
    step_along(ComposedOptimizer(model, optim.SGD, lr=1.0), model(torch.ones(300)))
    torch.testing.assert_close(load(save(model.state_dict())), expected)


def test_safetensors_saves_flat_and_frozen_weights_while_the_gather_overlaps(ranks):
    pytest.importorskip("safetensors")
    ranks(2, saved_while_the_gather_overlaps)
