"""Gradient buffers under a real DistributedDataParallel."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook
from gradkit.core import GradkitError, Mesh
from gradkit.grad_buffers import GradBuffers
from testing.collectives import over_sockets, record_collectives
from testing.hooked_models import Branches, Weights, assert_gradients, exact_sums, images_of
from testing.ranks import RankFailure

PATHS = [{"replicate": "dp"}, {"shard": "dp"}, {"shard": "dp", "zero_stage": 2}]


def hooked(model, path, group=None, **options):
    buffers = GradBuffers(model, group and Mesh.from_groups({"dp": group}), bucket_bytes=2048, **path)
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002, **options)
    ddp.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook)
    return ddp, buffers


def train(options, channels_last=False, branch_on=None, members=None):
    rank, group = dist.get_rank(), members and dist.new_group(members)
    members = members or range(dist.get_world_size())

    def uses_branch(rank):
        return branch_on is None or rank in branch_on

    for path in PATHS if rank in members else ():
        model = Branches().to(memory_format=torch.channels_last) if channels_last else Branches()
        ddp, buffers = hooked(model, path, group, **options)
        # With a static graph, DDP itself cannot begin under no_sync.
        for step, syncs in enumerate([[True], [False, False, True], [True, True], [True, False]]):
            microbatches = range(10 * step, 10 * step + len(syncs))
            for microbatch, sync in zip(microbatches, syncs, strict=True):
                with torch.enable_grad() if sync else ddp.no_sync():
                    ddp(images_of(rank, microbatch), uses_branch(rank)).backward()
            gradients = {name: buffers.full_grad(parameter) for name, parameter in model.named_parameters()}
            sums = exact_sums(Branches(), microbatches, members, uses_branch)
            assert_gradients(gradients, sums, 1 / len(members), 2e-6, (path, step))
            buffers.zero()
        buffers.close()


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        pytest.param(3, {}, {}, id="rebuilt buckets"),
        pytest.param(1, {}, {}, id="one rank"),
        pytest.param(3, {}, {"members": [0, 2]}, id="subgroup"),
        pytest.param(2, {"gradient_as_bucket_view": True}, {"channels_last": True}, id="views"),
        pytest.param(2, {"find_unused_parameters": True}, {"branch_on": [1]}, id="used on one rank"),
        pytest.param(
            2,
            {"find_unused_parameters": True, "gradient_as_bucket_view": True},
            {"branch_on": [1]},
            id="unused views",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            2, {"find_unused_parameters": True}, {"branch_on": []}, id="used on none", marks=pytest.mark.slow
        ),
        pytest.param(2, {"static_graph": True}, {"branch_on": []}, id="static_graph"),
        pytest.param(
            2,
            {"static_graph": True, "gradient_as_bucket_view": True},
            {},
            id="static views",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_buffers_under_ddp_match_one_process(ranks, size, options, settings):
    ranks(size, train, options, **settings)


@over_sockets()
def add_a_thousand_ones():
    for path, share in zip(PATHS[:2], [1, 0.5], strict=True):
        model = Weights(4096, dtype=torch.bfloat16)
        ddp, buffers = hooked(model, path)
        with ddp.no_sync(), record_collectives() as quiet:
            for _ in range(999):
                ddp(1.0).backward()
        with record_collectives() as calls:
            ddp(1.0).backward()
            buffers.finish()
        assert not quiet
        assert (buffers.full_grad(model.weights[0]) == 1000).all()
        assert buffers.local_grad(model.weights[0]).numel() == 4096 * share
        assert sum(call.sent for call in calls if call.name == "send") == 4 * 4096 * share
        assert sum(call.sent for call in calls if call.name != "send") < 100  # DDP's bucket has 8192 bytes
        buffers.close()


def test_bf16_ones_add_up_and_only_the_buffers_send(ranks):
    ranks(2, add_a_thousand_ones)


@over_sockets()
def send_during_backward():
    model = Weights(1024, 1024, 1024)
    ddp, buffers = hooked(model, PATHS[1])
    for _ in range(2):
        with record_collectives() as calls:
            ddp(1.0, 1.0, 1.0).backward()
            deadline = time.monotonic() + 20
            while calls.names.count("send") < 3:
                assert time.monotonic() < deadline, "nothing left before finish()"
                time.sleep(0.01)
            buffers.finish()
        assert calls.names.count("send") == 3
        buffers.zero()
    buffers.close()


def test_buckets_leave_once_and_before_finish(ranks):
    ranks(2, send_during_backward)


def share_the_model():
    model = Weights(5, 5)
    several = [GradBuffers([model.weights[0]]), GradBuffers([model.weights[1]], shard="dp", scale=10)]
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(Fp32AccumState(several), fp32_accum_hook)
    ddp(dist.get_rank(), 1.0).backward()
    return [
        buffers.full_grad(weight)[0].item() for buffers, weight in zip(several, model.weights, strict=True)
    ]


def test_several_buffers_share_one_model(ranks):
    assert ranks(2, share_the_model) == [[0.5, 10]] * 2


def misuse():
    for option in ("init_sync", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
        model = Weights(5)
        buffers, ddp = GradBuffers(model), DistributedDataParallel(model, **{option: True})
        ddp(1.0 + dist.get_rank()).backward()  # they find the DDP in its forward
        assert buffers.full_grad(model.weights[0]).tolist() == [1.5] * 5
        buffers.close()

    model = Weights(5)
    buffers, ddp = GradBuffers(model.parameters()), DistributedDataParallel(model)
    with pytest.raises(GradkitError, match="fp32_accum_hook"):
        ddp(1.0).backward()
    buffers.close()

    model = Weights(5, 7)
    buffers, ddp = GradBuffers([model.weights[0]]), DistributedDataParallel(model)
    ddp.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook)
    with pytest.raises(GradkitError, match=r"shape \(7,\).*whole model"):
        ddp(1.0, 1.0).backward()
    buffers.close()

    ddp = DistributedDataParallel(Weights(5))
    ddp.register_comm_hook(None, fp32_accum_hook)
    with pytest.raises(GradkitError, match=r"Fp32AccumState\(buffers\)"):
        ddp(1.0).backward()
    with pytest.raises(GradkitError, match="takes the model's GradBuffers"):
        Fp32AccumState(ddp)


def test_misuse_raises(ranks):
    ranks(2, misuse)


def without_the_hook(option):
    model = Weights(5)
    buffers, ddp = GradBuffers(model), DistributedDataParallel(model, **{option: True})
    for _ in range(3):
        ddp(1.0 + dist.get_rank()).backward()
    return buffers.full_grad(model.weights[0]).tolist()


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_a_ddp_without_the_hook_leaves_the_gradients_right(ranks, option):
    assert ranks(2, without_the_hook, option) == [[4.5] * 5] * 2


def lose_a_peer():
    ddp, buffers = hooked(Weights(1000), PATHS[1])
    for _ in range(2):
        ddp(1.0).backward()
        buffers.zero()
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.1)
        os._exit(1)
    ddp(1.0).backward()
    with pytest.raises(RuntimeError, match="by peer"):
        buffers.finish()


def test_a_dead_peer_fails_finish(ranks):
    with pytest.raises(RankFailure, match="rank 0 returned\n--- rank 1 died"):
        ranks(2, lose_a_peer)
