"""The reducing hooks on a real DistributedDataParallel."""

import copy
import math
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.comm_hooks import QuantizedState, allreduce_hook, bf16_hook, fp16_hook, quantized_hook, sum_hook
from gradkit.core import GradkitError
from gradkit.kernels import use_backend
from testing.collectives import in_two_hops, over_sockets, record_collectives
from testing.hooked_models import Branches, Weights, assert_gradients, exact_sums, images_of
from testing.ranks import RankFailure

# The error allowed, as a fraction of the largest gradient: two roundings, of values up to twice as large.
HOOKS = {allreduce_hook: 2e-6, sum_hook: 2e-6, fp16_hook: 2**-9, bf16_hook: 2**-6, quantized_hook: 2**-5}
TINY_BUCKETS = {"bucket_cap_mb": 0.002}


def hooked(model, hook, group=None, **options):
    ddp = DistributedDataParallel(model, process_group=group, **options)
    ddp.register_comm_hook(QuantizedState(group) if hook is quantized_hook else group, hook)
    return ddp


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def train(options, channels_last=False, accumulate=False, branch_on=None, members=None):
    rank, group = dist.get_rank(), members and dist.new_group(members)
    members = members or range(dist.get_world_size())
    if rank not in members:
        return []

    def uses_branch(rank):
        return branch_on is None or rank in branch_on

    results = []
    for hook, rounding in HOOKS.items():
        model = Branches().to(memory_format=torch.channels_last) if channels_last else Branches()
        ddp = hooked(model, hook, group, **TINY_BUCKETS, **options)
        for step in range(3):
            ddp.zero_grad()
            if accumulate:
                with ddp.no_sync(), record_collectives() as calls:
                    ddp(images_of(rank, step + 10), uses_branch(rank)).backward()
                assert set(calls.names) <= {"broadcast"}  # DDP's own, of its new buckets
            ddp(images_of(rank, step), uses_branch(rank)).backward()
            sums = exact_sums(Branches(), [step, step + 10][: 1 + accumulate], members, uses_branch)
            scale = 1 if hook is sum_hook else 1 / len(members)
            assert_gradients(gradients_of(model), sums, scale, rounding, (hook.__name__, step))
        assert "find_unused_parameters" in options or ddp._has_rebuilt_buckets
        assert len(ddp.reducer._get_zeros_like_grad_buckets()) > 1
        results += [each.grad.tolist() for each in model.parameters() if each.grad is not None]
    return results


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        pytest.param(3, {}, {}, id="rebuilt buckets"),
        pytest.param(1, {}, {}, id="one rank"),
        pytest.param(3, {}, {"members": [0, 2]}, id="subgroup"),
        pytest.param(2, {}, {"accumulate": True}, id="no_sync"),
        pytest.param(2, {}, {"channels_last": True}, id="channels_last", marks=pytest.mark.slow),
        pytest.param(
            2, {"gradient_as_bucket_view": True}, {"accumulate": True, "channels_last": True}, id="views"
        ),
        pytest.param(2, {"find_unused_parameters": True}, {"branch_on": [1]}, id="used on one rank"),
        pytest.param(
            2, {"find_unused_parameters": True}, {"branch_on": []}, id="used on none", marks=pytest.mark.slow
        ),
        pytest.param(2, {"static_graph": True}, {"branch_on": []}, id="static_graph"),
    ],
)
def test_hooks_match_one_process(ranks, size, options, settings):
    first, *others = filter(None, ranks(size, train, options, **settings))
    assert all(other == first for other in others)


@use_backend("reference")  # spares compiling kernels for these dtypes
def reduce_unusual_buckets():
    rank = dist.get_rank()
    for hook in HOOKS:
        scale = 1 if hook is sum_hook else 0.5
        for dtype in (torch.float32, torch.bfloat16):
            model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1, bias=False)).to(dtype)
            nn.init.ones_(model[1].weight)
            ddp = hooked(model, hook)
            for _ in range(2):
                ddp.zero_grad()
                ddp(torch.tensor([0, 0, rank + 1])).sum().backward()
                assert model[0].weight.grad.is_sparse
                assert model[0].weight.grad.to_dense()[:, 0].tolist() == [4 * scale, scale, scale, 0]
        model = Weights(3, dtype=torch.complex64)
        ddp = hooked(model, hook)
        ddp(torch.full((3,), 1 + 2j * rank)).real.backward()
        torch.testing.assert_close(
            model.weights[0].grad, torch.full((3,), (2 - 2j) * scale), rtol=0.01, atol=0
        )


def test_sparse_and_complex_buckets(ranks):
    ranks(2, reduce_unusual_buckets)


def mean_of(hook, values, dtype=torch.float32):
    model = Weights(1, dtype=dtype)
    ddp = hooked(model, hook)
    ddp(torch.tensor(values[dist.get_rank()], dtype=dtype)).backward()
    return model.weights[0].grad.item()


def reduce_extremes():
    assert mean_of(fp16_hook, [100000.0, 0, 0, 0]) == torch.tensor(25000.0).half().item()
    assert mean_of(bf16_hook, [256.0, 1, 1, 2]) == 65  # a bf16 sum gives 64 or 64.5
    assert mean_of(allreduce_hook, [256.0, 1, 1, 2], torch.bfloat16) == 65
    for hook in HOOKS:
        assert math.isnan(mean_of(hook, [1, 1, math.nan, 1]))
        assert not math.isfinite(mean_of(hook, [1, 1, 1, math.inf]))


def test_sums_are_fp32_and_non_finite_values_reach_every_rank(ranks):
    ranks(4, reduce_extremes)


@over_sockets()
def count_bytes():
    sent = []
    for hook in HOOKS:
        ddp = hooked(Weights(8192), hook)
        for _ in range(3):
            with record_collectives() as calls:
                ddp(torch.ones(8192)).backward()
        assert set(calls.names) == {"send", "recv"}
        sent.append(calls.sent / 8192)
    return sent


def test_bytes_for_each_value(ranks):
    assert ranks(2, count_bytes) == [[4, 4, 2, 2, 260 / 256]] * 2


@over_sockets()
@in_two_hops()
def send_slowly():
    model, real_isend = Weights(1000, 1000, 1000), dist.isend
    ddp, gradient = hooked(model, bf16_hook, **TINY_BUCKETS), torch.full((1000,), 2.0 * dist.get_rank())

    def slow_isend(*arguments, **settings):
        time.sleep(0.02)
        return real_isend(*arguments, **settings)

    with mock.patch.object(dist, "isend", side_effect=slow_isend) as isend:
        for _ in range(2):
            isend.reset_mock()
            ddp.zero_grad()
            ddp(gradient, gradient, gradient).backward()
            assert all((weight.grad == 1).all() for weight in model.weights)
    assert isend.call_count == 3 * 2


def test_backward_waits_for_every_bucket(ranks):
    ranks(2, send_slowly)


def lose_a_peer():
    models = [hooked(Weights(1000, 1000), hook, **TINY_BUCKETS) for hook in HOOKS]
    for ddp in models * 2:
        ddp(1.0, 1.0).backward()
    losses = [ddp(1.0, 1.0) for ddp in models]
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.1)
        os._exit(1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="by peer"):
            loss.backward()


def test_a_dead_peer_fails_backward(ranks):
    with pytest.raises(RankFailure, match="rank 0 returned\n--- rank 1 died"):
        ranks(2, lose_a_peer)


def join_early():
    for hook in HOOKS:
        model = Weights(10)
        ddp = hooked(model, hook)
        with ddp.join():
            for _ in range(1 + 2 * dist.get_rank()):
                ddp.zero_grad()
                ddp(2.0).backward()
        expected = (2 - dist.get_rank()) * (2 if hook is sum_hook else 1)
        torch.testing.assert_close(model.weights[0].grad, torch.full((10,), float(expected)))


def test_uneven_inputs_under_join(ranks):
    ranks(2, join_early)


def feed_errors_back():
    model, state = Weights(700, 700), QuantizedState()
    ddp = DistributedDataParallel(model, **TINY_BUCKETS)
    ddp.register_comm_hook(state, quantized_hook)
    rows = torch.randn(2, 2, 700, generator=torch.Generator().manual_seed(0))

    def error(steps, factors=(1, 1)):
        total = 0
        for _ in range(steps):
            ddp.zero_grad()
            ddp(*(rows[dist.get_rank()] * torch.tensor(factors)[:, None])).backward()
            total += torch.stack([weight.grad for weight in model.weights]).double()
        return (total / steps - rows.double().mean(0)).abs().max()

    error(2)
    state.reset()
    once = error(1)
    assert error(32) < once / 8
    for factors in [(1e9, math.inf), (math.inf, 1e9)]:  # on one rank, in one bucket
        error(1, factors if dist.get_rank() else (1e9, 1e9))
        assert error(1) == once
    assert copy.deepcopy(ddp).module.weights[0].shape == (700,)


def test_error_feedback_converges_and_an_overflow_clears_it(ranks):
    ranks(2, feed_errors_back)


def pass_wrong_states():
    for state, hook in [
        (QuantizedState(), bf16_hook),
        (None, quantized_hook),
        (dist.group.WORLD, quantized_hook),
    ]:
        ddp = DistributedDataParallel(Weights(1))
        ddp.register_comm_hook(state, hook)
        with pytest.raises(GradkitError, match="state is a"):
            ddp(1.0).backward()
    with pytest.raises(GradkitError, match="process group or None"):
        QuantizedState("dp")


def test_a_wrong_state_is_named(ranks):
    ranks(1, pass_wrong_states)
