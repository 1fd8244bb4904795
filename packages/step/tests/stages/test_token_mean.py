"""`TokenMean`: whose tokens are counted, and when the counts are dropped."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradkit.core import GradkitError, Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, TokenMean
from testing.buffers import give
from testing.checkpoints import rank
from testing.fake_world import fake_world
from testing.layouts import by_rank, device_mesh
from testing.steps import composed_weights, sgd_step, step_along


def test_zero_tokens_skip():
    moved, report = sgd_step([TokenMean()], [1.0])
    assert (moved, report["skipped"]) == ([0], True)


def test_a_second_data_axis_is_not_guessed():
    with fake_world(4):
        mesh = Mesh.create({"dp": 2, "cp": 2})
        optimizer = ComposedOptimizer(nn.Linear(1, 1), stages=[TokenMean(averaged=True)], mesh=mesh)
        with pytest.raises(ValueError, match="over="):
            optimizer.step()


def tokens_beside_an_empty_stage():
    mesh, weight = device_mesh(pp=2, dp=2), nn.Parameter(torch.zeros(1))
    is_empty, tokens = mesh.get_local_rank("pp") == 1, TokenMean(over=mesh["dp"], averaged=True)
    if not is_empty:
        GradBuffers([weight], mesh["dp"])
    params = [] if is_empty else [weight]
    optimizer = ComposedOptimizer(params, optim.SGD, stages=[tokens], pipeline=mesh["pp"], lr=1.0)
    tokens.add(by_rank(1, 3, 1, 3))
    step_along(optimizer, weight, 6.0)
    return optimizer.report["grad_norm"].item(), weight.item()


def test_token_counts_travel_when_stages_know_different_ranks(ranks):
    assert ranks(4, tokens_beside_an_empty_stage) == [(3, -3), (3, -3), (3, 0), (3, 0)]


def tokens_under_buffers_that_only_accumulate():
    model, tokens = fully_shard(nn.Linear(2, 2), mesh=device_mesh(dp=2)), TokenMean()
    GradBuffers(model.parameters(), replicate=())
    optimizer = ComposedOptimizer(model.parameters(), stages=[tokens])
    tokens.add(1)
    with pytest.raises(GradkitError, match="over="):
        optimizer.step()


def test_token_mean_asks_where_buffers_name_no_ranks(ranks):
    ranks(2, tokens_under_buffers_that_only_accumulate)


def tokens_of_a_discarded_batch(in_buffers):
    weight = nn.Parameter(torch.zeros(1))
    tokens = TokenMean() if in_buffers else TokenMean(over="dp", averaged=True)
    if in_buffers:
        buffers = GradBuffers([weight])
    else:
        weight.main_grad = torch.ones(1)
    optimizer = ComposedOptimizer([weight], optim.SGD, stages=[tokens], lr=1.0)
    tokens.add(100)
    if in_buffers and by_rank(True, False):
        weight.sum().backward()
    optimizer.zero_grad()
    if in_buffers:
        buffers.zero()
    tokens.add(1)
    optimizer.step()
    return optimizer.report["tokens"].item()


@pytest.mark.parametrize("in_buffers", [True, False], ids=["on another rank", "in main_grad"])
def test_zero_grad_drops_the_counts_wherever_the_gradient_was(ranks, in_buffers):
    assert ranks(2, tokens_of_a_discarded_batch, in_buffers) == [2, 2]


def tokens_after_a_failure():
    for options in (None, {"overlap": False}, {}, {"shard": "dp", "zero_stage": 2}):
        tokens = TokenMean(over="dp", averaged=True)
        model, buffers, optimizer = composed_weights(options, 1, stages=[tokens], mesh=device_mesh(dp=2))
        for empty_calls in (0, 1, 3, 6):
            tokens.add(8)
            if rank():
                give(model, [1.0])
            optimizer.zero_grad()
            if buffers:
                buffers.zero()
            tokens.add(8)
            for _ in range(empty_calls):  # these come before the backward that the counts are for
                optimizer.zero_grad()
            give(model, [1.0])
            optimizer.step()
            assert optimizer.report["tokens"] == 16, (options, empty_calls)
            optimizer.zero_grad()


def test_a_rank_that_failed_before_backward_drops_its_tokens_too(ranks):
    ranks(2, tokens_after_a_failure)
