"""compress_fsdp on a real fully_shard."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradkit.comm_hooks import compress_fsdp
from gradkit.core import GradkitError
from testing.collectives import over_sockets, record_collectives
from testing.hooked_models import Branches, Weights, assert_gradients, exact_sums, images_of
from testing.user_wire import Fp24Wire

# The error allowed, as a fraction of the largest gradient, and the bytes that a value takes.
WIRES = {
    None: (2e-6, 4),
    torch.bfloat16: (2**-7, 2),
    torch.float16: (2**-10, 2),
    torch.int8: (2**-5, 1),
    Fp24Wire(): (2**-13, 3),
}


def train(shape, divide_by):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for wire, (rounding, _) in WIRES.items():
        model = Branches()
        for module in (model.first, model.branch, model):
            fully_shard(module, mesh=mesh)
            if divide_by:
                module.set_gradient_divide_factor(divide_by)
        compress_fsdp(model, wire)
        for step in range(2):
            model.zero_grad()
            with record_collectives() as calls:
                for microbatch in (step, step + 10):
                    model.set_requires_gradient_sync(step == 0 or microbatch > step)
                    model(images_of(dist.get_rank(), microbatch)).backward()
            assert "reduce_scatter" not in calls.names
            gradients = {name: each.grad.full_tensor() for name, each in model.named_parameters()}
            sums = exact_sums(Branches(), [step, step + 10])
            assert_gradients(gradients, sums, 1 / (divide_by or mesh.size()), rounding, (wire, step))


@pytest.mark.parametrize(
    ("shape", "divide_by"),
    [
        pytest.param((3,), None, marks=pytest.mark.slow),
        ((2,), 5.0),
        pytest.param((2, 2), None, marks=pytest.mark.slow),
        pytest.param((2, 2), 3.0, marks=pytest.mark.slow),
    ],
)
def test_gradients_match_one_process(ranks, shape, divide_by):
    ranks(math.prod(shape), train, shape, divide_by)


@over_sockets()
def send_each_wire():
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for wire, (_, nbytes) in WIRES.items():
        model = fully_shard(Weights(10240), mesh=mesh, mp_policy=policy)
        compress_fsdp(model, wire)
        with record_collectives() as calls:
            model(1.0 if dist.get_rank() else 256.0).backward()
        assert sum(call.sent for call in calls if call.name == "send" and call.sent > 24) == pytest.approx(
            5120 * nbytes, rel=0.02
        )
        torch.testing.assert_close(model.weights[0].grad.to_local(), torch.full((5120,), 128.5))


def test_the_wire_is_narrow_and_the_sum_is_not(ranks):
    ranks(2, send_each_wire)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Weights(700), Weights(700)

    def forward(self, gradients):
        return self.first(gradients[0]) + self.second(gradients[1])


def feed_errors_back():
    model, mesh = Pair(), init_device_mesh("cpu", (2,))
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=mesh)
    compress_fsdp(model, torch.int8)
    rows = torch.randn(2, 2, 700, generator=torch.Generator().manual_seed(0))

    def error(steps, gradients):
        model.zero_grad()
        for _ in range(steps):
            model(gradients[dist.get_rank()]).backward()
        total = torch.stack([weight.grad.full_tensor() for weight in model.parameters()])
        return (total / steps - rows.mean(0)).abs().max()

    once = error(1, rows)
    assert error(16, rows) < once / 4
    for module in range(2):  # whether it is reduced first or last
        overflowed = rows * 1e9
        overflowed[0, module, 0] = math.inf  # only one rank's shard shows it
        assert not error(1, overflowed).isfinite()
        assert error(1, rows) == once


def test_error_feedback_converges_and_an_overflow_clears_it_in_every_module(ranks):
    ranks(2, feed_errors_back)


def test_bad_arguments():
    with pytest.raises(GradkitError, match="Call fully_shard first"):
        compress_fsdp(nn.Linear(1, 1))
    with pytest.raises(GradkitError, match="not a wire"):
        compress_fsdp(nn.Linear(1, 1), "bf16")
