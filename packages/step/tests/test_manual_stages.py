"""The stages that the manual builds, and the built-in clips, under ZeRO-1 against one fp64 process."""

import ast
import copy
import functools
import itertools
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradkit.clip import AutoClip
from gradkit.core import GradkitError, Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import total_norm
from gradkit.step import (
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    ComposedOptimizer,
    FusedAdamW,
    SkipNonFinite,
    load_checkpoint,
    save_checkpoint,
)
from gradkit.step.engine import plan
from testing.buffers import assert_near, give, weights, world_size
from testing.checkpoints import rank
from testing.layouts import device_mesh
from testing.marks import slow_except

MANUAL = Path(__file__).parents[3] / "docs/stages.md"
SHAPES = [(9, 31), (130,), (4, 3, 2, 2), (), (2, 70)]
ADAMW = {"lr": 0.1, "eps": 0.3, "weight_decay": 0.0}
NOT_FINITE = 2  # the step in which the last rank has a NaN


@functools.cache
def manual():
    """The classes of the manual's examples, by name."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    nodes = [node for code in blocks for node in ast.parse(code).body if isinstance(node, ast.ClassDef)]
    scope = {"torch": torch}
    exec(compile(ast.Module(nodes, []), str(MANUAL), "exec"), scope)
    return scope


class ClipUpdate:
    """Limits the root mean square of each matrix's update, in units of the rate, as Adafactor does."""

    needs_old_weights = whole_matrices = True

    def __init__(self, limit):
        self.limit = limit

    def after_update(self, shards):
        for shard in shards:
            if shard.parameter.dim() > 1:
                update = shard.weight - shard.old_weight
                rms = update.square().mean().sqrt()
                factor = (self.limit * shard.options["lr"] / (rms + 1e-30)).clamp(max=1)
                shard.weight = shard.old_weight + factor * update


def amplify_slow(weights, memory):
    for index, weight in enumerate(weights):
        memory[index] = 0.75 * memory.get(index, 0) + 0.25 * weight.grad
        weight.grad += 2 * memory[index]


def centralise(weights, _):
    for weight in (weight for weight in weights if weight.dim() > 1):
        weight.grad -= weight.grad.flatten(1).mean(1).view(-1, *[1] * (weight.dim() - 1))


def clip_units(weights, memory):
    for weight, shown in zip(weights, memory["shown"], strict=True):
        dims = tuple(range(1, weight.dim())) or None
        size, length = (torch.linalg.vector_norm(x, dim=dims, keepdim=True) for x in (shown, weight.grad))
        weight.grad *= (0.25 * size.clamp(min=1e-3) / length).clamp(max=1)


def clip_to_median(weights, memory):
    memory.setdefault("norms", []).append(nn.utils.get_total_norm([weight.grad for weight in weights]))
    nn.utils.clip_grad_norm_(weights, torch.stack(memory["norms"]).quantile(0.5))


def decay_cautiously(new, old):
    return torch.where((new - old).sign() * old.sign() <= 0, new - 0.1 * 0.5 * old, new)


def clip_update(new, old):
    root_mean_square = (new - old).norm() / math.sqrt(old.numel())
    return old + (new - old) / max(1, root_mean_square / (0.25 * 0.1)) if old.dim() > 1 else new


# How to make the stage, and what it does before and after the update, in plain torch.
STAGES = {
    "AmplifySlow": (lambda: manual()["AmplifySlow"](0.75, 2.0), amplify_slow, None),
    "Centralise": (lambda: manual()["Centralise"](), centralise, None),
    "CautiousDecay": (lambda: manual()["CautiousDecay"](0.5), None, decay_cautiously),
    "ClipUpdate": (lambda: ClipUpdate(0.25), None, clip_update),
    "ClipValue": (lambda: ClipValue(0.5), lambda weights, _: nn.utils.clip_grad_value_(weights, 0.5), None),
    "ClipUnitwise": (lambda: ClipUnitwise(0.25), clip_units, None),
    "ClipAdaptive": (lambda: ClipAdaptive(AutoClip(50)), clip_to_median, None),
}


def values(seed):
    """Exact in bf16, as are their sums over three ranks."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randint(-20, 20, shape, generator=generator) + 0.5) / 16 * (2 if seed > 3 else 1)
        for shape in SHAPES
    ]


def in_fp64(name, steps, dtype):
    _, before, after = STAGES.get(name, (None, None, None))
    found, memory = [value.double() for value in values(0)], {}
    optimizer = optim.AdamW(found, **ADAMW)
    for step in (step for step in range(1, steps + 1) if step != NOT_FINITE):
        old, memory["shown"] = copy.deepcopy(found), [weight.to(dtype).double() for weight in found]
        for weight, gradient in zip(found, values(step), strict=True):
            weight.grad = gradient.double()
        if before:
            before(found, memory)
        optimizer.step()
        if after:
            for weight, earlier in zip(found, old, strict=True):
                weight.copy_(after(weight, earlier))
    return found


def build(name, dtype=torch.float32, kind=FusedAdamW):
    model = nn.ParameterList(value.to(dtype) for value in values(0)).to(memory_format=torch.channels_last)
    stage = STAGES[name][0]()
    whole = getattr(stage, "whole_matrices", False)
    GradBuffers(
        model,
        shard="dp",
        bucket_bytes=700,
        split=lambda p: "tensors" if whole and p.dim() > 1 else "elements",
    )
    # The manual's stages see the NaN before anything has asked for the skip.
    stages = [SkipNonFinite(), stage] if hasattr(stage, "clips") else [stage, SkipNonFinite()]
    return model, ComposedOptimizer(model, kind, stages=stages, **ADAMW)


def train(model, optimizer, steps):
    # The ranks differ, and their mean does not depend on their number.
    offset = rank() - (world_size() - 1) / 2
    for step in steps:
        spoilt = math.nan if step == NOT_FINITE and rank() == world_size() - 1 else 0
        give(model, [value + offset + spoilt for value in values(step)])
        optimizer.step()
        assert optimizer.report["skipped"] == (step == NOT_FINITE)


def assert_follows(model, optimizer, name, steps):
    state = optimizer.consolidate_state_dict()["state"]
    for index, (weight, expected) in enumerate(zip(model, in_fp64(name, steps, model[0].dtype), strict=True)):
        precise = state[index].get("master", weight)
        assert_near(precise, expected, 1e-5, (name, index))
        assert torch.equal(weight, precise.to(weight.dtype))


def every_stage_follows():
    for name, dtype, kind in itertools.product(
        STAGES, (torch.float32, torch.bfloat16), (FusedAdamW, optim.AdamW)
    ):
        with mock.patch.object(plan, "CPU_BATCH_ELEMENTS", 100):
            model, optimizer = build(name, dtype, kind)
        train(model, optimizer, range(1, 5))
        assert_follows(model, optimizer, name, 4)


@pytest.mark.parametrize("size", slow_except([1, 2, 3], 2))
def test_every_stage_follows_one_process(ranks, size):
    ranks(size, every_stage_follows)


@pytest.mark.parametrize("name", STAGES)
def test_leaving_a_stage_out_would_be_noticed(name):
    with_it, without = (in_fp64(each, 4, torch.float32)[0] for each in (name, None))
    assert (with_it - without).abs().max() > 1e-3


def save_filter(folder):
    model, optimizer = build("AmplifySlow", torch.bfloat16)
    train(model, optimizer, range(1, 4))
    assert optimizer.state[model[0]]["stage.AmplifySlow.0.average"].numel() < model[0].numel()
    save_checkpoint(folder, model, optimizer)
    return model.state_dict(), optimizer.consolidate_state_dict()


def resume_filter(folder, saved):
    for from_folder in (True, False):
        model, optimizer = build("AmplifySlow", torch.bfloat16)
        if from_folder:
            load_checkpoint(folder, model, optimizer)
        else:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        train(model, optimizer, [4, 5])
        assert_follows(model, optimizer, "AmplifySlow", 5)
    if not dist.is_initialized():  # an optimizer that cannot have stages leaves their state out
        plain = optim.AdamW((other := weights(*SHAPES)).parameters())
        load_checkpoint(folder, other, plain)
        assert plain.state[other[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    without = ComposedOptimizer(model, stages=[SkipNonFinite()])
    for load in (lambda: load_checkpoint(folder, model, without), lambda: without.load_state_dict(saved[1])):
        with pytest.raises(GradkitError, match=r"AmplifySlow\.0\.average, which no stage here declares"):
            load()


def test_a_stages_state_moves_to_any_number_of_ranks(ranks, tmp_path):
    saved = ranks(2, save_filter, tmp_path)[0]
    ranks(3, resume_filter, tmp_path, saved)
    resume_filter(tmp_path, saved)


def cut_matrices_are_refused():
    stage, model = STAGES["Centralise"][0](), nn.Linear(4, 4)
    optimizer = ComposedOptimizer(model, stages=[stage])
    GradBuffers(model, shard="dp")
    for use in (optimizer.step, lambda: ComposedOptimizer(model, stages=[stage])):
        with pytest.raises(
            GradkitError, match=r"Centralise needs whole matrices, and weight .*split='tensors'"
        ):
            use()
    set_layout(sliced := nn.Parameter(torch.ones(2, 2)), Mesh.create({"tp": 2}), sharded={"tp": 1})
    with pytest.raises(GradkitError, match=r"shard\.layout\.cuts"):
        ComposedOptimizer([sliced], stages=[stage])


def what_a_stage_sees():
    class Looks:
        def __call__(self, grads):
            assert [shard.name for shard in grads.shards()] == ["0"]
            used, unused = grads.shards(every=True)
            assert (used.parameter is model[0], unused.grad, dict(used.rule_state)) == (True, None, {})
            assert (used.start, used.options["lr"]) == (rank() * 192, 0.5)
            assert used.grad.tolist() == slope[used.start :][:192].tolist()
            (cut,) = used.layout.cuts
            dist.all_reduce(total := used.grad.sum(), group=cut.group)
            assert (total, cut.dim) == (slope.sum(), None)
            assert_near(total_norm([used.grad]), slope.norm())
            with pytest.raises(GradkitError, match="after_update"):
                used.weight = 0
            grads.scale(0.5)

        def after_update(self, shards):
            (shard,) = shards
            assert_near(shard.grad, slope[shard.start :][:192] / 2)
            assert_near(shard.rule_state["exp_avg"], shard.grad / 10)
            with pytest.raises(GradkitError, match="needs_old_weights"):
                _ = shard.old_weight
            shard.weight = shard.grad

    model, slope = weights(384, 1, dtype=torch.bfloat16), torch.arange(384.0) % 7 + 1
    GradBuffers(model, shard="dp", split=lambda p: "elements" if len(p) > 1 else "tensors")
    optimizer = ComposedOptimizer(model, stages=[Looks()], lr=0.5)
    give(model, [slope, None])
    optimizer.step()
    assert (model[0].tolist(), model[1].tolist()) == ((slope / 2).tolist(), [1])


def an_error_after_the_update_leaves_the_ranks_equal():
    class Fails:
        armed = rank() == 1

        def after_update(self, shards):
            if self.armed:
                self.armed = False
                raise KeyError

    GradBuffers(model := weights(256, 256), shard="dp", bucket_bytes=1024)
    with mock.patch.object(plan, "CPU_BATCH_ELEMENTS", 1):
        optimizer = ComposedOptimizer(model, optim.SGD, stages=[Fails()], lr=1.0)
    for _ in range(2):
        give(model, [1, 1])
        try:
            optimizer.step()
        except KeyError:
            assert rank() == 1
    assert (model[0].tolist(), model[1].tolist()) == ([-1] * 256, [-1] * 128 + [0] * 128)


@pytest.mark.parametrize(
    "case", [cut_matrices_are_refused, what_a_stage_sees, an_error_after_the_update_leaves_the_ranks_equal]
)
def test_on_two_ranks(ranks, case):
    ranks(2, case, timeout=60)


@pytest.mark.parametrize("buffered", [False, True])
def test_a_stage_that_raises_leaves_no_gradient_or_state(buffered):
    def fail_on_large(grads):
        if grads.norm() > 50:
            raise KeyError

    model = weights(1)
    if buffered:
        GradBuffers(model)
    optimizer = ComposedOptimizer(
        model, optim.SGD, stages=[STAGES["AmplifySlow"][0](), fail_on_large], lr=1.0
    )
    give(model, [100])
    with pytest.raises(KeyError):
        optimizer.step()
    give(model, [1])
    optimizer.step()
    assert model[0].item() == 1 - 1.5


def test_stages_that_reach_the_update_read_nothing_on_the_host():
    model = nn.Linear(4, 4, device="meta", dtype=torch.bfloat16)
    stages = [*(make() for make, *_ in list(STAGES.values())[:4]), SkipNonFinite(), ClipNorm(1.0)]
    optimizer = ComposedOptimizer(model, stages=stages)
    model(model.bias.detach()).sum().backward()
    optimizer.step()  # a meta tensor raises when the host reads it
    assert optimizer.state[model.weight]["stage.AmplifySlow.0.average"].is_meta


def test_state_that_is_declared_wrongly_is_refused():
    stage = type("Careless", (), {"element_state": ["average"], "__call__": print})()
    with pytest.raises(GradkitError, match="element_state of Careless"):
        ComposedOptimizer(weights(1), stages=[stage])


def stepped(dtype, kind=optim.SGD, options=(), shapes=(2,), **members):
    """A model after one step on gradients of 1, with a stage that has these members."""
    model, stage = weights(*shapes, dtype=dtype), type("Stage", (), members)()
    optimizer = ComposedOptimizer(model, kind, stages=[stage], lr=1.0, **dict(options))
    give(model, [1] * len(model))
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_to_what_is_only_to_be_read_raises(dtype):
    def too_early(_, grads):
        (shard,) = grads.shards()
        shard.weight.add_(5)
        assert shard.parameter.tolist() == [1, 1]

    with pytest.raises(GradkitError, match="wrote to the weight of 0 before the update"):
        stepped(dtype, __call__=too_early)
    with pytest.raises(GradkitError, match="wrote to the old_weight of 0"):
        stepped(dtype, needs_old_weights=True, after_update=lambda _, shards: shards[0].old_weight.zero_())


def test_an_empty_shard_is_as_wide_as_any_other():
    def halfway_back(_, shards):
        for shard in shards:
            shard.weight.lerp_(shard.old_weight, 0.5)

    model, _ = stepped(torch.bfloat16, shapes=(2, 0), needs_old_weights=True, after_update=halfway_back)
    assert model[0].tolist() == [0.5, 0.5]


def test_state_is_assigned_in_any_way_that_a_dict_is():
    def count(_, shards):
        shards[0].state.update(count=shards[0].state["count"] + 1)

    model, optimizer = stepped(torch.float32, element_state={"count": torch.int64}, after_update=count)
    assert optimizer.state[model[0]]["stage.Stage.0.count"].tolist() == [1, 1]


def test_the_gradient_after_the_update_is_not_what_the_optimizer_left_in_it():
    seen, options = [], {"momentum": 0.9, "nesterov": True, "foreach": True}
    stepped(
        torch.float32, options=options, after_update=lambda _, shards: seen.extend(shards[0].grad.tolist())
    )
    assert seen == [1, 1]


def centred_under_fsdp():
    class CentreColumns:
        """Reduces over the cuts, as the manual says to where matrices cannot be whole."""

        def __call__(self, grads):
            for shard in grads.shards(every=True):
                total = shard.grad.sum(0)
                for cut in shard.layout.cuts:
                    dist.all_reduce(total, group=cut.group)
                shard.grad -= total / len(shard.parameter)

    torch.manual_seed(0)
    plain, slope = nn.Linear(2, 3, bias=False), torch.tensor([1.0, 2.0, 6.0])
    model = fully_shard(copy.deepcopy(plain), mesh=device_mesh(dp=2))
    stages = [CentreColumns(), STAGES["AmplifySlow"][0](), STAGES["CautiousDecay"][0]()]
    optimizer = ComposedOptimizer(model, optim.SGD, stages=stages, lr=0.1)
    (model(torch.ones(2)) * slope).sum().backward()
    optimizer.step()
    old, centred = plain.weight.detach(), (slope - 3)[:, None].expand(3, 2)
    assert_near(model.weight.full_tensor(), decay_cautiously(old - 0.1 * 1.5 * centred, old))
    assert_near(optimizer.consolidate_state_dict()["state"][0]["stage.AmplifySlow.0.average"], centred / 4)


def test_stages_reach_the_shards_of_fsdp(ranks):
    ranks(2, centred_under_fsdp)
