"""Optimizers, stages and loops as people write them, which must give torch's answer or be refused."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradkit.clip import AutoClip, ZClip, clip_grad_norm_, clip_grad_value_
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import (
    ClipAdaptive,
    ClipNorm,
    ClipValue,
    ComposedOptimizer,
    FusedAdamW,
    LossScale,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    load_checkpoint,
    save_checkpoint,
)
from testing.buffers import assert_near, every_path, give, weights
from testing.checkpoints import assert_identical, rank
from testing.collectives import record_collectives
from testing.layouts import device_mesh
from testing.optimizers import Counting

BUFFERS = [None, {}, {"shard": "dp"}, {"shard": "dp", "split": "tensors"}]


def build(options, *shapes, kind=optim.SGD, dtype=torch.float32, **arguments):
    model = weights(*shapes, dtype=dtype)
    buffers = None if options is None else GradBuffers(model, **options)
    return model, buffers, ComposedOptimizer(model, kind, **{"lr": 1.0} | arguments)


def writes_behind_the_step():
    for options in BUFFERS:
        when = [True]

        def amplify(_):
            grad = getattr(model[0], "main_grad", model[0].grad)  # noqa: B023
            if grad is not None and when[0]:  # noqa: B023  (under ZeRO, on one rank)
                grad.mul_(100)

        model, _, optimizer = build(options, 1, stages=[SkipNonFinite(), amplify, ClipNorm(1)])
        for step, when[0] in enumerate([True, False, True]):
            give(model, [1.0])
            optimizer.step()
            assert abs(model[0].item() + step) < 1e-5
            assert optimizer.report["grad_norm"] == (100 if when[0] else 1)

    when = [False]
    model, _, optimizer = build({}, 1, stages=[SkipNonFinite(), amplify, ClipNorm(1)])
    give(model, [1.0])
    optimizer.step()
    when[0] = True
    give(model, [1.0])
    with pytest.raises(GradkitError, match=r"grads\.tensors"):
        optimizer.step()


def test_a_norm_follows_a_stage_that_writes_to_main_grad(ranks):
    ranks(2, writes_behind_the_step)


def test_a_stage_that_assigns_to_grad_is_refused():
    model, _, optimizer = build(None, 1, stages=[lambda _: setattr(model[0], "grad", model[0].grad * 2)])
    give(model, [1.0])
    with pytest.raises(GradkitError, match="in place"):
        optimizer.step()
    assert model[0] == 1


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


@pytest.mark.parametrize("options", [None, {}])
@pytest.mark.parametrize("before", [[], [SkipNonFinite()], [LossScale(1.0)]])
def test_gradients_whose_norm_overflows_fp32_are_clipped(options, before):
    for clip in (ClipNorm(1), ClipAdaptive(AutoClip(0))):
        model, _, optimizer = build(options, 4, stages=[*before, clip])
        give(model, [0.5])
        optimizer.step()
        give(model, [3e38])
        optimizer.step()
        assert (model[0].abs() < 1e-5).all()


@pytest.mark.parametrize("rule", [AutoClip, ZClip])
def test_only_a_step_that_ends_enters_the_history_of_a_clip(rule):
    def refuse_spikes(_):
        if fails:
            raise ZeroDivisionError

    clip, expected = ClipAdaptive(rule()), rule()
    model, _, optimizer = build(None, 1, stages=[clip, refuse_spikes])
    for norm in (1000.0, 1.0, 1000.0, 2.0):
        give(model, [norm])
        if fails := norm == 1000:
            with pytest.raises(ZeroDivisionError):
                optimizer.step()
        else:
            optimizer.step()
            expected.threshold(torch.tensor(norm))
        give(model, [1.0])
        optimizer.zero_grad()
        assert_identical(clip.state_dict() | {"rule": 0}, expected.state_dict() | {"rule": 0})


@pytest.mark.parametrize(
    ("make", "reported"),
    [
        (lambda: ClipAdaptive(AutoClip(90)), "clip_threshold"),
        (lambda: ClipAdaptive(AutoClip(90, window=3)), "clip_threshold"),
        (lambda: ClipAdaptive(ZClip(warmup_steps=2)), "clip_threshold"),
        (lambda: SkipSpikes(warmup=2), "spike_threshold"),
    ],
)
@pytest.mark.parametrize("skips_first", [True, False])
def test_a_step_that_another_stage_skips_enters_no_history(make, reported, skips_first):
    def thresholds(steps):
        def skip(grads):
            grads.skip_if(not counts)

        model, _, optimizer = build(None, 1, stages=[skip, make()] if skips_first else [make(), skip])
        for norm, counts in steps:
            give(model, [norm])
            optimizer.step()
            if counts:
                yield optimizer.report[reported].item()

    norms = [7.0, 1.0, 2.0, 2.5, 1.5, 3.0, 0.1, 0.2, 1.0, 9.0, 2.0]
    steps = [(norm, index not in (0, 3, 6, 7)) for index, norm in enumerate(norms)]
    assert list(thresholds(steps)) == list(thresholds([step for step in steps if step[1]]))


def after_a_spike():
    spike = torch.linspace(900, 1100, 1024) * (1 + rank() / 7)
    endings = [
        ([], lambda: (grad_norm(model), optimizer.zero_grad())),
        ([], lambda: (grad_norm(model), buffers.zero())),
        ([], lambda: (clip_grad_norm_(model, 1), optimizer.step())),
        ([], lambda: (clip_grad_value_(model, 0.02), optimizer.step())),
        ([ClipNorm(1)], lambda: optimizer.step()),
        ([ClipValue(0.02)], lambda: optimizer.step()),
        ([lambda grads: grads.skip_if(grads.norm() > 100)], lambda: optimizer.step()),
    ]
    for path in ({}, {"shard": "dp"}):
        for number, (stages, end) in enumerate(endings):
            model, buffers, optimizer = build({**path, "wire": torch.int8}, 1024, stages=stages)
            give(model, [spike])
            end()
            before = model[0].detach().clone()
            give(model, [0.01])
            optimizer.step()
            assert_near(before - model[0], 0.01, 0.06, (path, number))
            buffers.close()


def test_the_int8_wire_owes_nothing_of_a_spike_that_was_dropped_or_clipped(ranks):
    ranks(2, after_a_spike)


def tokens_after_a_failure():
    for options in (None, {"overlap": False}, {}, {"shard": "dp", "zero_stage": 2}):
        tokens = TokenMean(over="dp", averaged=True)
        model, buffers, optimizer = build(options, 1, stages=[tokens], mesh=device_mesh(dp=2))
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
            model, _, optimizer = build(options, 200, kind=Counting, dtype=dtype, stages=[SkipNonFinite()])
            for gradient in (1.0, torch.nan, 2.0):
                give(model, [gradient])
                optimizer.step()
            assert (model[0] == -0.5).all()
            assert optimizer.param_groups[0]["step"] == 2
            again = build(options, 200, kind=Counting, dtype=dtype, stages=[SkipNonFinite()])
            again[2].load_state_dict(optimizer.consolidate_state_dict())
            give(again[0], [9.0])
            again[2].step()
            assert (again[0][0] == 0).all()

            model, _, optimizer = build(options, 200, 3, kind=Tagged, dtype=dtype)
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


class Average:
    def __init__(self):
        self.values = []

    def __call__(self, grads):
        self.values = [grad.clone() for _, grad in grads.tensors()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def keeps_its_shards_itself(folder):
    model, _, optimizer = build({"shard": "dp"}, 256, stages=[Average()])
    give(model, [torch.arange(256.0)])
    optimizer.step()
    with pytest.raises(GradkitError, match="element_state"):
        optimizer.consolidate_state_dict(to=0)
    save_checkpoint(folder, model, optimizer)
    model, _, other = build({"shard": "dp"}, 256, stages=[Average()])
    load_checkpoint(folder, model, other)
    assert_identical(other.stages[0].values, optimizer.stages[0].values)


def test_stage_state_that_differs_between_ranks_is_never_taken_for_a_copy(ranks, tmp_path):
    ranks(2, keeps_its_shards_itself, tmp_path)
    model, _, optimizer = build({}, 256, stages=[Average()])
    with pytest.raises(GradkitError, match="element_state"):
        load_checkpoint(tmp_path, model, optimizer)


def saved_after_close(folder):
    for options in BUFFERS[2:]:
        model, buffers, optimizer = build(options, 200, 3, kind=FusedAdamW, dtype=torch.bfloat16)
        give(model, [torch.arange(200.0), 1.0])
        optimizer.step()
        expected = copy.deepcopy(optimizer.state_dict()["state"]), optimizer.consolidate_state_dict()["state"]
        buffers.close()
        assert_identical(optimizer.consolidate_state_dict()["state"], expected[1])
        save_checkpoint(folder, model, optimizer)
        model, _, other = build(options, 200, 3, kind=FusedAdamW, dtype=torch.bfloat16)
        load_checkpoint(folder, model, other)
        assert_identical(other.state_dict()["state"], expected[0])


def test_the_state_is_saved_after_the_buffers_have_closed(ranks, tmp_path):
    ranks(2, saved_after_close, tmp_path)


def new_buffers_under_state_on_one_rank():
    for momentum in (0.5, 0.0):
        model, buffers, optimizer = build(BUFFERS[3], 1, momentum=momentum)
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
        model, _, optimizer = build(options, 4, dtype=torch.bfloat16, master_dtype=None, stages=stages)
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


def test_an_inner_optimizer_may_find_all_of_one_set_of_buffers_unused():
    model = weights(1, 1)
    for weight in model:
        GradBuffers([weight])
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1)
    for gradients in ([1.0, 1.0], [1.0, None]):
        give(model, gradients)
        optimizer.step()
    assert torch.cat(list(model)).tolist() == [-1, 0]


def test_a_gradient_that_a_closure_assigns_after_a_norm_counts():
    model, _, optimizer = build({}, 1)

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
