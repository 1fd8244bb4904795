"""The optimizers and stages in one process."""

import copy
import io
import math

import pytest
import torch
from torch import nn, optim

from gradkit.clip import AutoClip
from gradkit.core import Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    ComposedOptimizer,
    FusedAdamW,
    LossScale,
    ReportNorms,
    SkipNonFinite,
    TokenMean,
    TooManySkipsError,
)
from testing.fake_world import fake_world


def sgd_step(stages, grad, start=0.0):
    weight = nn.Parameter(torch.full((len(grad),), start))
    optimizer = ComposedOptimizer([weight], optim.SGD, stages=stages, lr=1.0)
    weight.grad = torch.tensor(grad)
    optimizer.step()
    assert weight.grad is None
    return (start - weight).tolist(), optimizer.report


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(build):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(5, 3)) for _ in range(3)]
    groups = [{"params": weights[:1], "lr": torch.tensor(0.1)}, {"params": weights[1:]}]
    if build is optim.Adagrad:  # torch 2.11's cannot step a group that was added later
        optimizer = build(groups)
    else:
        optimizer = build(groups[:1])
        optimizer.add_param_group(groups[1])
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(6):
        optimizer.zero_grad()
        used = weights[: 2 + step % 2]
        optimizer.step(lambda used=used: sum((w * torch.randn(5, 3)).sum() for w in used).backward())
        scheduler.step()
    return weights


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True, "weight_decay": 0.3}])
@pytest.mark.parametrize("ours", [FusedAdamW, ComposedOptimizer])
def test_adamw_matches_torch(ours, options):
    expected = trained(lambda groups: optim.AdamW(groups, **options))
    torch.testing.assert_close(trained(lambda groups: ours(groups, **options)), expected)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.NAdam, optim.RMSprop, optim.Adafactor])
def test_any_torch_optimizer(kind):
    torch.testing.assert_close(trained(lambda groups: ComposedOptimizer(groups, kind)), trained(kind))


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


def test_the_clips():
    assert sgd_step([LossScale(1024), ClipNorm(1)], [307.2, 409.6])[0] == pytest.approx([0.3, 0.4])
    assert sgd_step([ClipValue(3), ClipNorm(1)], [-3.0, 40.0])[0] == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert sgd_step([ClipUnitwise(0.1)], [5.0], start=2.0)[0] == pytest.approx([0.2])
    assert sgd_step([ClipAdaptive(AutoClip())], [3.0, 4.0])[1]["clip_threshold"] == 5
    with pytest.raises(ValueError, match="Put TokenMean first"):
        sgd_step([ClipNorm(1), TokenMean()], [1.0])


def test_zero_tokens_skip():
    moved, report = sgd_step([TokenMean()], [1.0])
    assert (moved, report["skipped"]) == ([0], True)


def test_a_write_after_a_norm_is_seen():
    def stage(grads):
        tensors = list(grads.tensors())
        grads.norm()
        tensors[0][1].mul_(10)

    assert sgd_step([stage, ClipNorm(1)], [0.3, 0.4])[0] == pytest.approx([0.6, 0.8])


def test_too_many_skips_raise_after_every_stage_has_finished():
    weight, scale = nn.Parameter(torch.ones(1)), LossScale(8)
    optimizer = ComposedOptimizer([weight], stages=[SkipNonFinite(2), scale])
    weight.grad = torch.tensor([math.nan])
    optimizer.step()
    weight.grad = torch.tensor([math.nan])
    with pytest.raises(TooManySkipsError):
        optimizer.step()
    assert (scale.value, weight) == (2, 1)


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


def test_a_second_data_axis_is_not_guessed():
    with fake_world(4):
        mesh = Mesh.create({"dp": 2, "cp": 2})
        optimizer = ComposedOptimizer(nn.Linear(1, 1), stages=[TokenMean(averaged=True)], mesh=mesh)
        with pytest.raises(ValueError, match="over="):
            optimizer.step()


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
