"""Someone else's optimizer keeps its instance, and under ZeRO is right or refused."""

import copy
import random
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradkit.core import ArgumentError, StateError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, FusedAdamW, WeightEMA, compose, load_checkpoint, save_checkpoint
from testing.buffers import assert_near, give, weights
from testing.checkpoints import rank, reloaded


class Descent(optim.Optimizer):
    """Moves each weight by `lr * move(p)`."""

    def __init__(self, params, lr=1.0, gain=1.0):
        super().__init__(params, {"lr": lr})
        self.gain, self.calls = gain, 0

    def used(self):
        return [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]

    def move(self, p):
        return self.gain * p.grad

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for p, group in self.used():
            p.sub_(group["lr"] * self.move(p))


class Normalised(Descent):
    def move(self, p):
        return p.grad / torch.stack([q.grad.norm() for q, _ in self.used()]).norm()


class ByCount(Descent):
    def move(self, p):
        return self.calls


class Optimistic(Descent):
    def move(self, p):
        last, self.state[p]["last"] = self.state[p].get("last", 0), p.grad
        assert list(self.state[p]) == ["last"]
        return 2 * p.grad - last


def zeros(*shapes, dtype=torch.float32):
    model = weights(*shapes, dtype=dtype)
    for parameter in model:
        nn.init.zeros_(parameter)
    return model


def own_groups(model):
    return [{"params": [parameter]} for parameter in model]


def train(model, optimizer, *steps):
    for gradients in steps:
        give(model, gradients)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten()[:1] for parameter in model]).tolist()


def set_ups(kind, *shapes, zero_stages=(0, 1, 2), **options):
    """A model with an instance that `compose` took over, and with one that was built for it."""
    for zero_stage in zero_stages:
        for dtype in (torch.float32, torch.bfloat16):
            model = zeros(*shapes, dtype=dtype)
            yield model, compose(model, kind(own_groups(model), **options), zero_stage=zero_stage)
            model = zeros(*shapes, dtype=dtype)
            GradBuffers(model, **{"shard": "dp", "split": "tensors"} if zero_stage else {})
            yield model, ComposedOptimizer(own_groups(model), kind, **options)


def keeps_what_it_knows():
    for model, optimizer in set_ups(Normalised, 1, 1, zero_stages=[0]):
        assert train(model, optimizer, [3.0, 4.0]) == pytest.approx([-0.6, -0.8], abs=2e-3)
    for model, optimizer in set_ups(ByCount, 1, 1):
        assert train(model, optimizer, *[[1.0, None]] * 3, [1.0, 1.0]) == [-10, -4]
        assert optimizer.calls == 4
    for model, optimizer in set_ups(Optimistic, 1):
        assert train(model, optimizer, [1.0], [10.0]) == [-21]
    for model, optimizer in set_ups(Descent, 1, 1, gain=2.0):
        assert train(model, optimizer, [1.0, 2.0]) == [-2, -4]
        optimizer.gain = 3.0
        assert train(model, optimizer, [1.0, 2.0]) == [-5, -10]


def test_statistics_counts_kept_gradients_and_settings_are_right(ranks):
    ranks(2, keeps_what_it_knows)


class WithOwnMethods(Descent):
    def step(self, closure=None, gain=1.0):
        self.gain = gain
        super().step()
        return self.calls

    def zero_grad(self, set_to_none=False):
        super().zero_grad(set_to_none)
        self.param_groups[0]["lr"] /= 2


def runs_its_own_methods():
    for zero_stage in range(3):
        model = zeros(1)
        old = WithOwnMethods(model.parameters())
        optimizer = compose(model, old, zero_stage=zero_stage)
        assert train(model, optimizer, [4.0], [4.0]) == [-6]
        assert model[0].grad == 0
        old.zero_grad(set_to_none=True)
        assert model[0].grad is None
        give(model, [8.0])
        if zero_stage:
            with pytest.raises(ArgumentError, match=r"got gain.*zero_stage=0"):
                optimizer.step(gain=3.0)
        assert optimizer.step(**{} if zero_stage else {"gain": 3.0}) == 3
        assert model[0] == (-7 if zero_stage else -9)


def test_its_own_zero_grad_runs_and_its_step_gets_keywords_and_returns_its_result(ranks):
    ranks(2, runs_its_own_methods)


def test_a_wrapper_may_show_the_state_of_its_inner_optimizer_as_a_property():
    class Wrapper(optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.defaults = inner, inner.defaults

        state = property(lambda self: self.inner.state)
        param_groups = property(lambda self: self.inner.param_groups)

        def step(self, closure=None):
            self.inner.step()

        def zero_grad(self):
            self.inner.zero_grad()

    model = zeros(1, dtype=torch.bfloat16)
    optimizer = compose(model, Wrapper(optim.SGD(model.parameters(), 1.0, momentum=0.5)))
    assert train(model, optimizer, [4.0], [4.0]) == [-10]


class Favouring(Descent):
    def __init__(self, params):
        super().__init__(params)
        first, second = (group["params"][0] for group in self.param_groups)
        self.factors, self.by_id = {first: 2, second: 1}, {id(first): 1, id(second): 3}

    def move(self, p):
        return p.grad * self.factors[p] * self.by_id[id(p)]


def knows_its_parameters():
    for zero_stage in range(3):
        for dtype in (torch.float32, torch.bfloat16):
            model = zeros(3, 3, dtype=dtype)
            optimizer = compose(model, Favouring(own_groups(model)), zero_stage=zero_stage)
            get_optimizer_state_dict(model, optimizer)
            assert train(model, optimizer, [1.0, 1.0], [1.0, 1.0]) == [-4, -6]
            assert all(p.dtype == dtype and p.shape == (3,) for p in model)


def test_attributes_may_be_keyed_by_the_parameters(ranks):
    ranks(2, knows_its_parameters)


@pytest.mark.parametrize("buffered", [False, True])
def test_they_may_be_so_keyed_under_autocast_and_the_compiler(buffered):
    model = nn.Linear(1, 1, dtype=torch.bfloat16)
    model.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})
    groups, forward = own_groups(model.parameters()), torch.compile(model, backend="aot_eager")
    optimizer = compose(model, Favouring(groups)) if buffered else ComposedOptimizer(groups, favouring)
    with torch.autocast("cpu"):
        for run in (model, forward, forward):
            run(torch.ones(1)).backward()
            optimizer.step()
    assert [parameter.item() for parameter in model.parameters()] == [-6, -9]


def favouring(params):
    return (Favouring if len(params) == 2 else Descent)(params)  # it is first shown one group


def under_a_kept_ddp():
    for buffered in (True, False):
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
        nn.init.zeros_(model.module.weight)
        old = Descent(model.parameters())
        optimizer = compose(model, old) if buffered else ComposedOptimizer(model.parameters(), Descent)
        for step in range(5):
            if buffered and step == 3:
                optimizer.buffers.close()
            model(torch.full((1,), 2.0 * rank(), dtype=torch.bfloat16)).backward()
            optimizer.step()
        assert model.module.weight.item() == -5


def test_masters_leave_ddps_hooks_working(ranks):
    ranks(2, under_a_kept_ddp)


class Clipping(Descent):
    def move(self, p):
        return p.grad / (torch.stack([q.grad.norm() for q, _ in self.used()]).norm() / 100).clamp(min=1)


class Noisy(Descent):
    def move(self, p):
        return p.grad + torch.randn_like(p) + random.random()


class Careful(Descent):
    def move(self, p):
        return p.grad if all(q.grad.isfinite().all() for q, _ in self.used()) else 0


class Talking(Descent):
    def move(self, p):
        dist.all_reduce(p.grad)
        return p.grad


class Locked(Descent):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.lock = threading.Lock()


class Slow(optim.Optimizer):
    """Holds another optimizer, as Lookahead does."""

    def __init__(self, params, lr):
        self.inner = optim.SGD(params, lr, momentum=0.5)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.param_groups = self.inner.param_groups


def is_refused_under_zero():
    reasons = {Normalised: "differed", Clipping: "differed", Noisy: "differed", Talking: "collectives"}
    for kind, reason in (reasons | {Careful: "beside a NaN", Locked: "failed", Slow: "inside it"}).items():
        model, hooked = zeros(1, 1), []
        old = kind(model.parameters(), lr=0.0)  # as at the start of a warm-up
        old.register_step_pre_hook(lambda *_, hooked=hooked: hooked.append(1))
        before = torch.get_rng_state(), random.getstate(), dict(vars(old)), dict(old.param_groups[0])
        with pytest.raises(ArgumentError, match=f"{reason}.*zero_stage=0"):
            compose(model, old, zero_stage=1)
        assert torch.equal(torch.get_rng_state(), before[0])
        assert (random.getstate(), vars(old), old.param_groups[0], hooked) == (*before[1:], [])
        train(model, old, [3.0, 4.0])

    model = zeros(1, 1)
    old = Locked(model.parameters(), 1.0)
    old.separable = True
    assert train(model, compose(model, old, zero_stage=1), [3.0, 4.0]) == [-3, -4]

    GradBuffers(model := zeros(1, 1), shard="dp", split="tensors")
    optimizer = ComposedOptimizer([model[0]], Normalised)  # one tensor has nobody to depend on
    with pytest.raises(ArgumentError, match="differed"):
        optimizer.add_param_group({"params": [model[1]]})
    assert len(optimizer.param_groups) == 1


def test_what_zero_would_change_is_refused_and_left_as_it_was(ranks):
    ranks(2, is_refused_under_zero)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, Descent])
def test_a_group_is_added_through_the_optimizer_that_a_scheduler_holds(kind):
    def run(composes):
        model = zeros(1, 1)
        old = kind([model[0]], lr=0.5)
        scheduler = optim.lr_scheduler.ExponentialLR(old, 0.5)
        optimizer = compose(model, old) if composes else old
        train(model, optimizer, [1.0, None])
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.optimizer.add_param_group({"params": [model[1]]})
        scheduler.step()
        assert old.param_groups is optimizer.param_groups
        assert old.state is optimizer.state
        return train(model, optimizer, [1.0, 2.0])

    assert run(composes=True) == pytest.approx(run(composes=False))


def test_groups_share_an_instance_unless_a_constructor_argument_differs():
    model = zeros(1, 1, 1)
    groups = [{"params": [model[0]], "lr": 2.0}, {"params": [model[1]], "gain": 5.0}]
    optimizer = ComposedOptimizer(groups, Normalised)
    optimizer.add_param_group({"params": [model[2]]})
    assert train(model, optimizer, [3.0, 7.0, 4.0]) == pytest.approx([-1.2, -1, -0.8])


def hooks_and_methods():
    for kind in (optim.AdamW, optim.SGD, Descent):
        model, seen = zeros(200, 200, dtype=torch.bfloat16), []

        def hook(stepped, *_, seen=seen):
            first = stepped.param_groups[0]["params"][0]
            seen.append((stepped, first.dtype, first.sum().item()))

        old = kind(model.parameters(), lr=1.0)
        old.register_step_pre_hook(hook)
        optimizer = compose(model, old, zero_stage=1, bucket_bytes=1)
        old.register_step_post_hook(hook)
        with register_optimizer_step_post_hook(hook):
            train(model, optimizer, [1.0, 1.0])
        assert seen == [
            (old, torch.bfloat16, 0),
            *((each, torch.bfloat16, -200) for each in (old, optimizer)),
        ]
        with pytest.raises(StateError, match="compose"):
            old.step()
    for each in (old, optimizer):
        with pytest.raises(StateError, match="Under ZeRO"):
            each.used()
    model = zeros(1)
    optimizer = compose(model, Descent(model.parameters()))
    assert optimizer.used() == []


def test_hooks_run_once_on_whole_weights_and_own_methods_need_the_whole_state(ranks):
    ranks(2, hooks_and_methods)


def test_it_sees_neither_masters_nor_the_state_of_stages():
    model = zeros(1, dtype=torch.bfloat16)
    optimizer = compose(model, Optimistic(model.parameters()), stages=[WeightEMA(0.5)])
    assert train(model, optimizer, [1.0], [10.0]) == [-21]
    assert len(optimizer.state[model[0]]) == 3


class Eager(Descent):
    """Makes its state in its constructor."""

    def __init__(self, params):
        super().__init__(params)
        for p in (p for group in self.param_groups for p in group["params"]):
            self.state[p] = {"step": 0, "sum": torch.ones_like(p)}

    def move(self, p):
        self.state[p]["step"] += 1
        return self.state[p]["sum"].add_(p.grad)


def starts_with_state():
    for model, optimizer in set_ups(Eager, 20, 3):
        optimizer.load_state_dict(optimizer.consolidate_state_dict())
        assert train(model, optimizer, [1.0, 2.0], [1.0, 2.0]) == [-5, -8]


def test_state_that_a_constructor_made_is_kept(ranks):
    ranks(2, starts_with_state)


class SavesItsCount(ByCount):
    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]
        super().load_state_dict(saved)


@pytest.mark.parametrize("route", ["state_dict", "plain", "checkpoint", "torch", "flat"])
@pytest.mark.parametrize(("kind", "expected"), [(SavesItsCount, -10), (Slow, -6.125)])
def test_what_its_own_state_dict_holds_is_resumed(kind, expected, route, tmp_path):
    saving = kind((model := zeros(1)).parameters(), lr=1.0)
    saving = saving if route == "plain" else compose(model, saving)
    train(model, saving, [1.0], [1.0])
    loading = compose(other := zeros(1), kind(other.parameters(), lr=1.0))
    other.load_state_dict(model.state_dict())
    if route == "checkpoint":
        save_checkpoint(tmp_path, model, saving)
        load_checkpoint(tmp_path, other, loading)
    elif route in ("torch", "flat"):
        options = StateDictOptions(flatten_optimizer_state_dict=route == "flat")
        saved = get_optimizer_state_dict(model, saving, options=options)
        set_optimizer_state_dict(other, loading, copy.deepcopy(saved), options=options)
    else:
        loading.load_state_dict(reloaded(saving.state_dict()))
    assert train(other, loading, [1.0], [1.0]) == [expected]


def test_a_subclass_of_fused_adamw_runs_on_buffers():
    class Own(FusedAdamW):
        pass

    model = zeros(1)
    assert_near(torch.tensor(train(model, compose(model, Own(model.parameters(), lr=1.0)), [2.0])), [-1])


@pytest.mark.parametrize("name", ["init_optim_state", "_init_optim_state"])
def test_a_function_of_any_name_steps(name):
    optimizer = compose(model := zeros(1), optim.SGD(model.parameters(), lr=1.0))
    exec(f"def {name}(): give(model, [1.0]); optimizer.step()\n{name}()", {"give": give, **locals()})
    assert model[0].item() == -1


@pytest.mark.parametrize("buffered", [False, True])
def test_a_first_step_at_a_rate_of_zero_counts(buffered):
    model = zeros(1)
    optimizer = compose(model, optim.AdamW(model, lr=0.0)) if buffered else ComposedOptimizer(model, lr=0.0)
    give(model, [1.0])
    optimizer.step(closure=None)
    assert optimizer.state[model[0]]["step"] == 1


def test_a_step_on_zeros_that_no_zero_grad_follows_does_not_swallow_the_scripts():
    optimizer = compose(model := zeros(1), optim.SGD(model.parameters(), lr=0.0))
    model[0].grad = torch.zeros(1)  # as torchtitan does
    optimizer.step(closure=None)
    model[0].grad, optimizer.param_groups[0]["lr"] = None, 1.0
    give(model, [100.0])
    optimizer.zero_grad()
    assert train(model, optimizer, [1.0]) == [-1]
