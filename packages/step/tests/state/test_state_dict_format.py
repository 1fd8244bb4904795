"""State dicts that earlier releases wrote. Never rewrite a fixture: add one for each new format.

Each comes from a short run, which plain torch repeats here in fp64.
"""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.clip import AutoClip
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipAdaptive, ComposedOptimizer, FusedAdamW, LossScale, ReportNorms, SkipNonFinite
from testing.buffers import assert_near, give
from testing.checkpoints import rank
from testing.user_stage import DecayAndClip

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARD, CONSOLIDATED, FUSED = "composed-v1-rank{}.pt", "composed-v1-consolidated.pt", "fused-adamw-v1.pt"
SHARD_2, CONSOLIDATED_2 = "composed-v2-rank{}.pt", "composed-v2-consolidated.pt"
PICKLED = "fused-adamw-v1-pickled.pt"

SHAPES = [(3, 2, 2, 2), (5,), (7,), (2, 3)]
# With a usual eps, Adam hardly notices a gradient of the wrong scale.
ADAMW = {"lr": 0.125, "betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 0.25, "amsgrad": True}
GROUPS = [
    (slice(0, 2), FusedAdamW, ADAMW),
    (slice(2, 3), torch.optim.SGD, {"lr": 0.25, "momentum": 0.5}),
    (slice(3, 4), torch.optim.Adafactor, {"lr": 0.0625}),
]
SAVED_STEPS, DECAY, LIMIT = 3, 0.125, 6.0


def values(seed):
    """Exact in bf16. The starting weights are those of -1, and the others each step's gradients."""
    ramps = (torch.arange(torch.Size(shape).numel()).view(shape) + at for at, shape in enumerate(SHAPES))
    return [((ramp * (seed + 3) + seed) % 11 - 5) / 8 * (1, 3, 2, 4)[seed % 4] for ramp in ramps]


def in_fp64(steps, composed=True):
    """The weights, each one's state, and the last threshold of `ClipAdaptive`."""
    weights, norms, threshold = [weight.double() for weight in values(-1)], [], None
    optimizers = [
        (torch.optim.AdamW if kind is FusedAdamW else kind)(weights[part], **options)
        for part, kind, options in (GROUPS if composed else [(slice(None), FusedAdamW, ADAMW)])
    ]
    for step in range(steps):
        for weight, gradient in zip(weights, values(step), strict=True):
            weight.grad = gradient.double()
        if composed:
            norms.append(nn.utils.get_total_norm([weight.grad for weight in weights]))
            threshold = torch.stack(norms).quantile(0.5).item()
            nn.utils.clip_grad_norm_(weights, threshold)
            for weight in weights:
                weight.grad += DECAY * weight
            nn.utils.clip_grad_norm_(weights, LIMIT / (1 + step))
        for optimizer in optimizers:
            optimizer.step()
    return weights, [state for optimizer in optimizers for state in optimizer.state.values()], threshold


def assert_follows(steps, model, state, composed=True):
    weights, states, _ = in_fp64(steps, composed)
    for at, (parameter, weight, expected) in enumerate(zip(model, weights, states, strict=True)):
        if parameter.dtype == torch.bfloat16:
            assert torch.equal(parameter, weight.bfloat16())
            expected = {**expected, "master": weight}
        else:
            assert_near(parameter, weight, 1e-5)
        assert state[at].keys() == expected.keys()
        for key, value in expected.items():
            assert state[at][key].dtype == torch.float32
            assert_near(state[at][key], value, 1e-5, (at, key))


def model_after(steps, composed=True):
    """The last weight of a lone `FusedAdamW` is fp32, and has no master."""
    dtypes = [torch.bfloat16] * 3 + [torch.bfloat16 if composed else torch.float32]
    weights = map(torch.Tensor.to, in_fp64(steps, composed)[0], dtypes)
    return nn.ParameterList(weights).to(memory_format=torch.channels_last)


def build(steps, *, with_options=False, sharded=True):
    model = model_after(steps)
    weights = list(model)
    if sharded:
        GradBuffers(model, shard="dp", split=lambda p: "tensors" if p.dim() == 2 else "elements")
    groups = [
        {"params": weights[part], "optimizer_class": kind, **(options if with_options else {})}
        for part, kind, options in GROUPS
    ]
    stages = [
        LossScale(64.0, growth_interval=4),
        SkipNonFinite(),
        ReportNorms({"all": weights}, every=5),
        ClipAdaptive(AutoClip(50)),
        DecayAndClip({"all": weights}, DECAY, LIMIT),
    ]
    return model, ComposedOptimizer(groups, stages=stages)


def take_step(model, optimizer, step, factor=1.0):
    give(model, [gradient * factor * optimizer.stages[0].value for gradient in values(step)])
    optimizer.step()
    return optimizer.report


def write_composed(folder):
    """How the fixtures were made, on 2 ranks."""
    model, optimizer = build(0, with_options=True)
    take_step(model, optimizer, 0, torch.inf)
    for step in range(SAVED_STEPS):
        take_step(model, optimizer, step)
    # A run cannot end both on good steps and on skipped ones.
    optimizer.stages[1].load_state_dict({"streak": torch.tensor(2)})
    torch.save(optimizer.shard_state_dict(), folder / SHARD.format(rank()))
    if whole := optimizer.consolidate_state_dict(to=0):
        torch.save(whole, folder / CONSOLIDATED)


def loaded(folder, name, sharded=True):
    model, optimizer = build(SAVED_STEPS, sharded=sharded)
    optimizer.load_state_dict(torch.load(folder / name.format(rank()), weights_only=True))
    return model, optimizer


def check_composed(folder, name, sharded=True):
    model, optimizer = loaded(folder, name, sharded)
    assert_follows(SAVED_STEPS, model, optimizer.consolidate_state_dict()["state"])
    for group, (_, _, options) in zip(optimizer.param_groups, GROUPS, strict=True):
        assert {key: group[key] for key in options} == options

    report = take_step(model, optimizer, SAVED_STEPS)
    weights, _, threshold = in_fp64(SAVED_STEPS + 1)
    assert_follows(SAVED_STEPS + 1, model, optimizer.consolidate_state_dict()["state"])
    assert (report["loss_scale"], optimizer.stages[0].value) == (32, 64)  # halved once; the fourth good step
    assert_near(report["clip_threshold"], threshold)
    assert_near(report["weight_norm/all"], nn.utils.get_total_norm(weights), 1e-5)  # due on the fifth step
    assert optimizer.stages[4].taken == SAVED_STEPS + 1

    assert take_step(*loaded(folder, name, sharded), SAVED_STEPS, torch.inf)["skipped_in_a_row"] == 3


def test_each_ranks_shard_of_version_1_opens_and_goes_on(ranks):
    ranks(2, check_composed, FIXTURES, SHARD)


def load_the_other_shard():
    with pytest.raises(GradkitError, match="shard"):
        loaded(FIXTURES, SHARD.format(1 - dist.get_rank()))


def test_another_ranks_shard_of_version_1_is_refused(ranks):
    ranks(2, load_the_other_shard)


def test_a_consolidated_state_of_version_1_opens_and_goes_on_anywhere(ranks):
    check_composed(FIXTURES, CONSOLIDATED, sharded=False)
    for size in (2, 3):
        ranks(size, check_composed, FIXTURES, CONSOLIDATED)


def write_fused(folder):
    """How the fixture was made."""
    model = model_after(0, composed=False)
    optimizer = FusedAdamW(model.parameters(), **ADAMW)
    for step in range(SAVED_STEPS):
        give(model, values(step))
        optimizer.step()
        optimizer.zero_grad()
    torch.save(optimizer.state_dict(), folder / FUSED)


def check_fused(folder, kind):
    model = model_after(SAVED_STEPS, composed=False)
    optimizer = kind(model.parameters())
    optimizer.load_state_dict(torch.load(folder / FUSED, weights_only=True))
    assert_follows(SAVED_STEPS, model, optimizer.state_dict()["state"], composed=False)
    give(model, values(SAVED_STEPS))
    optimizer.step()
    assert_follows(SAVED_STEPS + 1, model, optimizer.state_dict()["state"], composed=False)


@pytest.mark.parametrize("kind", [FusedAdamW, ComposedOptimizer])
def test_the_first_releases_fused_adamw_opens_and_goes_on(kind):
    check_fused(FIXTURES, kind)


def test_version_2_opens_and_goes_on(ranks):
    """`write_composed` made these too."""
    assert torch.load(FIXTURES / CONSOLIDATED_2, weights_only=True)["gradkit"]["format"] == 2
    ranks(2, check_composed, FIXTURES, SHARD_2)
    ranks(3, check_composed, FIXTURES, CONSOLIDATED_2)


def write_pickled(folder):
    """How the fixture was made."""
    model = model_after(SAVED_STEPS, composed=False)
    (optimizer := FusedAdamW(model.parameters())).load_state_dict(torch.load(FIXTURES / FUSED))
    torch.save(optimizer, folder / PICKLED)


def test_the_first_releases_pickle_of_a_whole_optimizer_goes_on():
    optimizer = torch.load(FIXTURES / PICKLED, weights_only=False)
    model = optimizer.param_groups[0]["params"]
    give(model, values(SAVED_STEPS))
    optimizer.step()
    assert_follows(SAVED_STEPS + 1, model, copy.deepcopy(optimizer).state_dict()["state"], composed=False)


def test_the_same_runs_saved_today_open_too(ranks, tmp_path):
    ranks(2, write_composed, tmp_path)
    for name in (SHARD, CONSOLIDATED):
        ranks(2, check_composed, tmp_path, name)
    write_fused(tmp_path)
    check_fused(tmp_path, FusedAdamW)


@pytest.mark.parametrize("name", [SHARD.format(0), SHARD.format(1), CONSOLIDATED, FUSED])
def test_the_fixtures_are_of_version_1_and_hold_no_path(name):
    saved = torch.load(FIXTURES / name, weights_only=True)
    assert "gradkit" not in saved if name == FUSED else saved["gradkit"]["format"] == 1
    assert not re.search(rb"/(tmp|home|var|Users)/|pathlib", (FIXTURES / name).read_bytes())
