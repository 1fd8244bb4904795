"""How often the ranks of a step meet, and that they agree where they leave a meeting out."""

import contextlib
import itertools
import math

import torch
from torch.nn.utils import clip_grad_norm_

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from testing.buffers import give, weights
from testing.checkpoints import rank
from testing.collectives import over_sockets, record_collectives
from testing.layouts import by_rank


def exchanges_of_norms():
    found = {}
    for shard, by_stage, has_frozen in itertools.product((None, "dp"), (False, True), (False, True)):
        model = weights(300, 500, 100, 7)
        model[3].requires_grad_(not has_frozen)
        with over_sockets():
            GradBuffers(model, shard=shard)
        optimizer = ComposedOptimizer(model, stages=[ClipNorm(3.0)] * by_stage)
        with record_collectives() as calls:
            give(model, [by_rank(0, 2), 1, 1, None])
            if not by_stage:
                clip_grad_norm_(model, 3.0)
            optimizer.step()
        assert math.isclose(optimizer.report["grad_norm"], 30 if by_stage else 3, rel_tol=1e-6)
        found.setdefault(shard, set()).add(calls.names.count("all_gather"))
    return found


def test_a_norm_is_exchanged_once_for_shards_and_never_for_whole_gradients(ranks):
    assert ranks(2, exchanges_of_norms) == [{None: {0}, "dp": {1}}] * 2


def _writes(model, buffers):
    model[0].grad[0] = math.inf


def _finishes_and_writes(model, buffers):
    buffers.local_grad(model[0]).data[0] = math.inf


def _scales_one(model, buffers):
    model[0].grad.mul_(math.inf)


def _reads(model, buffers):
    clip_grad_norm_(model, math.inf)


def after_one_rank_alone():
    reports = []
    for link, act in itertools.product(
        (contextlib.nullcontext, over_sockets), (_writes, _finishes_and_writes, _scales_one, _reads)
    ):
        model = weights(300, 500)
        with link():
            buffers = GradBuffers(model)
        optimizer = ComposedOptimizer(model, stages=[SkipNonFinite()])
        sum((weight * torch.linspace(0.1, 1 + rank(), len(weight))).sum() for weight in model).backward()
        if rank():
            act(model, buffers)
        optimizer.step()
        assert optimizer.report["skipped"] == (act is not _reads), act
        reports.append((optimizer.report["grad_norm"].item(), model[0].tolist()))
    return reports


def test_what_one_rank_does_to_its_gradients_reaches_every_norm(ranks):
    first, second = ranks(2, after_one_rank_alone)
    assert first == second


def one_rank_writes_before_two_steps():
    model = weights(300, 500)
    GradBuffers(model)
    first, second = (ComposedOptimizer([weight], stages=[SkipNonFinite()]) for weight in model)
    give(model, [1, 1])
    if rank():
        model[1].grad[0] = math.inf
    first.step()
    second.step()
    return bool(first.report["skipped"]), bool(second.report["skipped"])


def test_that_holds_after_another_optimizers_step_too(ranks):
    assert ranks(2, one_rank_writes_before_two_steps) == [(False, True)] * 2


def test_the_scripts_norms_do_not_outlive_a_change():
    changes = {
        4: lambda: give(model, [1, 1]),
        2 * math.sqrt(2): lambda: setattr(model[0], "grad", None) or model[1].grad.mul_(2),
        math.sqrt(20): lambda: model[0].grad.add_(torch.full_like(model[0], 2)),
        math.sqrt(2): lambda: model[0].grad.zero_(),
        math.sqrt(52): lambda: model[0].grad.fill_(5),
        math.sqrt(10): lambda: buffers.local_grad(model[0]).data.mul_(2),
    }
    for size, (norm, change) in itertools.product((2, 2 * 32**2), changes.items()):
        model = weights(size, size)
        buffers, optimizer = GradBuffers(model), ComposedOptimizer(model)
        for again in (False, True):
            give(model, [1, 1])
            clip_grad_norm_(model, 1e9)
            change()
            expected = norm * math.sqrt(size / 2)
            assert not again or math.isclose(clip_grad_norm_(model, 1e9), expected, rel_tol=1e-6)
            optimizer.step()
            assert math.isclose(optimizer.report["grad_norm"], expected, rel_tol=1e-6)
            optimizer.zero_grad()


def test_the_norms_that_a_script_gets_are_its_own():
    model = weights(4, 4, dtype=torch.float64)
    GradBuffers(model, dtype=torch.float64)
    give(model, [3, 4])
    for norm in torch._foreach_norm([weight.grad for weight in model]):
        norm.square_()
    model[0].grad.norm().zero_()
    assert clip_grad_norm_(model, 1e9) == 10
