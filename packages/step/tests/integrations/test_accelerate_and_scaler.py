"""What docs/frameworks.md says of Accelerate and of torch.amp.GradScaler."""

import importlib.util
import itertools
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, compose
from testing.collectives import record_collectives, record_meetings
from testing.fp16 import OVERFLOWING_SCALE, with_fp16_on_cpus
from testing.memory import freeze_heap

needs_accelerate = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")

MAX_NORM = 0.3
ADAM = {"lr": 0.05, "eps": 0.1}  # a large eps, or Adam would hide the gradient's scale


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))


def loss_of(model, index):
    rank = dist.get_rank() if dist.is_initialized() else 0
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * rank + index))
    return (model(batch[:, :5]) - 3 * batch[:, 5:]).square().mean()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-6)


@contextmanager
def accelerator_of_this_rank():
    from accelerate import Accelerator

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables, OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1"):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        try:
            assert accelerator.num_processes == 2
            yield accelerator
        finally:
            accelerator.gradient_state._reset_state()
            accelerator.state._reset_state(reset_partial_state=True)


def with_buffers(accelerator):
    from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook

    model = network()
    buffers = GradBuffers(model, shard="dp")
    composed = ComposedOptimizer(model.parameters(), stages=[ClipNorm(MAX_NORM)], **ADAM)
    model, optimizer = accelerator.prepare(model, composed)
    model.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook)
    return model, optimizer, composed


def train(accelerator, model, optimizer, indices=range(8), clips=False, scheduler=None):
    norms, sent = [], []
    for index in indices:
        with accelerator.accumulate(model):
            loss = loss_of(model, index)
            with record_collectives() as calls, record_meetings() as meetings:
                accelerator.backward(loss)
                if clips and accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM))
                optimizer.step()
            if scheduler:
                scheduler.step()
            sent.append(len(calls) + len(meetings) > 0)
            optimizer.zero_grad()
    assert sent == [False, True] * (len(sent) // 2), sent
    return [parameter.detach().clone() for parameter in model.parameters()], norms


def follows_plain_accelerate():
    def without_buffers(kind, clips, **options):
        with accelerator_of_this_rank() as accelerator:
            model = network()
            prepared = accelerator.prepare(model, kind(model.parameters(), **ADAM, **options))
            return train(accelerator, *prepared, clips=clips)

    weights, norms = without_buffers(torch.optim.AdamW, clips=True)
    assert min(norms) > MAX_NORM
    assert_close(without_buffers(ComposedOptimizer, clips=True), (weights, norms))
    assert_close(without_buffers(ComposedOptimizer, clips=False, stages=[ClipNorm(MAX_NORM)])[0], weights)
    with accelerator_of_this_rank() as accelerator:
        model, optimizer, _ = with_buffers(accelerator)
        assert_close(train(accelerator, model, optimizer, clips=True), (weights, norms))


@needs_accelerate
def test_accelerate_gives_its_usual_run_with_buffers_and_without(ranks):
    ranks(2, follows_plain_accelerate)


def saves_and_loads(folder):
    with accelerator_of_this_rank() as accelerator:
        model, optimizer, composed = with_buffers(accelerator)
        train(accelerator, model, optimizer, range(4))
        if dist.get_rank() == 0:
            with pytest.raises(GradkitError, match="only one rank's shard"):
                accelerator.save_state(folder / "shard")
        composed.consolidate_state_dict(to=0)
        accelerator.save_state(folder / "whole")
        whole = train(accelerator, model, optimizer, range(4, 8))
    with accelerator_of_this_rank() as accelerator:
        model, optimizer, _ = with_buffers(accelerator)
        accelerator.load_state(folder / "whole")
        torch.testing.assert_close(train(accelerator, model, optimizer, range(4, 8)), whole, rtol=0, atol=0)


@needs_accelerate
def test_accelerate_saves_only_a_consolidated_state(ranks, tmp_path):
    ranks(2, saves_and_loads, tmp_path)


def in_one_call(folder):
    def prepared(accelerator, zero_stage=None):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, halving)
        if zero_stage is None:
            return model, optimizer, scheduler
        composed = compose(model, optimizer, zero_stage=zero_stage)
        assert composed.step_was_skipped is optimizer.step_was_skipped
        return model, composed if zero_stage == 1 else optimizer, scheduler  # either may be stepped

    def run(accelerator, model, optimizer, scheduler, indices):
        return train(accelerator, model, optimizer, indices, clips=True, scheduler=scheduler)

    with accelerator_of_this_rank() as accelerator:
        weights, norms = run(accelerator, *prepared(accelerator), range(8))
    for zero_stage in (0, 1):
        with accelerator_of_this_rank() as accelerator:
            parts = prepared(accelerator, zero_stage)
            _, first_norms = run(accelerator, *parts, range(4))
            accelerator.save_state(folder)
            rest = run(accelerator, *parts, range(4, 8))
            assert_close((rest[0], first_norms + rest[1]), (weights, norms))
        for loading in (None, 0, 1):
            with accelerator_of_this_rank() as accelerator:
                parts = prepared(accelerator, loading)
                accelerator.load_state(folder)
                assert_close(run(accelerator, *parts, range(4, 8)), rest)
    with accelerator_of_this_rank() as accelerator:
        model, optimizer, _ = prepared(accelerator)
        freeze_heap()
        with pytest.raises(GradkitError, match=r"before any gc\.freeze"):
            compose(model, optimizer, zero_stage=1)


@needs_accelerate
def test_after_compose_accelerates_own_clip_scheduler_and_checkpoints_work(ranks, tmp_path):
    ranks(2, in_one_call, tmp_path)


def in_fp16(kind):
    def run(fused, zero_stage=None, steps_wrapper=False):
        with accelerator_of_this_rank() as accelerator:
            with_fp16_on_cpus(accelerator)
            model = network()
            optimizer = kind(model.parameters(), fused=fused, **ADAM)
            halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, halving)
            if zero_stage is not None:
                composed = compose(model, optimizer, zero_stage=zero_stage)
                optimizer = optimizer if steps_wrapper else composed
            skips = []
            for index in range(12):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, index))
                    if accelerator.sync_gradients and index % 4 == 1:
                        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                skips.append(optimizer.step_was_skipped)
            return model.state_dict(), scheduler.get_last_lr(), accelerator.scaler.get_scale(), skips

    for fused in (False, True):
        expected = run(fused)
        assert expected[2] < OVERFLOWING_SCALE
        assert any(expected[3]) != fused  # Accelerate does not notice a fused optimizer's skip
        for options in ((0, False), (1, False), (1, True)):
            torch.testing.assert_close(run(fused, *options), expected, rtol=0, atol=2e-4)


@pytest.mark.slow
@needs_accelerate
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_after_compose_accelerates_fp16_skips_and_trains_as_before(ranks, kind):
    ranks(2, in_fp16, kind)


def scaled_run(kind, buffered=slice(0), **options):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    if len(model[buffered]):
        GradBuffers(model[buffered])
    optimizer = kind(model.parameters(), **ADAM, **options)
    for index in range(6):
        scaler.scale(loss_of(model, index) * (torch.inf if index == 2 else 1)).backward()
        if not options:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict(), scaler.get_scale()


@pytest.mark.parametrize("buffered", [slice(0), slice(1), slice(None)], ids=["none", "some", "all"])
def test_grad_scaler_works_with_buffers_and_without(buffered):
    expected = scaled_run(torch.optim.AdamW)
    assert expected[1] == 2048  # it grew twice and backed off once
    assert_close(scaled_run(ComposedOptimizer, buffered), expected)
    assert_close(scaled_run(ComposedOptimizer, buffered, stages=[ClipNorm(MAX_NORM)]), expected)


def overflows_on_the_int8_wire():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1.0)
    GradBuffers(model, wire=torch.int8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def test_error_feedback_does_not_repeat_an_overflow_that_a_grad_scaler_skipped(ranks):
    assert ranks(2, overflows_on_the_int8_wire) == [0.5, 0.5]


def test_a_disabled_grad_scaler_works_with_buffers():
    model, scaler = network(), torch.amp.GradScaler("cpu", enabled=False)
    GradBuffers(model)
    scaler.scale(loss_of(model, 0)).backward()
    scaler.step(ComposedOptimizer(model.parameters(), **ADAM))
    plain = network()
    loss_of(plain, 0).backward()
    torch.optim.AdamW(plain.parameters(), **ADAM).step()
    assert_close(model.state_dict(), plain.state_dict())


def with_a_stage_that_skips():
    for has_scaler, steps_wrapper in itertools.product((False, True), repeat=2):
        with accelerator_of_this_rank() as accelerator:
            if has_scaler:
                with_fp16_on_cpus(accelerator)
                accelerator.scaler._init_scale = 1.0
            model, plan = network(), [False, True, True, False]
            optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.01 / (1 + step))
            model, wrapper, schedule = accelerator.prepare(model, optimizer, schedule)
            composed = compose(model, wrapper, stages=[lambda grads, plan=plan: grads.skip_if(plan.pop(0))])
            optimizer, seen = wrapper if steps_wrapper else composed, []
            for first in range(0, 8, 2):
                train(accelerator, model, optimizer, range(first, first + 2), scheduler=schedule)
                assert optimizer.step_was_skipped is accelerator.optimizer_step_was_skipped
                seen.append((optimizer.step_was_skipped, schedule.get_last_lr()[0]))
            # Accelerate steps a schedule once for each rank.
            assert seen == [(False, 0.01 / 3), (True, 0.01 / 3), (True, 0.01 / 3), (False, 0.01 / 5)]


@needs_accelerate
def test_accelerates_schedule_waits_when_a_stage_skips(ranks):
    ranks(2, with_a_stage_that_skips)


def saves_on_the_main_process(folder):
    with accelerator_of_this_rank() as accelerator:
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        optimizer = compose(model, optimizer, zero_stage=1)
        train(accelerator, model, optimizer, range(2))
        optimizer.consolidate_state_dict(to=0)
        if accelerator.is_main_process:
            accelerator.save_state(folder)
        train(accelerator, model, optimizer, range(2))


@needs_accelerate
def test_a_state_that_is_gathered_is_saved_by_the_main_process_alone(ranks, tmp_path):
    ranks(2, saves_on_the_main_process, tmp_path)
    shapes = [state["exp_avg"].shape for state in torch.load(tmp_path / "optimizer.bin")["state"].values()]
    assert shapes == [parameter.shape for parameter in network().parameters()]
