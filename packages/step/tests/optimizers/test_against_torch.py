"""Groups, schedules and `zero_grad` give what torch's own optimizers give."""

import copy

import pytest
import torch
from torch import nn, optim

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW, load_checkpoint, save_checkpoint
from testing.buffers import assert_near, every_path, give, weights
from testing.checkpoints import assert_identical
from testing.steps import BUFFERS, composed_weights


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


SCHEDULES = [
    lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    lambda optimizer: optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2, base_momentum=0.85),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("default", [optim.Muon, optim.AdamW])
@pytest.mark.parametrize("order", [1, -1])
def test_a_cycled_momentum_reaches_muon_and_adamw(schedule, default, order):
    model, kinds = weights((3, 2), 3), [optim.Muon, optim.AdamW]
    twin = copy.deepcopy(model)
    groups = [
        {"params": [p]} | ({} if kind is default else {"optimizer_class": kind})
        for p, kind in zip(model, kinds, strict=True)
    ]
    optimizers = [
        ComposedOptimizer(groups[::order], default),
        *(k([p]) for p, k in zip(twin, kinds, strict=True)),
    ]
    schedulers = list(map(schedule, optimizers))
    for step in range(5):
        muon, adamw = optimizers[0].param_groups[::order]
        assert step != 2 or muon["momentum"] == adamw["betas"][0] == pytest.approx(0.85)
        for each in (model, twin):
            give(each, [torch.arange(6.0).view(3, 2) - step, 2.0 - step])
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert_identical(list(model), list(twin))


def test_a_momentum_set_by_hand_on_every_group_leaves_the_betas_alone():
    matrix, vector = weights((3, 2), 3)
    groups = [{"params": [matrix]}, {"params": [vector], "optimizer_class": FusedAdamW}]
    for group in (optimizer := ComposedOptimizer(groups, optim.Muon)).param_groups:
        group["momentum"] = 0.5
    assert optimizer.param_groups[1]["betas"] == (0.9, 0.999)


class Recorded:
    needs_old_weights = True

    def after_update(self, shards):
        for shard in shards:
            assert shard.weight.dtype == shard.old_weight.dtype == torch.float32
            shard.weight.add_(shard.old_weight)


def without_masters(folder):
    for options in BUFFERS:
        model, twin = weights(200, 3, dtype=torch.bfloat16), weights(200, dtype=torch.bfloat16)
        if options is not None:
            GradBuffers(model, **options)
        groups = [{"params": [model[0]], "master_dtype": None}, {"params": [model[1]]}]
        optimizer, plain = ComposedOptimizer(groups, optim.AdamW, lr=0.1), optim.AdamW(twin, lr=0.1)
        for step in range(3):
            give([*model, *twin], [torch.arange(200.0) - step, 1.0, torch.arange(200.0) - step])
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
            save_checkpoint(folder, model, optimizer)
            load_checkpoint(folder, model, optimizer)
            optimizer.load_state_dict(whole := optimizer.consolidate_state_dict())
        assert_identical((model[0], whole["state"][0]), (twin[0], plain.state[twin[0]]))
        assert whole["state"][1]["master"].dtype == torch.float32

        stages = [ClipNorm(1), Recorded()]
        model, _, optimizer = composed_weights(
            options, 4, dtype=torch.bfloat16, master_dtype=None, stages=stages
        )
        give(model, [8.0])
        optimizer.step()
        assert (model[0] == 1.5).all()
        assert not any(optimizer.state.values())


def test_a_group_without_masters_is_as_the_optimizer_alone(ranks, tmp_path):
    ranks(2, without_masters, tmp_path)
    for arguments in (
        {"master_dtype": torch.float16},
        {"optimizer_class": optim.SGD, "master_dtype": torch.float16},
    ):
        with pytest.raises(GradkitError, match="master_dtype"):
            ComposedOptimizer(weights(1), **arguments)


def zeros_are_kept():
    for path in [None, *every_path().values()]:
        model, reference = weights(70, 70, 70, 70), weights(70, 70, 70, 70, dtype=torch.float64)
        buffers = path and GradBuffers(model, bucket_bytes=256, **path)
        ours, theirs = ComposedOptimizer(model, lr=0.1), torch.optim.AdamW(reference, lr=0.1)
        steps = [[1.0, 2.0, 3.0, None], [1.0, None, None, None], [None] * 4, *[[2.0, None, None, None]] * 3]
        for number, gradients in enumerate(steps):
            for each, optimizer in ((model, ours), (reference, theirs)):
                if number == 2:
                    optimizer.load_state_dict(optimizer.state_dict())
                if number == 3:
                    optimizer.zero_grad(set_to_none=False)
                    give(each, [None, None, None, 5.0])  # its only gradient is discarded
                optimizer.zero_grad(set_to_none=number == 4)
                give(each, gradients)
                if number == 1:
                    each[2].grad = None
                    if buffers and each is model:
                        buffers.discard(each[2])
                optimizer.step()
            for weight, expected in zip(model, reference, strict=True):
                assert_near(weight, expected, note=(path, number))


def test_zero_grad_without_set_to_none_keeps_updating_what_has_had_a_gradient(ranks):
    ranks(2, zeros_are_kept)
