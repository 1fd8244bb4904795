"""Where a NaN began, skipping spikes, and checking replicas."""

import ast
import contextlib
import copy
import inspect
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradkit import clip
from gradkit.core import ArgumentError, ReplicaMismatchError, StateError, TooManySkipsError
from gradkit.step import (
    CheckReplicas,
    ClipNorm,
    ComposedOptimizer,
    Gradients,
    LossScale,
    NoiseScale,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    compose,
)
from gradkit.step.stages import nan_search
from testing.buffers import batch, give, mlp, weights, world_size
from testing.checkpoints import assert_identical, rank, reloaded
from testing.collectives import record_collectives
from testing.device import simulated_device
from testing.layouts import device_mesh


def under_fsdp2(model, **shape):
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=device_mesh(**(shape or {"dp": world_size()})))
    return model


def set_ups(stages, fsdp=True):
    """Each is a model and its optimizer."""
    wrapped = [(mlp(), {"zero_stage": stage}) for stage in range(3)]
    wrapped += [(DistributedDataParallel(mlp()), {"wire": torch.int8})]
    wrapped += [(under_fsdp2(mlp()), {})] * fsdp
    for model, options in wrapped:
        yield model, compose(model, torch.optim.AdamW(model.parameters()), stages=stages(), **options)


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


def step(model, optimizer, poisoned=False):
    """The NaN arises behind the LayerNorm, so the last two layers stay finite. Returns the warnings."""
    layers = getattr(model, "module", model)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if poisoned:
            stack.enter_context(layers[2].register_forward_hook(lambda *given: Poison.apply(given[-1])))
        model(batch(rank())).square().sum().backward()
        optimizer.step()
    return [str(each.message) for each in caught if "skip" in str(each.message)]


def assert_names_the_fault(message, of_rank):
    assert f"NaN or inf on rank {of_rank} in " in message, message
    assert [message.count(words) for words in ("on rank", "3.weight", "5.weight")] == [1, 0, 0], message
    assert 0 < message.index("2.weight") < message.index("0.weight"), message


def warns_twice_and_then_raises():
    for model, optimizer in set_ups(lambda: [SkipNonFinite(3)]):
        assert step(model, optimizer) == []
        [first] = step(model, optimizer, rank() == 1)
        assert "a step was skipped" in first
        assert optimizer.report["skipped"]
        assert step(model, optimizer) == []
        [second] = step(model, optimizer, rank() == 2)
        assert_names_the_fault(second, 2)
        assert step(model, optimizer) == step(model, optimizer, rank() == 0) == []
        step(model, optimizer, rank() == 0)
        with pytest.raises(TooManySkipsError) as raised:
            step(model, optimizer, rank() == 0)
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
        step(model, optimizer, poisoned)
        counts.append(len(looks))
    assert counts == [0, 0, 0, 8, 16, 16]


def test_after_a_healthy_stretch_the_next_fault_is_reported_too():
    model = mlp()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[SkipNonFinite(watch_steps=3)])
    for _ in range(2):
        said = [step(model, optimizer, poisoned) for poisoned in (1, 1, 0, 0, 1, 0, 0, 0)]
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
    said = [step(model, optimizer, poisoned) for poisoned in (1, 0) * 6]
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
        said = step(model, optimizer)
        with device.never_waiting():
            for _ in range(5):
                said += step(model, optimizer, rank() == 1)
        optimizer.buffers.close()
    return said


def test_on_a_device_no_stage_makes_the_host_wait_and_the_faulty_rank_speaks(ranks):
    healthy, faulty = ranks(2, on_a_device)
    assert len(healthy) == 1
    assert faulty[0] == healthy[0]
    assert_names_the_fault(faulty[1], 1)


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


def flip(weight, element, bit):
    local = weight.to_local() if hasattr(weight, "to_local") else weight
    local.data.view(-1).view(torch.uint8)[element * local.element_size() + bit // 8] ^= 1 << bit % 8


def catches_a_bit_on_every_path():
    for model, optimizer in set_ups(lambda: [CheckReplicas(every=3)], fsdp=False):
        for _ in range(3):
            step(model, optimizer)
        if rank() == 1:
            flip(getattr(model, "module", model)[3].weight, 400, 0)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(
            ReplicaMismatchError, match=r"weights: '.*3\.weight' on rank 1 differs from ranks 0, 2\."
        ):
            step(model, optimizer)
        assert_identical(model.state_dict(), before)


def test_one_flipped_bit_is_caught_and_named_on_every_rank(ranks):
    ranks(3, catches_a_bit_on_every_path)


def catches_every_bit():
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        model = weights((), 0, (3, 1021), 5000, dtype=dtype)
        optimizer = ComposedOptimizer(model, stages=[CheckReplicas(1)], mesh=dist.group.WORLD)
        for bit in range(8 * dtype.itemsize):
            index = (0, 2, 3)[bit % 3]
            element = (977 * bit) % model[index].numel()
            for has_flipped in (True, False):
                if rank():
                    flip(model[index], element, bit)
                caught = pytest.raises(ReplicaMismatchError, match=f"'{index}' on rank 1 .*too few replicas")
                with caught if has_flipped else contextlib.nullcontext():
                    optimizer.step()


def test_every_bit_of_every_dtype_counts(ranks):
    ranks(2, catches_every_bit)


def compares_only_replicas():
    model = under_fsdp2(mlp(), replicate=2, shard=2)
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[CheckReplicas(2)])
    step(model, optimizer)
    model(batch(rank())).sum().backward()
    with record_collectives() as calls:
        optimizer.step()
    assert calls.names in ([], ["all_gather"], ["all_reduce"])  # the norm's
    if rank() == 3:
        flip(model[0].bias, 5, 3)
    with pytest.raises(ReplicaMismatchError, match=r"'0\.bias' on rank 3 differs from rank 1 "):
        step(model, optimizer)

    model = under_fsdp2(mlp())
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[CheckReplicas()])
    with pytest.raises(ArgumentError, match="no two ranks with the same weights"):
        step(model, optimizer)


def test_shards_are_compared_with_their_replicas_only(ranks):
    ranks(4, compares_only_replicas)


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


@pytest.mark.parametrize(
    "stage", [CheckReplicas, NoiseScale, SkipNonFinite, SkipSpikes, nan_search.NanSearch]
)
def test_these_stages_ask_the_step_only_for_what_is_public(stage):
    nodes = [
        n
        for n in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(stage))))
        if isinstance(n, ast.Attribute)
    ]
    asked = {node.attr for node in nodes if ast.unparse(node.value) in ("grads", "self._grads")}
    assert asked
    assert asked <= {name for name in dir(Gradients) if not name.startswith("_")} | {"device"}


def labels_in_a_profile():
    model = nn.Sequential(*mlp())
    stages = [SkipNonFinite(), ClipNorm(1.0)]
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=stages)
    with torch.profiler.profile() as profile:
        with optimizer.no_sync():
            model(batch(0)).sum().backward()
        step(model, optimizer)
    return {event.name for event in profile.events() if event.name.startswith("gradkit::")}


def test_a_default_profile_has_a_range_for_each_part_of_the_step(ranks):
    parts = ["accumulate", "pack", "reduce", "stage/SkipNonFinite", "stage/ClipNorm", "update", "gather"]
    assert ranks(2, labels_in_a_profile) == [{f"gradkit::{part}" for part in parts}] * 2


def test_no_range_is_made_without_a_profiler(monkeypatch):
    monkeypatch.setattr(torch.profiler, "record_function", None)
    model = mlp()
    step(model, compose(model, torch.optim.AdamW(model.parameters()), stages=[ClipNorm(1.0)]))
    assert not torch.equal(model[0].weight, mlp()[0].weight)
