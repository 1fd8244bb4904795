"""What NCCL would connect, and when, as the simulated device shows it."""

import pytest
import torch

from gradkit.core import Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer
from testing.buffers import give, weights
from testing.collectives import in_two_hops
from testing.device import simulated_device

# The mesh, the buffers' arguments, how many communicators they need, and the collectives on those.
SET_UPS = [
    ({"dp": 4, "tp": 1}, {"replicate": "dp"}, 1, {"all_reduce"}),
    ({"dp": 4}, {"shard": "dp"}, 1, {"reduce_scatter", "all_gather"}),
    ({"dp": 4}, {"shard": "dp", "split": "tensors"}, 1, {"reduce", "broadcast"}),
    ({"dp": 4}, {"shard": "dp", "wire": torch.int8, "hosts": 2}, 2, {"all_to_all", "all_gather"}),
    (
        {"outer": 2, "dp": 2},
        {"shard": "dp", "replicate": "outer"},
        2,
        {"reduce_scatter", "all_reduce", "all_gather"},
    ),
    (
        {"pp": 2, "dp": 2},
        {"replicate": "dp", "wire": torch.bfloat16},
        2,
        {"all_to_all", "all_gather", "all_reduce"},
    ),
]


@in_two_hops()
def connections():
    kept = []  # so that no communicator is handed on
    for shape, options, count, operations in SET_UPS:
        with simulated_device() as device:
            mesh, model = Mesh.create(shape), weights(5000, 300, 300, 9000, dtype=torch.bfloat16)
            if "pp" in shape:
                set_layout(model[0], mesh, tied="pp")
            kept.append(GradBuffers(model, mesh, bucket_bytes=4096, **options))
            optimizer, rehearsed = ComposedOptimizer(model), len(device.launches)
            for _ in range(2):
                give(model, [1.0] * 4)
                optimizer.step()
        assert set(device.groups_made) <= {launch.group for launch in device.launches}, options
        own = {name for name in device.groups_made if "-shared-" not in name}  # the rest are the mesh's
        before, during = (
            {(each.group, each.operation, each.nbytes) for each in launches if each.group in own}
            for launches in (device.launches[:rehearsed], device.launches[rehearsed:])
        )
        assert before == during, options
        assert (len(own), {operation for _, operation, _ in before}) == (count, operations), options


@pytest.mark.slow
def test_exactly_what_the_steps_use_is_connected_before_the_first_backward(ranks):
    ranks.discard(4)  # whose idle communicators would be reused
    ranks(4, connections)
