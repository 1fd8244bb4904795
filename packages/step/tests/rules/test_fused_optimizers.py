"""A user's rule, and torch's Adam and SGD under `compose`, get all that AdamW has."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from examples.own_rules import AdEMAMix, Lion
from gradkit.core import ArgumentError
from gradkit.kernels import use_backend
from gradkit.step import (
    ClipNorm,
    ComposedOptimizer,
    SkipNonFinite,
    compose,
    fused_optimizer,
    load_checkpoint,
    save_checkpoint,
)
from testing.buffers import batch, mlp, world_size
from testing.checkpoints import assert_identical, rank, whole
from testing.narrow import BF16, FP32, INT8
from testing.offload import streaming_on_the_cpu
from testing.resumable import Run, gradient
from testing.rules import Eager
from testing.steps import under_fsdp2

MIXED = {"lr": 0.05, "eps": 0.3, "betas": (0.8, 0.6, 0.9), "warmup": 3, "weight_decay": 0.1}


@fused_optimizer()
def Plain(weight, grad, *, lr=0.1):
    return weight - lr * grad


def every(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


BOTH = False, True
ADAMS = every(weight_decay=(0, 0.1), amsgrad=BOTH, maximize=BOTH, decoupled_weight_decay=BOTH)
ADAMS += [
    {"fused": True},
    {"foreach": True},
    {"lr": torch.tensor(0.1), "betas": tuple(torch.tensor([0.5, 0.75]))},
]
SGDS = every(momentum=(0, 0.9), dampening=(0, 0.3), weight_decay=(0, 0.1), maximize=BOTH)
SGDS += [{"momentum": 0.9, "nesterov": True}, {"fused": True}, {"lr": torch.tensor(0.125)}]
TORCHS = [partial(optim.Adam, **{"lr": 0.1, "eps": 0.1} | options) for options in ADAMS]
TORCHS += [partial(optim.SGD, **{"lr": 0.1} | options) for options in SGDS]


def weights_in(dtype):
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in [(9, 11), (70,), ()])


def train(model, optimizer, steps, skipped=(0, 3)):
    """The last weight starts late. Only gradkit's optimizers see the steps that they must skip."""
    for step in steps:
        if step in skipped and not isinstance(optimizer, ComposedOptimizer):
            continue
        used = list(model)[: 2 if step < 2 else 3]
        grads = [
            gradient(step, at, p.shape) * (math.nan if step in skipped else 1) for at, p in enumerate(used)
        ]
        sum((weight * grad).sum().abs() for weight, grad in zip(used, grads, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()


def composed(model, make, **options):
    return compose(model, make(model.parameters()), stages=[SkipNonFinite()], **options)


pytestmark = pytest.mark.filterwarnings("ignore:.*skip")


@pytest.mark.filterwarnings("ignore:This state dict has lost")  # torch's has no stages
@pytest.mark.parametrize("make", TORCHS, ids=lambda make: f"{make.func.__name__}{make.keywords}")
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_torchs_classes_give_torchs_results_and_state_dicts_both_ways(make, backend):
    model, twin = weights_in(FP32), weights_in(FP32)
    with use_backend(backend):
        ours, theirs = composed(model, make), make(twin.parameters())
        for steps in (range(5), range(5, 7)):
            train(model, ours, steps)
            train(twin, theirs, steps)
            saved, expected = copy.deepcopy([ours.state_dict(), theirs.state_dict()])
            torch.testing.assert_close(
                [*model, saved["state"]], [*twin, expected["state"]], rtol=2e-6, atol=1e-6
            )
            assert saved["param_groups"] == [{**expected["param_groups"][0], "gradkit_stages": None}]
            ours.load_state_dict(expected)
            theirs.load_state_dict(saved)
    assert all(rule.on_device for rule in ours.gradkit_engine.binding.rules)


@pytest.mark.parametrize("make", [TORCHS[12], partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)])
def test_fp64_weights_keep_their_digits(make):
    model, twin = weights_in(torch.float64), weights_in(torch.float64)
    with use_backend("reference"):
        train(model, composed(model, make), [1, 2, 4])
    train(twin, make(twin.parameters()), [1, 2, 4])
    torch.testing.assert_close(list(model), list(twin), rtol=1e-14, atol=1e-15)


def test_sgd_may_gain_and_lose_its_momentum():
    model, twin = weights_in(FP32), weights_in(FP32)
    make = partial(optim.SGD, lr=0.1, dampening=0.5)
    pairs = (model, composed(model, make)), (twin, make(twin.parameters()))
    for step, momentum in enumerate([0, 0, 0, 0.5, 0.5, 0, 0.9]):
        for own, optimizer in pairs:
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.load_state_dict(optimizer.state_dict())
            train(own, optimizer, [step])
    torch.testing.assert_close(list(model), list(twin))


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_a_script_may_reset_sgds_buffers_to_none_and_save(dampening, tmp_path):
    model, twin = weights_in(FP32), weights_in(FP32)
    make = partial(optim.SGD, lr=0.1, momentum=0.9, dampening=dampening)
    for own, optimizer in ((twin, make(twin.parameters())), (model, composed(model, make))):
        train(own, optimizer, range(3))
        optimizer.state[own[0]]["momentum_buffer"] = None
        train(own, optimizer, range(3, 5))
        optimizer.state[own[1]]["momentum_buffer"] = None
        save_checkpoint(tmp_path, own, optimizer)
        load_checkpoint(tmp_path, own, optimizer)
        optimizer.state[own[2]]["momentum_buffer"] = None
        optimizer.load_state_dict(optimizer.state_dict())
        train(own, optimizer, [5])
    torch.testing.assert_close(list(model), list(twin))


def test_sgd_stays_torchs_beside_a_sparse_table_and_says_so():
    table = nn.Embedding(5, 2, sparse=True)
    with pytest.raises(
        ArgumentError, match=r"not fused, since the model has a sparse table.*Drop moment_dtype"
    ):
        compose(table, optim.SGD(table.parameters()), moment_dtype=INT8)


class NoWaits(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "the host has read a value"
        return func(*args, **(kwargs or {}))


FUSED = {
    "AdEMAMix": partial(AdEMAMix, **MIXED),
    "no state": Plain,
    "Adam": partial(optim.Adam, lr=0.05, eps=0.3, weight_decay=0.1, amsgrad=True),
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.5),
}
ORACLES = FUSED | {
    "AdEMAMix": partial(Eager, fused=AdEMAMix, **MIXED),
    "no state": partial(Eager, fused=Plain),
}


@pytest.mark.parametrize("name", FUSED)
def test_the_factor_and_the_skip_make_no_wait_and_no_pass(name):
    model = weights_in(FP32)
    optimizer = compose(model, FUSED[name](model.parameters()), stages=[SkipNonFinite(), ClipNorm(0.1)])
    train(model, optimizer, [1, 2])
    sum(weight.sum() for weight in model).backward()
    stored = [weight.main_grad for weight in model]
    with NoWaits():
        optimizer.step()
    assert all(grad.eq(1).all() for grad in stored)


def on_every_path():
    for (name, make), path in itertools.product(FUSED.items(), (0, 1, 2, "fsdp")):
        twin, model = mlp().double(), under_fsdp2(mlp()) if path == "fsdp" else mlp()
        ours = compose(
            model, make(model.parameters()), zero_stage=path in (1, 2) and path, stages=[ClipNorm(0.5)]
        )
        oracle = ORACLES[name](twin.parameters())
        for step in range(4):
            model(batch(rank() + 2 * step)).square().sum().backward()
            for other in range(world_size()):
                (twin(batch(other + 2 * step).double()).square().sum() / world_size()).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            for optimizer in (ours, oracle):
                optimizer.step()
                optimizer.zero_grad()
        found = [whole(weight).double() for weight in model.parameters()]
        torch.testing.assert_close(found, list(twin.parameters()), rtol=0, atol=2e-6)


def test_every_path_follows_one_process_in_fp64(ranks):
    ranks(2, on_every_path)


def run_of(path, seed=0, **formats):
    def optimizer(net):
        first, rest = list(net)[:3], list(net)[3:]
        groups = [{"params": first, **MIXED}, {"params": rest, "optimizer_class": Lion, "lr": 2**-8}]
        return ComposedOptimizer(groups, AdEMAMix, stages=[SkipNonFinite()], **formats)

    return Run(path, seed, optimizer=optimizer)


def saving(folder, path, formats):
    run = run_of(path, **formats).train(range(4))
    save_checkpoint(folder, run.net, run.optimizer)
    return run.train(range(4, 6)).outcome()


def resuming(folder, path, formats):
    run = run_of(path, seed=1, **formats)
    load_checkpoint(folder, run.net, run.optimizer)
    return run.train(range(4, 6)).outcome()


@pytest.mark.parametrize("formats", [{}, {"master_dtype": INT8, "moment_dtype": INT8}], ids=["fp32", "int8"])
def test_a_checkpoint_resumes_bit_for_bit_on_other_shards(ranks, tmp_path, formats):
    expected, _ = ranks(2, saving, tmp_path, "zero-1, small buckets", formats)
    assert_identical(resuming(tmp_path, "all-reduce", formats), expected)
    assert_identical(ranks(2, resuming, tmp_path, "tensors", formats)[1], expected)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    ("dtype", "formats"),
    [(FP32, {}), (BF16, {"master_dtype": None, "moment_dtype": INT8})],
    ids=["fp32", "lean"],
)
def test_offloaded_state_has_the_same_bits(name, dtype, formats):
    def outcome(offloads):
        model = weights_in(dtype)
        model[0] = torch.randn(67, 75, dtype=dtype)  # more than a slot holds
        optimizer = composed(model, FUSED[name], offload_state=offloads, **formats)
        train(model, optimizer, range(5))
        return [list(model), optimizer.consolidate_state_dict()["state"]]

    with streaming_on_the_cpu(), use_backend("reference"):
        assert_identical(outcome(True), outcome(False))


def test_another_rules_state_is_refused():
    model = weights_in(FP32)
    theirs = optim.Adam(model.parameters())
    train(model, theirs, [1])
    for optimizer in (Lion(model.parameters()), Plain(model.parameters()), composed(model, optim.SGD)):
        with pytest.raises(ArgumentError, match=r"is not (Lion|Plain|SGD)'s"):
            optimizer.load_state_dict(theirs.state_dict())
    lacking_count = {"state": {0: dict.fromkeys(["fast", "slow", "variance"], torch.ones(9, 11))}}
    with pytest.raises(ArgumentError, match="is not AdEMAMix's"):
        (mixed := AdEMAMix(model.parameters())).load_state_dict(mixed.state_dict() | lacking_count)


def test_8_bit_state_follows_a_change_of_squares():
    weight = torch.ones(70)
    weight.grad = torch.linspace(1, 2, 70)
    old, new = (
        fused_optimizer(["m"], squares)(lambda w, g, m: (w, g - 2 * m))([weight], moment_dtype=INT8)
        for squares in (["m"], [])
    )
    old.step()
    new.load_state_dict(old.state_dict())
    new.step()
    torch.testing.assert_close(new.state_dict()["state"][0]["m"].float(), -weight.grad, rtol=0.1, atol=0)
