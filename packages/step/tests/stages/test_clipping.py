"""The stages that clip, and clips that a script calls beside the stages."""

import math

import pytest
import torch

from gradkit import clip
from gradkit.clip import AutoClip, ZClip, clip_grad_norm_, clip_grad_value_
from gradkit.core import StateError
from gradkit.norms import grad_norm
from gradkit.step import (
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    ComposedOptimizer,
    LossScale,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    compose,
)
from testing.buffers import assert_near, give, weights
from testing.checkpoints import assert_identical, rank
from testing.steps import composed_weights, sgd_step


def test_the_clips():
    assert sgd_step([LossScale(1024), ClipNorm(1)], [307.2, 409.6])[0] == pytest.approx([0.3, 0.4])
    assert sgd_step([ClipValue(3), ClipNorm(1)], [-3.0, 40.0])[0] == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert sgd_step([ClipUnitwise(0.1)], [5.0], start=2.0)[0] == pytest.approx([0.2])
    assert sgd_step([ClipAdaptive(AutoClip())], [3.0, 4.0])[1]["clip_threshold"] == 5
    with pytest.raises(ValueError, match="Put TokenMean first"):
        sgd_step([ClipNorm(1), TokenMean()], [1.0])


@pytest.mark.parametrize("options", [None, {}])
@pytest.mark.parametrize("before", [[], [SkipNonFinite()], [LossScale(1.0)]])
def test_gradients_whose_norm_overflows_fp32_are_clipped(options, before):
    for stage in (ClipNorm(1), ClipAdaptive(AutoClip(0))):
        model, _, optimizer = composed_weights(options, 4, stages=[*before, stage])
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

    stage, expected = ClipAdaptive(rule()), rule()
    model, _, optimizer = composed_weights(None, 1, stages=[stage, refuse_spikes])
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
        assert_identical(stage.state_dict() | {"rule": 0}, expected.state_dict() | {"rule": 0})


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

        model, _, optimizer = composed_weights(
            None, 1, stages=[skip, make()] if skips_first else [make(), skip]
        )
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
            model, buffers, optimizer = composed_weights({**path, "wire": torch.int8}, 1024, stages=stages)
            give(model, [spike])
            end()
            before = model[0].detach().clone()
            give(model, [0.01])
            optimizer.step()
            assert_near(before - model[0], 0.01, 0.06, (path, number))
            buffers.close()


def test_the_int8_wire_owes_nothing_of_a_spike_that_was_dropped_or_clipped(ranks):
    ranks(2, after_a_spike)


CLIP_FUNCTIONS = pytest.mark.parametrize(
    ("clip_", "way_out"),
    [
        (lambda model: clip.clip_grad_norm_(model, 1.0), "ClipNorm"),
        (lambda model: clip.clip_grads_with_norm_(model, 1.0, 2.0), "ClipNorm"),
        (lambda model: clip.clip_grad_norms_({"all": model}, 1.0), "ClipNorm"),
        (lambda model: clip.clip_grad_value_(model, 1.0), "ClipValue"),
        (clip.clip_grad_unitwise_, "ClipNorm"),
    ],
)


@CLIP_FUNCTIONS
@pytest.mark.parametrize("has_buffers", [False, True])
def test_a_clip_that_is_called_before_the_step_cannot_hide_a_spike(clip_, way_out, has_buffers):
    model, other = weights(2), weights(2)
    optimizer = ComposedOptimizer(model, stages=[SkipSpikes(), lambda _: clip_(model)])
    optimizer = compose(model, optimizer) if has_buffers else optimizer
    give(model, [5.0])
    clip_(model)
    with pytest.raises(StateError, match=f"a stage, such as {way_out}, after SkipSpikes"):
        optimizer.step()
    for _ in range(2):  # a clip of others, one to inf, and one in a later stage are no fault
        give(model, [5.0])
        give(other, [5.0])
        clip_(other)
        clip.clip_grad_norm_(model, math.inf)
        optimizer.step()


@CLIP_FUNCTIONS
@pytest.mark.parametrize("kind", [LossScale, TokenMean])
@pytest.mark.parametrize("has_buffers", [False, True])
def test_a_clip_of_gradients_that_are_still_scaled_is_refused(clip_, way_out, kind, has_buffers):
    model, stage = weights(2), kind()
    optimizer = ComposedOptimizer(model, torch.optim.SGD, stages=[stage], lr=1.0)
    optimizer = compose(model, optimizer) if has_buffers else optimizer

    def step_after(call):
        give(model, [5.0])
        stage.add(10) if kind is TokenMean else stage.scale(torch.ones(()))
        call(model)
        optimizer.step()

    with pytest.raises(StateError, match=f"{way_out}, after {kind.__name__}"):
        step_after(clip_)
    assert (model[0] == 1).all()
    step_after(lambda model: clip.clip_grad_norm_(model, math.inf))
    assert (model[0] < 1).all()
