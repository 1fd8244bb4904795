"""WeightEMA against an fp64 average of the masters, and what it costs and leaves behind."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, WeightEMA, compose, load_checkpoint, save_checkpoint
from gradkit.step.engine import after_update
from testing.buffers import give, weights
from testing.checkpoints import assert_identical, rank
from testing.collectives import record_collectives
from testing.narrow import BF16, FP32, INT8, INT16
from testing.resumable import narrow_run

DECAY, KEY = 0.75, "stage.WeightEMA.0.average"


def averaged(path, *formats, **options):
    ema = WeightEMA(DECAY)
    return narrow_run(path, *formats, stages=[ema], lr=0.05, **options), ema


def averages_of(run):
    return [state[KEY] for _, state in sorted(run.saved()["state"].items())]


def shown(run):
    """As a forward sees them."""
    with torch.no_grad():
        return run.model()


def follows_fp64(path, formats):
    (run, ema), twin = averaged(path, *formats), narrow_run(path, *formats, lr=0.05)
    expected = [weight.double() for weight in run.weights()]
    with ema.applied():
        assert_identical(run.weights(), twin.weights())
    for step, options in enumerate([{"poisoned": [0]}, {}, {"unused": [1, 4]}, {"poisoned": [3]}, {}]):
        run.train([step], **options), twin.train([step], **options)
        if "poisoned" not in options:
            for average, now in zip(expected, twin.numbers(), strict=True):
                average.lerp_(now["weight"], 1 - DECAY)
        wanted = [average.to(BF16) for average in averages_of(run)]
        shown(run)  # after which FSDP2 keeps the weights gathered
        with ema.applied():
            assert_identical(shown(run), wanted)
        assert_identical(shown(run), twin.weights())
        getattr(run.model, "reshard", list)()
    torch.testing.assert_close([each.double() for each in averages_of(run)], expected, rtol=3e-7, atol=1e-7)
    assert_identical(run.numbers(), twin.numbers())
    return sum(
        getattr(own[KEY], "to_local", own[KEY].detach)().nbytes for own in run.optimizer.state.values() if own
    )


@pytest.mark.parametrize(
    ("size", "path", "formats"),
    [
        (1, "no buffers", (None, INT8)),
        (2, "zero-1", (FP32, FP32)),
        (2, "tensors", (INT16, BF16)),
        pytest.param(3, "zero-2", (INT8, INT8), marks=pytest.mark.slow),
        pytest.param(3, "fsdp", (INT8, INT8), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_averages_the_masters_in_shards_and_leaves_training_as_it_was(ranks, size, path, formats):
    assert sum(ranks(size, follows_fp64, path, formats)) == 4 * sum(
        w.numel() for w in narrow_run("alone").model
    )


def traffic():
    runs, names = [averaged("zero-1")[0], narrow_run("zero-1")], []
    for run in runs:
        run.train([0])
        with record_collectives() as calls:
            run.train([1])
        names.append(sorted((call.name, call.sent) for call in calls))
    assert names[0] == names[1]


def test_a_step_sends_nothing_for_it(ranks):
    ranks(2, traffic)


def saves(folder):
    run, _ = averaged("zero-1")
    save_checkpoint(folder / "ours", run.train(range(3)).model, run.optimizer)
    dcp.save(run.torchs_dicts(), checkpoint_id=folder / "torch")
    return averages_of(run), averages_of(run.train([3]))


def loads(folder, saved, later):
    (ours, ema), (theirs, _) = averaged("tensors", seed=1), averaged("zero-2", seed=1)
    load_checkpoint(folder / "ours", ours.model, ours.optimizer)
    with ema.applied():  # with no step before it
        assert_identical(ours.weights(), [average.to(BF16) for average in saved])
    dcp.load(dicts := theirs.torchs_dicts(), checkpoint_id=folder / "torch")
    assert_identical(
        [averages_of(run.train([3])) for run in (ours, theirs.set_torchs_dicts(dicts))], [later] * 2
    )


def test_it_reshards(ranks, tmp_path):
    ranks(3, loads, tmp_path, *ranks(2, saves, tmp_path)[0])


def with_sgd(close):
    model, ema = weights(300, 5), WeightEMA(0.5)
    model[1].requires_grad_(False)
    buffers = GradBuffers(model, shard="dp", overlap_gather=True)
    optimizer = ComposedOptimizer(model, torch.optim.SGD, stages=[ema], lr=1.0)
    give(model[:1], [4.0])
    optimizer.step()
    if close == "before":
        buffers.close()
    with pytest.raises(KeyError), torch.inference_mode(), ema.applied():  # noqa: PT012
        assert model[0].tolist() == [-1.0] * 300
        if close == "inside":
            buffers.close()
        raise KeyError
    assert (model[0].tolist(), model[1].tolist()) == ([-3.0] * 300, [1.0] * 5)
    assert not optimizer.state.get(model[1])
    buffers.close()


@pytest.mark.parametrize("close", ["after", "before", "inside"])
def test_with_torchs_optimizer_an_exception_and_buffers_that_have_closed(ranks, close):
    ranks(2, with_sgd, close)


def test_what_would_lose_the_trained_weights_is_refused(tmp_path):
    run, ema = averaged("no buffers")
    before, saved = run.train([0]).numbers(), run.saved()
    with ema.applied():
        save_checkpoint(tmp_path, run.model, None)
        saving = run.optimizer.state_dict, lambda: save_checkpoint(tmp_path, run.model, run.optimizer)
        for call in (run.optimizer.step, lambda: run.optimizer.load_state_dict(saved), *saving):
            with pytest.raises(GradkitError, match="Leave that context"):
                call()
    assert_identical(run.numbers(), before)


def test_autocast_does_not_go_on_with_its_cached_casts():
    model, ema = torch.nn.Linear(1, 1, bias=False), WeightEMA(0.5)
    model.weight.data.zero_()
    optimizer = ComposedOptimizer(model, torch.optim.SGD, stages=[ema], lr=1.0)
    give([model.weight], [4.0])
    optimizer.step()
    with torch.autocast("cpu"):
        before = model(torch.ones(1))
        with ema.applied():
            inside = model(torch.ones(1))
        assert (before, inside, model(torch.ones(1))) == (-4, -2, -4)


def test_misuse_is_named():
    for decay in (-0.1, 1.5, torch.nan, "0.9"):
        with pytest.raises(GradkitError, match="from 0 to 1"):
            WeightEMA(decay)
    with pytest.raises(GradkitError, match="stages of a ComposedOptimizer"):
        WeightEMA(0.9).applied()


def test_a_large_model_without_zero_is_shown_to_stages_in_chunks(monkeypatch):
    expected = averages_of(averaged("no buffers")[0].train(range(2)))
    monkeypatch.setattr(after_update, "DEVICE_BATCH_ELEMENTS", 400)
    (run, ema), counts = averaged("no buffers"), []
    count = type("Count", (), {"after_update": lambda _, shards: counts.append(len(shards))})()
    run.optimizer.gradkit_engine.set_stages([ema, count], None, None)
    assert_identical(averages_of(run.train(range(2))), expected)
    assert counts == [2, 3, 1] * 2


class Counted(torch.nn.Sequential):
    calls = 0

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3, affine=False))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def gives_the_whole_model_back(how):
    def run(inside):
        model, ema = Counted(), WeightEMA(DECAY)
        if how == "compose":
            optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=[ema])
        else:
            if how == "buffers":
                GradBuffers(model)
            optimizer = ComposedOptimizer(model if how == "module" else model.parameters(), stages=[ema])
        batches, states = torch.randn(3, 4, 3, generator=torch.Generator().manual_seed(rank())), []
        for batch in batches:
            model(batch).pow(3).sum().backward()
            optimizer.step()
            with ema.applied():
                inside(model, batches + 10)
            states.append(copy.deepcopy(model.state_dict()))
        assert not torch.nn.modules.module._global_forward_pre_hooks
        return states

    expected = run(lambda *_: None)
    assert_identical(run(lambda model, batches: torch.optim.swa_utils.update_bn(batches, model)), expected)
    assert_identical(run(lambda model, batches: model(batches[0])), expected)
    if how != "buffers":  # whose `.grad` cannot be cast
        assert_identical(run(lambda model, _: model.zero_grad() or model.half()), expected)


@pytest.mark.parametrize("how", ["compose", "buffers", "module", "parameters"])
def test_statistics_extra_state_and_dtypes_come_back(how):
    gives_the_whole_model_back(how)


def test_so_they_do_on_ranks_with_statistics_of_their_own(ranks):
    ranks(2, gives_the_whole_model_back, "compose")


def test_a_model_that_the_optimizer_has_never_seen_must_be_named():
    model, ema = Counted(), WeightEMA(DECAY)
    _optimizer = ComposedOptimizer(model.parameters(), stages=[ema])
    with pytest.raises(GradkitError, match=r"ema\.applied\(model\)"), ema.applied():
        model(torch.randn(4, 3))
    with ema.applied(model):
        model(torch.randn(4, 3))
    assert_identical(model.state_dict(), Counted().state_dict())
