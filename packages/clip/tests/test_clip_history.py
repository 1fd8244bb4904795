import functools
import io
import math
import random
import statistics

import pytest
import torch

from gradkit.clip import AutoClip, ZClip
from gradkit.core import GradkitError
from testing.layouts import by_rank, device_mesh, with_grad

_rng = random.Random(0)
NORMS = [_rng.uniform(1, 2) * (30 if step % 13 == 12 else 1) for step in range(80)]


def percentiles(norms, percentile=10, window=None):
    histories = (torch.tensor(norms[: step + 1], dtype=torch.float64) for step in range(len(norms)))
    return [history[-(window or 0) :].quantile(percentile / 100).item() for history in histories]


def z_limits(norms, alpha=0.97, z_threshold=2.5, warmup_steps=25, max_norm=math.inf):
    """Algorithm 1 of Kumar et al., with the reciprocal adjustment."""
    mean, variance = statistics.fmean(norms[:warmup_steps]), statistics.pvariance(norms[:warmup_steps])
    limits = [max_norm] * warmup_steps
    for norm in norms[warmup_steps:]:
        z = (norm - mean) / (math.sqrt(variance) + 1e-6)
        if z > z_threshold:
            norm = mean + z_threshold**2 / z * math.sqrt(variance)
        limits.append(min(norm if z > z_threshold else math.inf, max_norm))
        mean = alpha * mean + (1 - alpha) * norm
        variance = alpha * variance + (1 - alpha) * (norm - mean) ** 2
    return limits


RULES = pytest.mark.parametrize(
    ("rule", "formula", "settings"),
    [
        (AutoClip, percentiles, {}),
        (AutoClip, percentiles, {"percentile": 100}),
        (AutoClip, percentiles, {"percentile": 75, "window": 6}),
        (ZClip, z_limits, {}),
        (ZClip, z_limits, {"alpha": 0.8, "z_threshold": 1.5, "warmup_steps": 5, "max_norm": 1.9}),
    ],
)


def thresholds(rule, norms):
    return [rule.threshold(torch.tensor(norm, dtype=torch.float64)).item() for norm in norms]


@RULES
def test_thresholds_are_the_papers(rule, formula, settings):
    expected = formula(NORMS, **settings)
    assert thresholds(rule(**settings), NORMS) == pytest.approx(expected, rel=1e-12)
    assert rule is AutoClip or any(limit < 30 <= norm for limit, norm in zip(expected, NORMS, strict=True))


@RULES
def test_steps_without_gradients_leave_no_trace(rule, formula, settings):
    found = thresholds(rule(**settings), [0.0] * 30 + NORMS)
    assert min(found) > 0
    assert found[30:] == pytest.approx(formula(NORMS, **settings))


@RULES
def test_non_finite_steps_leave_no_trace(rule, formula, settings):
    mixed = [value for step, norm in enumerate(NORMS) for value in ([math.nan, math.inf][step % 2], norm)]
    assert thresholds(rule(**settings), mixed)[1::2] == pytest.approx(formula(NORMS, **settings), rel=1e-12)


@RULES
@pytest.mark.parametrize("stop", [0, 3, 40])
def test_a_saved_rule_continues(rule, formula, settings, stop):
    first, second, file = rule(**settings), rule(**settings), io.BytesIO()
    thresholds(first, NORMS[:stop])
    state = first.state_dict()
    expected = thresholds(first, NORMS[stop:])
    torch.save(state, file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert thresholds(second, NORMS[stop:]) == expected


@pytest.mark.parametrize("state", [ZClip().state_dict(), {**AutoClip().state_dict(), "format": 2}, {}])
def test_a_foreign_state_is_refused(state):
    rule = AutoClip(0)
    thresholds(rule, [1.0])
    with pytest.raises(GradkitError, match="format"):
        rule.load_state_dict(state)
    assert thresholds(rule, [2.0]) == [1.0]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(AutoClip, 101),
        functools.partial(AutoClip, math.nan),
        functools.partial(AutoClip, window=0),
        functools.partial(ZClip, 1.0),
        functools.partial(ZClip, z_threshold=0),
        functools.partial(ZClip, warmup_steps=0),
        functools.partial(ZClip, max_norm=-1),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(GradkitError):
        make()


def clip_shards(rule, settings):
    rule, share, clipped = rule(**settings), by_rank(0.6, 0.8), []
    for norm in NORMS[:40]:
        parameter = with_grad([share * norm], torch.float64, mesh=device_mesh(tp=2), sharded="tp")
        assert rule.clip_(parameter).item() == pytest.approx(norm, rel=1e-12)
        clipped.append(parameter.grad.item() / share)
    return clipped


@RULES
def test_shards_are_clipped_by_the_global_history(ranks, rule, formula, settings):
    pairs = zip(NORMS[:40], formula(NORMS[:40], **settings), strict=True)
    expected = [norm * min(1, limit / (norm + 1e-6)) for norm, limit in pairs]
    assert ranks(2, clip_shards, rule, settings) == [pytest.approx(expected, rel=1e-12)] * 2
