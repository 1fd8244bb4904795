"""The code that GPUs run, on the simulated device, with its real streams, lanes, links and staging."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from gradkit import comm_hooks, kernels
from gradkit.clip import clip_grad_norm_
from gradkit.core import Transport
from gradkit.core.transport import lanes, memory
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, LossScale, SkipNonFinite, TokenMean, WeightEMA
from testing.buffers import assert_near, batch, every_path, give, mlp, weights, world_size
from testing.checkpoints import assert_identical, rank
from testing.collectives import in_two_hops
from testing.device import DeviceFault, simulated_device
from testing.layouts import device_mesh
from testing.resumable import NARROW_SHAPES, gradient, narrow_run

WIRES = {None: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.int8: 5e-2}
ADAMW = {"lr": 0.05, "eps": 0.3}  # with a usual eps, Adam hardly notices a gradient of the wrong scale
LIMIT, STEPS = 2.0, 3


def loss_of(model, step, microbatch, of_rank, dtype=torch.float32):
    return model(batch(step, microbatch, of_rank, dtype=dtype)).square().sum()


def moves_in_one_process():
    model, ranks = mlp(torch.float64), world_size()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(STEPS):
        for microbatch, of_rank in itertools.product(range(2), range(ranks)):
            (loss_of(model, step, microbatch, of_rank, torch.float64) / (2 * ranks)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    return moves_of(model.parameters())


def moves_of(parameters):
    return torch.cat(
        [(p - start).flatten() for p, start in zip(parameters, mlp().parameters(), strict=True)]
    ).detach()


def buffered_steps(device, **options):
    """The first step may wait for the device."""
    model, scale, tokens = mlp(), LossScale(4.0), TokenMean()
    buffers = GradBuffers(model, bucket_bytes=256, **options)
    optimizer = ComposedOptimizer(model, stages=[scale, tokens, SkipNonFinite(), ClipNorm(LIMIT)], **ADAMW)
    inputs = [batch(0), batch(0)]

    def train():
        for microbatch, context in zip(inputs, (buffers.no_sync, contextlib.nullcontext), strict=True):
            with context():
                tokens.add(1)
                scale.scale(model(microbatch).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(STEPS):
        for microbatch, kept in enumerate(inputs):
            kept.copy_(batch(step, microbatch, rank()))
        with device.never_waiting() if step else contextlib.nullcontext():
            train()
    moves = moves_of(model.parameters())
    buffers.close()
    return moves


def set_ups():
    """Every path on every wire. The other options take turns."""
    extras = [{}, {"split": "tensors"}, {"overlap_gather": True}, {"overlap": False}, {"hosts": 2}]
    extras += [{"static_graph": True}, {"hosts": 2, "static_graph": True}]
    pairs = itertools.product(every_path().values(), WIRES)
    return [{**path, "wire": wire, **extra} for (path, wire), extra in zip(pairs, itertools.cycle(extras))]


def follows_one_process(chosen):
    expected = moves_in_one_process()
    for number, options in enumerate(set_ups()[chosen]):
        try:
            with simulated_device(keeps_up=number % 3 == 2) as device:
                moves = buffered_steps(device, **options)
        except DeviceFault as fault:
            raise DeviceFault(f"{options}:\n{fault}") from None
        assert_near(moves, expected, WIRES[options["wire"]], options)


def test_buffers_and_the_step_under_zero_1_on_the_int8_wire(ranks):
    ranks(2, follows_one_process, slice(7, 8))


@pytest.mark.slow
def test_buffers_and_the_step_on_every_path_and_wire(ranks):
    follows_one_process(slice(1))
    ranks(2, follows_one_process, slice(None))
    ranks(4, follows_one_process, slice(4, None, 2), timeout=300)


def trains_narrow_state():
    def train(run):
        for weight, grad in zip(run.model, grads, strict=True):
            (weight * grad).sum().backward()
        run.optimizer.step()

    grads = [gradient(0, index, shape).bfloat16() for index, shape in enumerate(NARROW_SHAPES)]
    eager = narrow_run("zero-1", stages=[WeightEMA(0.5)])
    for _ in range(4):
        train(eager)
    with simulated_device() as device:
        run = narrow_run("zero-1", stages=[WeightEMA(0.5)])
        train(run)
        with device.never_waiting():
            for _ in range(3):
                train(run)
        found = run.saved()["state"]
        run.buffers.close()
    assert_identical(found, eager.saved()["state"])


def test_narrow_state_and_an_average_never_wait(ranks):
    ranks(2, trains_narrow_state)


def hooked(kind, argument):
    model = mlp()
    if kind == "fsdp":
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=device_mesh(dp=world_size()))
        comm_hooks.compress_fsdp(model, argument)
        return model
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
    state = {
        comm_hooks.quantized_hook: comm_hooks.QuantizedState,
        comm_hooks.fp32_accum_hook: lambda: comm_hooks.Fp32AccumState(
            GradBuffers(model, shard="dp", bucket_bytes=256)
        ),
    }.get(argument, lambda: None)()
    model.register_comm_hook(state, argument)
    return model


HOOKS = [
    ("ddp", comm_hooks.allreduce_hook, None),
    ("ddp", comm_hooks.bf16_hook, torch.bfloat16),
    ("ddp", comm_hooks.fp16_hook, torch.float16),
    ("ddp", comm_hooks.quantized_hook, torch.int8),
    ("ddp", comm_hooks.fp32_accum_hook, None),
    ("fsdp", torch.bfloat16, torch.bfloat16),
    ("fsdp", torch.int8, torch.int8),
]


def hooks_follow_one_process():
    expected = moves_in_one_process()
    for kind, argument, wire in HOOKS:
        with simulated_device() as device:
            optimizer = ComposedOptimizer(model := hooked(kind, argument), **ADAMW)
            for step in range(STEPS):
                with device.never_waiting() if step > 1 else contextlib.nullcontext():
                    for microbatch in range(2):
                        (loss_of(model, step, microbatch, rank()) / 2).backward()
                    clip_grad_norm_(model, LIMIT)
                    optimizer.step()
        whole = [p.full_tensor() if kind == "fsdp" else p for p in model.parameters()]
        assert_near(moves_of(whole), expected, WIRES[wire], argument)


@pytest.mark.slow
def test_the_hooks_of_ddp_and_fsdp(ranks):
    ranks(2, hooks_follow_one_process)


def test_no_squares_are_summed_that_no_one_wants(ranks):
    ranks(4, counts_squares)


@in_two_hops()
def counts_squares():
    paths, real = every_path(), kernels.sum_rows_
    for options in (paths["all-reduce"], paths["hsdp-1"], {**paths["zero-2"], "hosts": 2}):
        buffers = GradBuffers(model := weights(256), wire=torch.bfloat16, **options)
        with mock.patch.object(kernels, "sum_rows_", wraps=real) as sums:
            with buffers.no_sync():
                give(model, [1.0])
            give(model, [2.0])
            assert clip_grad_norm_(model, 1e9) == 3 * 16
        wanted = [call.kwargs.get("squares", True) for call in sums.call_args_list]
        assert wanted == [*[False] * max(1, len(wanted) - 1), True], options
        buffers.close()


def staging_of(options):
    """In buckets of fp32."""
    with simulated_device() as device:
        model = weights(*[4096] * 8)
        buffers = GradBuffers(model, bucket_bytes=4 * 4096, **options)
        optimizer = ComposedOptimizer(model)
        for _ in range(3):
            give(model, [1.0] * len(model))
        optimizer.step()
        buffers.close()
    return device.memory.peak[memory.__name__] / (4 * 4096)


def staging_on_every_path():
    paths = every_path()
    paths["two levels"] = {**paths["zero-2"], "hosts": 2, "wire": torch.int8}
    return {name: staging_of(path) for name, path in paths.items()}


@pytest.mark.slow
def test_staging_is_a_few_buckets_however_far_the_host_runs_ahead(ranks):
    for name, buckets in ranks(4, staging_on_every_path, timeout=300)[0].items():
        assert 1 <= buckets <= memory.BUCKETS_IN_FLIGHT + 3, name


def peak_beyond_the_weights(stage):
    """As a share of the whole gradient, with autograd's own gradients."""
    with simulated_device() as device:
        model = weights(*[1024] * 64)
        buffers = GradBuffers(model, shard="dp", zero_stage=stage, bucket_bytes=4096, broadcast=False)
        for context in [buffers.no_sync] * 3 + [contextlib.nullcontext]:
            with context():
                give(model, [1.0] * len(model))
        buffers.finish()
        buffers.close()
    return device.memory.peak_total / (64 * 4096) - 1


@pytest.mark.slow
def test_zero_2_holds_its_shard_and_a_few_buckets(ranks):
    assert 1 / 2 < max(ranks(2, peak_beyond_the_weights, 2)) < 1 / 2 + 8 / 64
    assert min(ranks(2, peak_beyond_the_weights, 1)) > 3 / 2


def stages_without_waiting():
    with mock.patch.object(memory, "BUCKETS_IN_FLIGHT", 1000):
        return staging_of({"shard": "dp", "zero_stage": 2})


@pytest.mark.slow
def test_staging_would_grow_if_the_stream_did_not_wait(ranks):
    assert min(ranks(2, stages_without_waiting)) >= 3 * 8


# Planted faults, to show that the simulation can fail.


def drops_a_tensor_in_flight():
    transport = Transport(None, "cpu")
    pending = transport.all_reduce(torch.ones(256))
    torch.ones(256)
    pending.wait()


def without_a_fault():
    with simulated_device():
        drops_a_tensor_in_flight()


def test_a_tensor_may_be_dropped_while_it_travels(ranks):
    ranks(2, without_a_fault)


def with_fault(fault):
    real_submit = lanes._StreamLane.submit

    def no_wait_for_the_caller(lane, job, tensors=()):
        with lane.streams.use(lane.stream):
            return real_submit(lane, job, tensors)

    patches = {
        "the caller does not wait": (lanes._DeviceJob, "wait", lambda job: job._result),
        "the lane does not wait": (lanes._StreamLane, "submit", no_wait_for_the_caller),
        "an early free": (lanes._StreamLane, "submit", lambda lane, job, _=(): real_submit(lane, job)),
        "a read on the host": (ClipNorm, "__call__", lambda _, grads: grads.norm().item()),
        "a list on the host": (ClipNorm, "__call__", lambda _, grads: grads.norm().tolist()),
    }

    def run():
        with mock.patch.object(*patches[fault]), simulated_device() as device:
            drops_a_tensor_in_flight()
            buffered_steps(device, shard="dp")

    with pytest.raises(DeviceFault) as raised:
        run()
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("the caller does not wait", "A race"),
        pytest.param("the lane does not wait", "A race", marks=pytest.mark.slow),
        pytest.param("an early free", "Memory is freed", marks=pytest.mark.slow),
        pytest.param("a read on the host", "The host waits", marks=pytest.mark.slow),
        pytest.param("a list on the host", "The host waits", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_found(ranks, fault, report):
    assert all(report in each for each in ranks(2, with_fault, fault))


def swapped_launches():
    groups = [dist.new_group(), dist.new_group()]
    with pytest.raises(DeviceFault, match="deadlock"), simulated_device():  # noqa: PT012
        values = torch.ones(2, 4).unbind()
        order = (1, 0) if rank() else (0, 1)
        for work in [dist.all_reduce(values[at], group=groups[at], async_op=True) for at in order]:
            work.wait()
    for group in groups:
        dist.destroy_process_group(group)


def test_collectives_that_ranks_launch_in_different_orders_are_found(ranks):
    ranks(2, swapped_launches)
