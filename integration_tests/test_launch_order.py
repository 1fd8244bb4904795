"""Buckets among a job's other collectives, on the simulated device."""

import warnings

import pytest
import torch
import torch.distributed as dist

from gradkit.core import StateError, Transport
from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, every_path, give, mesh_of, weights
from testing.checkpoints import rank
from testing.device import DeviceFault, simulated_device


def with_a_collective_in_backward(gradients, group=None, **options):
    """It comes between the two gradients. It does not block, or crossing it would hang gloo too."""
    model, works = weights(128, 128), []
    buffers = GradBuffers(model, bucket_bytes=512, **options)
    model[0].register_hook(lambda _: works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True)))
    give(model, gradients)
    try:
        assert_gradients(buffers, model, [1.0, 0.5 if options.get("overlap") is False else 1.0])
    finally:
        works[0].wait()
        buffers.close()


def one_rank_lacks_a_gradient():
    gradients = [1.0, None if rank() else 1.0]
    with (
        pytest.raises(DeviceFault, match="deadlock"),
        simulated_device(),
        pytest.raises(StateError, match="overlap=False"),
    ):
        with_a_collective_in_backward(gradients)
    for stage in (1, 2):
        with simulated_device(), warnings.catch_warnings():
            warnings.simplefilter("error")
            with_a_collective_in_backward(gradients, overlap=False, shard="dp", zero_stage=stage)


def test_a_late_bucket_that_crosses_the_models_collective_raises_and_the_way_out_works(ranks):
    ranks(2, one_rank_lacks_a_gradient)


def one_rank_misses_every_parameter(logs):
    with simulated_device():
        buffers = GradBuffers(model := weights(128, 128), bucket_bytes=512)
        gradients = [None if rank() else 1.0] * 2
        if not logs:
            give(model, gradients)
            return assert_gradients(buffers, model, [0.5, 0.5])
        give(model, gradients)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(StateError, match="overlap=False"):
            buffers.finish()
        work.wait()


def crosses_the_logging():
    one_rank_misses_every_parameter(logs=False)
    with pytest.raises(DeviceFault, match="deadlock"):
        one_rank_misses_every_parameter(logs=True)


def test_a_rank_that_sends_only_in_finish_may_not_cross_a_logging_all_reduce(ranks):
    ranks(2, crosses_the_logging)


def warnings_of_equal_ranks():
    mesh, found = mesh_of(dp=2, tp=2), []
    for axis, static_graph in [("dp", False), ("dp", True), ("tp", False)]:
        with simulated_device(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = {"mesh": mesh, "shard": "dp", "static_graph": static_graph}
            with_a_collective_in_backward([1.0, 1.0], mesh.group(axis), **options)
        found.append(["static_graph=True" in str(each.message) for each in caught])
    return found


def test_a_model_at_risk_is_warned_in_its_first_step(ranks):
    assert ranks(4, warnings_of_equal_ranks) == [[[True], [], []]] * 4


def with_a_transport_in_backward():
    with simulated_device():
        model, transport = weights(128, 128), Transport(None, "cpu")
        buffers = GradBuffers(model, bucket_bytes=512)
        pending = []
        model[0].register_hook(lambda _: pending.append(transport.all_reduce(torch.ones(1))))
        give(model, [1.0, 1.0])
        with pytest.warns(UserWarning, match="static_graph=True"):
            buffers.finish()
        pending[0].wait()


def test_gradkits_own_collectives_count_as_others_too(ranks):
    ranks(2, with_a_transport_in_backward)


def two_buffers_reached_in_different_orders():
    with simulated_device():
        models = [weights(128), weights(128)]
        buffers = [GradBuffers(model, shard="dp", zero_stage=2, overlap=False) for model in models]
        give([model[0] for model in models][:: -1 if rank() else 1], [1.0, 1.0])
        for each, model in zip(buffers, models, strict=True):
            assert_gradients(each, model, [1.0])


def test_several_buffers_end_a_pass_in_one_order(ranks):
    ranks(2, two_buffers_reached_in_different_orders)


def two_buffers_with_empty_shards(path, options):
    with simulated_device(), warnings.catch_warnings():
        warnings.simplefilter("error")
        models = [weights(128), weights(128)]
        buffers = [GradBuffers(model, split="tensors", **every_path()[path], **options) for model in models]
        for _ in range(2):
            give([model[0] for model in models], [1.0, 1.0])
            for each, model in zip(buffers, models, strict=True):
                assert_gradients(each, model, [1.0])
            for each in buffers:
                each.zero()


@pytest.mark.parametrize(
    ("path", "options"), [("hsdp-2", {}), ("zero-2", {"hosts": 2, "algorithm": "two_level"})]
)
def test_collectives_that_only_ranks_with_a_shard_launch_are_no_difference(ranks, path, options):
    ranks(4, two_buffers_with_empty_shards, path, options)
