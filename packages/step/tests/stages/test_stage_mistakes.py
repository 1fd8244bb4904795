"""Stages that are shared, in a wrong order or badly set give the right update or a refusal."""

import itertools
import math

import pytest
import torch
from torch import nn

from gradkit.clip import AutoClip, clip_grad_value_
from gradkit.core import ArgumentError, GradkitError
from gradkit.step import (
    CheckReplicas,
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    ComposedOptimizer,
    LossScale,
    NoiseScale,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    WeightEMA,
    compose,
)

pytestmark = pytest.mark.filterwarnings("ignore:The gradients were NaN", "ignore:A step was skipped")


def sgd(*stages, buffers=False, start=0.0):
    model = nn.ParameterList([torch.full((2,), start)])
    if buffers:
        return model[0], compose(model, torch.optim.SGD(model.parameters(), lr=1.0), stages=stages)
    return model[0], ComposedOptimizer(model, torch.optim.SGD, stages=stages, lr=1.0)


@pytest.mark.parametrize(
    "make",
    [
        LossScale,
        TokenMean,
        SkipNonFinite,
        SkipSpikes,
        CheckReplicas,
        lambda: WeightEMA(0.5),
        lambda: ClipAdaptive(AutoClip()),
    ],
)
def test_a_stage_with_a_memory_serves_one_optimizer(make):
    stage = make()
    (weight, first), _second = sgd(stage), sgd(stage)
    weight.sum().backward()
    with pytest.raises(GradkitError, match=f"{type(stage).__name__} is also a stage of a later one"):
        first.step()
    assert weight.tolist() == [0, 0]
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(GradkitError, match="listed twice"):
        sgd(stage, stage)


def test_a_stage_passes_from_phase_to_phase():
    scaler, clip = LossScale(1024, growth_interval=1), ClipNorm(100.0)
    first, second = sgd(scaler, clip), sgd(scaler, clip, buffers=True)
    with pytest.raises(GradkitError):  # an optimizer that is refused takes nothing
        ComposedOptimizer([first[0], first[0]], stages=[scaler])
    scaler.scale(second[0].sum()).backward()
    second[1].step()
    assert second[0].tolist() == [-1, -1]
    del second
    scaler.scale(first[0].sum()).backward()
    first[1].step()
    assert first[0].tolist() == [-1, -1]
    assert scaler.value == 4096


@pytest.mark.parametrize(
    ("clip", "buffers"),
    [(clip_grad_value_, False), (clip_grad_value_, True), (nn.utils.clip_grad_value_, True)],
)
def test_a_function_that_hides_an_inf_from_the_skip_is_refused(clip, buffers):
    weight, optimizer = sgd(SkipNonFinite(), buffers=buffers)
    (math.inf * weight).sum().backward()
    clip([weight], 1.0)
    with pytest.raises(GradkitError, match=r"would miss an inf.*such as ClipValue"):
        optimizer.step()
    (math.inf * weight).sum().backward()
    nn.utils.clip_grad_norm_([weight], 1.0)  # which leaves a NaN
    optimizer.step()
    assert weight.tolist() == [0, 0]


def test_every_order_of_scales_skips_and_clips_is_right_or_refused():
    references = {
        ClipNorm: lambda g: g * min(1, 2.5 / g.norm()),
        ClipValue: lambda g: g.clamp(-2.5, 2.5),
        ClipUnitwise: lambda g: g * min(1, 2.5 * math.sqrt(2) / g.norm()),
    }
    accepted = 0
    for kinds in itertools.permutations([LossScale, TokenMean, SkipNonFinite, SkipSpikes, *references], 3):
        stages = {kind: kind(2.5) if kind in references else kind() for kind in kinds}
        try:
            weight, optimizer = sgd(*stages.values(), start=1.0)
        except GradkitError:
            continue
        accepted += 1
        expected = torch.tensor([3.0, 4.0])
        for kind in kinds:
            expected = references.get(kind, torch.clone)(expected)
        skips = not stages.keys().isdisjoint([LossScale, SkipNonFinite, SkipSpikes])
        for first in [math.inf, math.nan] * skips + [3.0]:
            loss = (weight * torch.tensor([first, 4.0])).sum()
            if TokenMean in stages:
                stages[TokenMean].add(8)
                loss = loss * 8
            (stages[LossScale].scale(loss) if LossScale in stages else loss).backward()
            optimizer.step()
        torch.testing.assert_close(1 - weight.detach(), expected, msg=lambda text, k=kinds: f"{k}: {text}")
    assert 60 < accepted < 210


def skips_of(norms):
    weight, optimizer = sgd(SkipSpikes())
    skips = []
    for norm in norms:
        weight.grad = torch.tensor([norm, 0.0])
        optimizer.step()
        skips.append(bool(optimizer.report["skipped"]))
    return skips


@pytest.mark.parametrize(
    "between", [[0.0] * 6, [0.0] * 200, [1e-9] * 6, [1e-9] * 20, [100.0] * 6, [0.0, 1.0] * 9]
)
def test_a_spike_is_skipped_whatever_came_before(between):
    assert skips_of([1.0] * 40 + between + [1e6])[-1]


@pytest.mark.parametrize("pause", [0.0, 1e-9])
def test_the_old_level_passes_after_a_pause(pause):
    assert not any(skips_of([1.0] * 40 + [pause] * 6 + [1.0] * 60))


def test_a_second_shift_passes_too():
    assert skips_of([1.0] * 40 + [100.0] * 8 + [1e5] * 40)[48:] == [True] * 5 + [False] * 35


def test_a_write_to_the_main_grad_of_an_unused_parameter_is_refused():
    model = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    optimizer = compose(model, torch.optim.SGD(model.parameters(), lr=1.0))
    model[0].sum().backward()
    optimizer.buffers.finish()
    model[1].main_grad.add_(1)
    with pytest.raises(GradkitError, match="such as that of 1, was written"):
        optimizer.step()
    assert model[0].tolist() == [0, 0]


def discards_on_one_rank():
    weight, optimizer = sgd(buffers=True)
    weight.sum().backward()
    optimizer.buffers.finish()
    if torch.distributed.get_rank():
        optimizer.buffers.discard(weight)
    with pytest.raises(GradkitError, match="Only some ranks dropped"):
        optimizer.step()
    assert weight.tolist() == [0, 0]


def test_a_discard_after_finishing_on_only_some_ranks_is_refused(ranks):
    ranks(2, discards_on_one_rank)


@pytest.mark.parametrize(
    "build",
    [
        lambda: CheckReplicas(0),
        lambda: SkipSpikes(-1.0),
        lambda: SkipSpikes(decay=1.0),
        lambda: SkipNonFinite(watch_steps=0),
        lambda: NoiseScale(0),
        lambda: NoiseScale(8, decay=math.nan),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ArgumentError):
        build()
