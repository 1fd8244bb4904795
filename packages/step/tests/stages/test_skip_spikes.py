"""`SkipSpikes` on made-up series of norms."""

import math

import pytest
import torch

from gradkit.core import ArgumentError
from gradkit.step import ClipNorm, ComposedOptimizer, LossScale, SkipSpikes
from testing.buffers import give, mlp, weights
from testing.checkpoints import reloaded


def skips_of(norms, stage, before=()):
    model = weights(1, dtype=torch.float64)
    optimizer = ComposedOptimizer(model, torch.optim.SGD, stages=[*before, stage], lr=1.0)
    skipped = []
    for index, norm in enumerate(norms):
        old = model[0].item()
        give(model, [norm])
        optimizer.step()
        assert (model[0].item() == old) == (bool(optimizer.report["skipped"]) or norm == 0)
        skipped += [index] * bool(optimizer.report["skipped"])
    return skipped, float(optimizer.report["spike_threshold"])


def noisy(count, level=1.0, seed=0):
    return (level * (1 + 0.1 * torch.randn(count, generator=torch.Generator().manual_seed(seed)))).tolist()


def test_spikes_are_skipped_and_nothing_else():
    norms = noisy(400)
    norms[60], norms[61], norms[200], norms[250], norms[300] = 3.0, 1e30, math.nan, math.inf, 2.5
    assert skips_of(norms, SkipSpikes())[0] == [60, 61, 200, 250, 300]


def test_the_threshold_is_the_mean_and_so_many_deviations():
    norms = torch.tensor(noisy(30), dtype=torch.float64)
    _, threshold = skips_of([*norms.tolist(), 1.0], SkipSpikes(4.0))
    assert threshold == pytest.approx(float(norms.mean() + 4 * norms.std(correction=0)), rel=1e-9)


@pytest.mark.parametrize("level", [2.0, 30.0, 1e12])
def test_a_real_shift_does_not_lock_it_up_or_blind_it(level):
    norms = noisy(50) + noisy(150, level, 1)
    norms[190] *= 5
    *at_the_shift, later = skips_of(norms, SkipSpikes())[0]
    assert 1 <= len(at_the_shift) <= 8
    assert at_the_shift[0] == 50
    assert later == 190


@pytest.mark.parametrize("start", [[1.0, 1.0, 1e6], [*noisy(60), *[1e6] * 6], noisy(60, 1e3)])
def test_an_outlier_that_it_has_learned_or_a_fall_does_not_blind_it(start):
    skipped, _ = skips_of([*start, *noisy(40), 3.0], SkipSpikes())
    assert [index - len(start) for index in skipped if index >= len(start)] == [40]


def test_norms_that_alternate_or_start_at_zero_do_not_lock_it_up():
    skipped, _ = skips_of(noisy(50) + [1.0, 20.0] * 100, SkipSpikes())
    assert skipped
    assert skipped[-1] < 150
    assert skips_of([0.0] * 30 + noisy(3), SkipSpikes())[0][:1] != [30]


def test_spike_statistics_resume_and_ignore_a_step_that_another_stage_skipped():
    norms, stage, resumed = noisy(40), SkipSpikes(), SkipSpikes()
    _, expected = skips_of(norms, SkipSpikes())
    skips_of([*norms[:30], 1.25], stage, [lambda grads: grads.skip_if(grads.norm() == 1.25)])
    resumed.load_state_dict(reloaded(stage.state_dict()))
    assert skips_of(norms[30:], resumed)[1] == expected


@pytest.mark.parametrize("stages", [[ClipNorm(1.0), SkipSpikes()], [SkipSpikes(), LossScale()]])
def test_spikes_are_judged_only_on_the_true_norm(stages):
    with pytest.raises(ArgumentError, match="SkipSpikes would judge"):
        ComposedOptimizer(mlp(), stages=stages)
