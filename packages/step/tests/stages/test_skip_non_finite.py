"""`SkipNonFinite`: a skip changes nothing, and its messages say where the NaN began."""

import contextlib
import copy
import itertools
import math
import warnings

import pytest
import torch
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    CheckReplicas,
    ComposedOptimizer,
    LossScale,
    NoiseScale,
    SkipNonFinite,
    SkipSpikes,
    TooManySkipsError,
    compose,
)
from gradkit.step.stages import nan_search
from testing.buffers import give, mlp, weights
from testing.checkpoints import rank
from testing.device import simulated_device
from testing.layouts import by_rank
from testing.steps import ones, set_ups, step_along, step_mlp


def a_skip_changes_nothing_and_unused_weights_stay():
    GradBuffers(model := ones(), shard="dp")
    optimizer = ComposedOptimizer(model, stages=[SkipNonFinite()], weight_decay=0.5)
    step_along(optimizer, model.a)
    before = copy.deepcopy((model.a.data, optimizer.state_dict()["state"]))
    step_along(optimizer, model.a, by_rank(math.inf, 1.0))
    torch.testing.assert_close((model.a.data, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.report["skipped"]
    assert model.b.tolist() == [1] * 5


def test_a_skip_changes_nothing_and_unused_weights_stay(ranks):
    ranks(2, a_skip_changes_nothing_and_unused_weights_stay, timeout=40)


def test_too_many_skips_raise_after_every_stage_has_finished():
    weight, scale = nn.Parameter(torch.ones(1)), LossScale(8)
    optimizer = ComposedOptimizer([weight], stages=[SkipNonFinite(2), scale])
    weight.grad = torch.tensor([math.nan])
    optimizer.step()
    weight.grad = torch.tensor([math.nan])
    with pytest.raises(TooManySkipsError):
        optimizer.step()
    assert (scale.value, weight) == (2, 1)


def assert_names_the_fault(message, of_rank):
    assert f"NaN or inf on rank {of_rank} in " in message, message
    assert [message.count(words) for words in ("on rank", "3.weight", "5.weight")] == [1, 0, 0], message
    assert 0 < message.index("2.weight") < message.index("0.weight"), message


def warns_twice_and_then_raises():
    for model, optimizer in set_ups(lambda: [SkipNonFinite(3)]):
        assert step_mlp(model, optimizer) == []
        [first] = step_mlp(model, optimizer, rank() == 1)
        assert "a step was skipped" in first
        assert optimizer.report["skipped"]
        assert step_mlp(model, optimizer) == []
        [second] = step_mlp(model, optimizer, rank() == 2)
        assert_names_the_fault(second, 2)
        assert step_mlp(model, optimizer) == step_mlp(model, optimizer, rank() == 0) == []
        step_mlp(model, optimizer, rank() == 0)
        with pytest.raises(TooManySkipsError) as raised:
            step_mlp(model, optimizer, rank() == 0)
        assert_names_the_fault(str(raised.value), 0)


def test_the_second_warning_and_the_error_name_the_rank_and_the_parameters(ranks):
    ranks(3, warns_twice_and_then_raises)


def test_a_sum_that_overflows_is_told_from_a_bad_gradient():
    model = weights(3)
    optimizer = compose(model, torch.optim.SGD(model.parameters()), stages=[SkipNonFinite(2)])
    for outcome in (
        pytest.warns(match="skipped"),
        pytest.raises(TooManySkipsError, match="finite on rank 0"),
    ):
        give(model, [3e38])
        give(model, [3e38])
        with outcome:
            optimizer.step()


def test_healthy_steps_look_at_no_gradient_and_the_watch_ends(monkeypatch):
    looks, note = [], nan_search._note
    monkeypatch.setattr(nan_search, "_note", lambda *given: (looks.append(1), note(*given)))
    model = mlp()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[SkipNonFinite(watch_steps=2)])
    counts = []
    for poisoned in (False, False, True, False, False, False):
        step_mlp(model, optimizer, poisoned)
        counts.append(len(looks))
    assert counts == [0, 0, 0, 8, 16, 16]


def test_after_a_healthy_stretch_the_next_fault_is_reported_too():
    model = mlp()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[SkipNonFinite(watch_steps=3)])
    for _ in range(2):
        said = [step_mlp(model, optimizer, poisoned) for poisoned in (1, 1, 0, 0, 1, 0, 0, 0)]
        assert list(map(len, said)) == [1, 1, 0, 0, 0, 0, 0, 0]
        assert_names_the_fault(said[1][0], 0)


def test_pythons_default_filter_shows_every_fault_at_the_users_line():
    model = weights(1)
    optimizers = [ComposedOptimizer(model, stages=[SkipNonFinite(watch_steps=2)]) for _ in range(2)]
    give(model, [1.0])
    optimizers[0].step()  # what it imports may change the filters, and Python then forgets what it has shown
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for optimizer, gradient in itertools.product(optimizers, [math.nan, math.nan, 1.0, 1.0] * 3):
            give(model, [gradient])
            optimizer.step()
    assert [each.filename for each in caught] == [__file__] * 12


def test_nans_that_keep_coming_warn_again():
    model = mlp()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[SkipNonFinite(watch_steps=3)])
    said = [step_mlp(model, optimizer, poisoned) for poisoned in (1, 0) * 6]
    assert [index for index, messages in enumerate(said) if messages] == [0, 2, 8, 10]
    assert_names_the_fault(said[10][0], 0)


def test_a_discarded_batch_is_not_blamed():
    model = weights(2, 2)
    optimizer = ComposedOptimizer(model, stages=[SkipNonFinite()])
    give(model, [math.nan, 1.0])
    with pytest.warns(match="skipped"):
        optimizer.step()
    give(model, [math.nan, 1.0])
    optimizer.zero_grad()
    give(model, [1.0, math.inf])
    with pytest.warns(match=r"on rank 0 in '1'\. "):
        optimizer.step()


def test_a_step_that_raises_leaves_the_count_of_skips_alone():
    model, fails = weights(1), iter([False, True, True, False])
    optimizer = ComposedOptimizer(model, stages=[SkipNonFinite(), lambda _: 1 / (not next(fails))])
    for gradient in (math.nan, 1.0, math.nan, math.nan):
        give(model, [gradient])
        with contextlib.suppress(ZeroDivisionError), warnings.catch_warnings(record=True):
            optimizer.step()
    assert optimizer.report["skipped_in_a_row"] == 2


def on_a_device():
    with simulated_device(keeps_up=True) as device:
        model, stages = mlp(), [SkipNonFinite(), SkipSpikes(warmup=1), NoiseScale(4), CheckReplicas()]
        optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=stages)
        said = step_mlp(model, optimizer)
        with device.never_waiting():
            for _ in range(5):
                said += step_mlp(model, optimizer, rank() == 1)
        optimizer.buffers.close()
    return said


def test_on_a_device_no_stage_makes_the_host_wait_and_the_faulty_rank_speaks(ranks):
    healthy, faulty = ranks(2, on_a_device)
    assert len(healthy) == 1
    assert faulty[0] == healthy[0]
    assert_names_the_fault(faulty[1], 1)
