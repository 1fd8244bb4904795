"""`compose` against one fp64 process on the whole batch."""

import contextlib
import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, LinearLR, OneCycleLR

from gradkit.core import ArgumentError, GradkitError, StateError
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite, compose
from testing.buffers import assert_near, batch, mesh_of, mlp, world_size
from testing.checkpoints import assert_identical, rank, whole
from testing.collectives import over_sockets, record_collectives
from testing.layouts import device_mesh
from testing.marks import slow_except

MAX_NORM, STEPS = 2.0, 5


def groups_of(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "lr": 0.02, "weight_decay": 0.0}]


OPTIMIZERS = {  # with a usual eps, Adam hardly notices a gradient of the wrong scale
    "adamw": lambda model: torch.optim.AdamW(groups_of(model), lr=0.05, eps=0.3, weight_decay=0.2),
    "amsgrad": lambda model: torch.optim.AdamW(groups_of(model), lr=0.05, eps=0.3, amsgrad=True),
    "sgd": lambda model: torch.optim.SGD(groups_of(model), lr=0.05, momentum=0.8, nesterov=True),
    "adafactor": lambda model: torch.optim.Adafactor(groups_of(model), lr=0.05, eps=(1e-7, 1e-3)),
}


def halving(optimizer):
    return LambdaLR(optimizer, lambda step: 0.5**step)


def one_cycle(optimizer):
    return OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1, pct_start=0.5)


def sharded(model):
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=device_mesh(dp=world_size()))
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "ddp-views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "ddp-unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp2": sharded,
}


def loss_of(model, step, microbatch, of_rank, dtype=torch.float32):
    return model(batch(step, microbatch, of_rank, dtype=dtype)).square().sum() / 2


def moves_of(model):
    pairs = zip(model.parameters(), mlp().parameters(), strict=True)
    return torch.cat([(whole(p) - start).flatten() for p, start in pairs]).detach()


def in_one_process(kind="adamw", schedule=halving):
    model = mlp(torch.float64)
    optimizer = OPTIMIZERS[kind](model)
    scheduler = schedule(optimizer)
    for step in range(STEPS):
        for microbatch, of_rank in itertools.product(range(2), range(world_size())):
            (loss_of(model, step, microbatch, of_rank, torch.float64) / world_size()).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return moves_of(model)


def train(model, optimizer, scheduler, steps, no_sync=None):
    for step in steps:
        with (no_sync or getattr(optimizer, "no_sync", contextlib.nullcontext))():
            loss_of(model, step, 0, rank()).backward()
        loss_of(model, step, 1, rank()).backward()
        if not isinstance(optimizer, ComposedOptimizer):
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def composed_run(wrapper, kind="adamw", *, after=0, schedule=halving, schedules_first=True, **options):
    """torch takes the first `after` steps."""
    model = WRAPPERS[wrapper](mlp())
    optimizer = OPTIMIZERS[kind](model)
    scheduler = schedule(optimizer) if schedules_first else None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(lr_scheduler|optimizer.step)")
        train(model, optimizer, scheduler, range(after))
        optimizer = compose(model, optimizer, stages=[SkipNonFinite(), ClipNorm(MAX_NORM)], **options)
        train(model, optimizer, scheduler or schedule(optimizer), range(after, STEPS))
    return moves_of(model)


@pytest.mark.parametrize("kind", slow_except(OPTIMIZERS, "adamw", "sgd"))
@pytest.mark.parametrize("after", [0, 2])
def test_one_process_goes_on_where_torch_stopped(kind, after):
    assert_near(composed_run("plain", kind, after=after, zero_stage=after), in_one_process(kind), 2e-5)


@pytest.mark.parametrize("schedules_first", [False, True])
@pytest.mark.parametrize("kind", slow_except(["adamw", "sgd"], "adamw"))
def test_a_scheduler_that_cycles_momentum_works_built_before_or_after(kind, schedules_first):
    moves = composed_run("plain", kind, schedule=one_cycle, schedules_first=schedules_first)
    assert_near(moves, in_one_process(kind, one_cycle), 2e-5)


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_rate_that_is_a_tensor_keeps_its_value_and_stays_the_users(kind, after):
    model, rates = mlp(), []
    optimizer = kind(model.parameters(), lr=torch.tensor(0.5))
    scheduler, rate = LinearLR(optimizer, 0.2, total_iters=4), optimizer.param_groups[0]["lr"]
    for step in range(STEPS):
        optimizer = compose(model, optimizer) if step == after else optimizer
        rates.append(float(optimizer.param_groups[0]["lr"]))
        train(model, optimizer, scheduler, [step])
    assert rates == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5])
    assert optimizer.param_groups[0]["lr"] is rate


def every_wrapper():
    expected = {kind: in_one_process(kind) for kind in OPTIMIZERS}
    kinds = itertools.cycle(OPTIMIZERS)
    for wrapper, zero_stage in itertools.product(["plain", "ddp", "ddp-views", "ddp-unused"], range(3)):
        for after in (0,) if wrapper == "plain" else (0, 2):
            moves = composed_run(wrapper, kind := next(kinds), after=after, zero_stage=zero_stage)
            assert_near(moves, expected[kind], 2e-5, (wrapper, kind, zero_stage, after))
    for kind, after in itertools.product(["adamw", "sgd"], (0, 2)):
        assert_near(composed_run("fsdp2", kind, after=after), expected[kind], 2e-5, (kind, after))
    assert_near(composed_run("ddp", zero_stage=1, wire=torch.bfloat16), expected["adamw"], 2e-2)


@pytest.mark.parametrize("size", slow_except([2, 3], 2))
def test_plain_ddp_and_fsdp2_models_follow_one_process(ranks, size):
    ranks(size, every_wrapper)


def on_two_axes():
    mesh = mesh_of(outer=2, dp=2)
    assert_near(composed_run("plain", mesh=mesh, zero_stage=1, replicate="outer"), in_one_process(), 2e-5)
    assert_near(composed_run("ddp", mesh=mesh, replicate=("outer", "dp")), in_one_process(), 2e-5)
    with pytest.raises(ArgumentError, match="Name them with shard= and replicate="):
        composed_run("plain", mesh=mesh, zero_stage=1)


def test_a_mesh_with_two_data_axes_needs_them_named(ranks):
    ranks(4, on_two_axes)


def sends_once_a_step():
    for wrapper in ("plain", "ddp", "fsdp2"):
        model = WRAPPERS[wrapper](mlp())
        with over_sockets():
            optimizer = compose(model, OPTIMIZERS["adamw"](model))
        train(model, optimizer, halving(optimizer), range(2))  # DDP rebuilds its buckets
        with record_collectives() as calls, optimizer.no_sync():
            loss_of(model, 0, 0, rank()).backward()
        assert set(calls.names) <= ({"all_gather"} if wrapper == "fsdp2" else set()), (wrapper, calls)


def test_no_sync_sends_no_gradient(ranks):
    ranks(2, sends_once_a_step)


def keeps_ddps_no_sync_and_gives_it_back():
    model = DistributedDataParallel(mlp())
    optimizer = compose(model, OPTIMIZERS["adamw"](model), stages=[ClipNorm(MAX_NORM)])
    scheduler = halving(optimizer)
    train(model, optimizer, scheduler, range(2), model.no_sync)
    optimizer.buffers.close()

    loss_of(model, 0, 0, rank()).backward()
    alone = copy.deepcopy(model.module)
    alone.zero_grad()
    sum(loss_of(alone, 0, 0, of_rank) / 2 for of_rank in range(2)).backward()
    assert_near(model.module[0].weight.grad, alone[0].weight.grad)
    model.zero_grad()

    assert compose(model, optimizer, zero_stage=1) is optimizer
    train(model, optimizer, scheduler, range(2, STEPS))
    assert_near(moves_of(model), in_one_process(), 2e-5)


def test_ddp_reduces_again_once_the_buffers_close_and_can_be_composed_anew(ranks):
    ranks(2, keeps_ddps_no_sync_and_gives_it_back)


def starts_from_the_first_rank_as_ddp_does():
    torch.manual_seed(rank())
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    optimizer = compose(model, torch.optim.SGD(model.parameters(), lr=0.1), zero_stage=1)
    for step in range(2):
        loss_of(model, step, 0, rank()).backward()
        optimizer.step()
    return model.eval()(batch(0)).detach(), model.state_dict()


def test_a_plain_model_gets_equal_weights_and_module_buffers(ranks):
    assert_identical(*ranks(2, starts_from_the_first_rank_as_ddp_does))


def test_the_old_optimizer_sets_the_rate_and_saves_but_does_not_step():
    model = mlp()
    old = OPTIMIZERS["adamw"](model)
    optimizer = compose(model, old)
    train(model, optimizer, halving(old), range(1))
    old.load_state_dict(old.state_dict())
    for group in old.param_groups:
        group["lr"] = 0.0
    before = copy.deepcopy(model.state_dict())
    loss_of(model, 0, 0, 0).backward()
    with pytest.raises(StateError, match="compose"):
        old.step()
    optimizer.step()
    assert_identical(model.state_dict(), before)
    assert old.state_dict()["state"][0]["step"] == 2


def test_narrow_state_is_narrow_and_keeps_the_moments_that_it_was_given():
    model = mlp(torch.bfloat16)
    old = torch.optim.AdamW(model.parameters())
    loss_of(model, 0, 0, 0, torch.bfloat16).backward()
    old.step()
    old.zero_grad()
    moment = old.state[model[0].weight]["exp_avg"].clone()
    optimizer = compose(model, old, master_dtype=torch.int16, moment_dtype=torch.bfloat16)
    assert_identical(optimizer.state[model[0].weight]["exp_avg"], moment)
    loss_of(model, 1, 0, 0, torch.bfloat16).backward()
    optimizer.step()
    dtypes = {value.dtype for value in optimizer.state[model[0].weight].values() if value.dim()}
    assert dtypes == {torch.int16, torch.bfloat16}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (OPTIMIZERS["adamw"], {"zero_stage": 3}, "zero_stage must be"),
        (OPTIMIZERS["adamw"], {"lr": 0.1}, "no option 'lr'"),
        (OPTIMIZERS["adamw"], {"shard": "dp"}, "needs zero_stage"),
        (OPTIMIZERS["adamw"], {"stages": [ClipNorm]}, "not a stage"),
        (OPTIMIZERS["adamw"], {"wire": "bf16"}, "wire"),
        (
            lambda model: torch.optim.RMSprop(model.parameters()),
            {"moment_dtype": torch.int8},
            "has no moment_dtype",
        ),
        (lambda _: OPTIMIZERS["sgd"](mlp()), {}, "not those of this model"),
    ],
)
def test_a_refusal_leaves_the_model_and_its_optimizer_working(build, options, message):
    model = mlp()
    optimizer = build(model)
    with pytest.raises(GradkitError, match=message):
        compose(model, optimizer, **options)
    loss_of(model, 0, 0, 0).backward()
    assert model[0].weight.grad is not None
    optimizer.step()


def test_swapped_arguments_are_named():
    model = mlp()
    with pytest.raises(ArgumentError, match=r"a module and then its torch\.optim\.Optimizer"):
        compose(OPTIMIZERS["sgd"](model), model)


def refuses_wrappers():
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ArgumentError, match="allreduce_hook"):
        compose(model, OPTIMIZERS["sgd"](model))
    early = OPTIMIZERS["sgd"](model := mlp())
    with pytest.raises(ArgumentError, match="after anything that replaces them"):
        compose(sharded(model), early)
    with pytest.raises(ArgumentError, match="no buffers to take zero_stage"):
        compose(model, OPTIMIZERS["sgd"](model), zero_stage=1)

    own = [dist.new_group([each]) for each in range(2)][rank()]
    model = DistributedDataParallel(mlp(), process_group=own)
    optimizer = compose(model, torch.optim.SGD(model.parameters(), lr=1.0))
    loss_of(model, 0, 0, rank()).backward()
    optimizer.step()
    loss_of(alone := mlp(), 0, 0, rank()).backward()
    assert_near(moves_of(model), -torch.cat([p.grad.flatten() for p in alone.parameters()]), 2e-5)


def test_wrappers_that_cannot_work_are_refused_and_ddps_own_group_is_kept(ranks):
    ranks(2, refuses_wrappers)


@pytest.mark.parametrize(
    ("kind", "master_dtype"),
    [(torch.optim.AdamW, torch.float32), (torch.optim.AdamW, torch.int8), (torch.optim.SGD, torch.float32)],
)
def test_a_load_before_compose_that_has_rounded_the_masters_is_refused(kind, master_dtype):
    model = nn.Linear(4, 4, dtype=torch.bfloat16)
    trained = compose(model, kind(model.parameters(), lr=1e-3), master_dtype=master_dtype)
    model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
    trained.step()
    saved, resumed = copy.deepcopy(trained.state_dict()), copy.deepcopy(model)
    early = kind(resumed.parameters())
    early.load_state_dict(copy.deepcopy(saved))
    with pytest.raises(ArgumentError, match=r"Call compose\(\) first"):
        compose(resumed, early, master_dtype=master_dtype)
    optimizer = compose(resumed, kind(resumed.parameters()), master_dtype=master_dtype)
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["state"], trained.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_compact_sums_reach_the_buffers(dtype):
    """2049 is the first whole number that fp16 cannot hold."""
    for compact_sums, expected in ((False, 2049), (True, 2048)):
        model = nn.ParameterList([torch.zeros(64, dtype=dtype)])
        optimizer = compose(model, torch.optim.AdamW(model.parameters()), compact_sums=compact_sums)
        for part in (2048, 1):
            (model[0] * part).sum().backward()
        optimizer.step()
        assert optimizer.report["grad_norm"] == 8 * expected


def refuses_compact_sums_under_fsdp():
    model = fully_shard(nn.Linear(2, 2), mesh=device_mesh(dp=2))
    adamw = torch.optim.AdamW(model.parameters())
    with pytest.raises(ArgumentError, match="no buffers to take compact_sums"):
        compose(model, adamw, compact_sums=True)
    assert compose(model, adamw, compact_sums=False, offload_state=True).buffers is None


def test_compact_sums_are_refused_under_fsdp(ranks):
    ranks(2, refuses_compact_sums_under_fsdp)
