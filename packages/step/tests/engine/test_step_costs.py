"""What a step spends: passes over memory, collectives, and waits for the device."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn, optim

from gradkit import kernels
from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    ClipNorm,
    ClipValue,
    ComposedOptimizer,
    LossScale,
    ReportNorms,
    SkipNonFinite,
    TokenMean,
)
from testing.collectives import over_sockets, record_collectives
from testing.fake_world import fake_world
from testing.layouts import by_rank
from testing.steps import ones, step_along


@over_sockets()
def tokens_flag_and_norms_share_one_collective():
    for order in itertools.permutations(range(4)):
        buffers, tokens = GradBuffers(model := ones(), shard="dp"), TokenMean()
        stages = [tokens, LossScale(1), SkipNonFinite(), lambda grads: grads.norm()]
        stages = [*(stages[index] for index in order), ClipNorm(9, math.inf)]
        optimizer = ComposedOptimizer(model, optim.SGD, stages=stages, lr=1.0)
        tokens.add(by_rank(1, 3))
        (model.a * by_rank(4, 0)).sum().backward()
        with record_collectives() as calls:
            optimizer.step()
        assert [call.dtype for call in calls].count(torch.float64) == 1
        assert model.a.tolist() == [0] * 5
        buffers.close()


def test_tokens_flag_and_norms_share_one_collective(ranks):
    ranks(2, tokens_flag_and_norms_share_one_collective, timeout=40)


def the_warm_step_makes_one_pass_and_no_large_allocation():
    class Spy(kernels.ReferenceBackend):
        def __getattribute__(self, name):
            seen.add(name)
            return super().__getattribute__(name)

    buffers, seen = GradBuffers(model := ones(dtype=torch.bfloat16, size=2**16), shard="dp"), set()
    optimizer = ComposedOptimizer(model, stages=[LossScale(2), SkipNonFinite(), ClipNorm(1)])
    with kernels.use_backend(Spy()):
        seen.clear()  # choosing a back end looks at all its kernels
        step_along(optimizer, model.a + model.b)
    assert {"adamw", "sum_rows"} <= seen
    assert not seen & {"scale", "power_sums"}, seen
    (model.a + model.b).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**14
    buffers.close()


def test_the_warm_step_makes_one_pass_and_no_large_allocation(ranks):
    ranks(2, the_warm_step_makes_one_pass_and_no_large_allocation, timeout=40)


def test_the_host_reads_nothing():
    with fake_world(64):
        model, tokens, scale = nn.Linear(64, 64, device="meta").bfloat16(), TokenMean(), LossScale()
        buffers = GradBuffers(model, shard="dp")
        stages = [scale, tokens, SkipNonFinite(), ClipValue(1), ClipNorm(1), ReportNorms({"all": model})]
        optimizer = ComposedOptimizer(model, stages=stages)
        for _ in range(2):
            tokens.add(torch.ones((), device="meta"))
            scale.scale(model(model.bias.detach()).sum()).backward()
            optimizer.step()
        buffers.close()
        assert all(value.is_meta and value.dim() == 0 for value in optimizer.report.values())


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_on_a_gpu_the_step_neither_waits_nor_breaks_a_graph(captured):
    model, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
    plain = copy.deepcopy(model)
    optimizer = ComposedOptimizer(model, stages=[SkipNonFinite(), ClipNorm(0.1)], eps=1e-2)

    def step():
        model(x).square().sum().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            graph.replay() if captured else step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference = optim.AdamW(plain.parameters(), eps=1e-2)
    for _ in range(4):
        reference.zero_grad()
        plain(x).square().sum().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        reference.step()
    torch.testing.assert_close(model.weight, plain.weight)
