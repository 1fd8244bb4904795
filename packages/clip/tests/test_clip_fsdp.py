"""Real FSDP2 models clip as the unsharded model does on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from gradkit.clip import clip_grad_norm_, clip_grad_unitwise_, clip_grad_value_
from testing.collectives import record_collectives
from testing.layouts import device_mesh


def tensor_parallel(model, mesh):
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def fsdp(model, batch):
    mesh = device_mesh(dp=4)
    fully_shard(model[1], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return batch.chunk(4)[mesh.get_local_rank()]


def hsdp(model, batch):
    mesh = device_mesh(replicate=2, shard=2)
    fully_shard(model, mesh=mesh)
    return batch.chunk(4)[mesh.get_rank()]


def fsdp_and_tp(model, batch):
    """Strided shards, and a last layer that is on the data-parallel sub-mesh alone."""
    mesh = device_mesh(dp=2, tp=2)
    tensor_parallel(model, mesh["tp"])
    fully_shard(model, mesh=mesh["dp"])
    return batch.chunk(2)[mesh.get_local_rank("dp")].chunk(2, 1)[mesh.get_local_rank("tp")]


def tp_alone(model, batch):
    """The layer norm's gradients are Partial, and the last layer's are plain."""
    mesh = device_mesh(dp=2, tp=2)["tp"]
    tensor_parallel(model, mesh)
    return batch.chunk(2, 1)[mesh.get_local_rank()]


def clip_units_by_hand(parameters, clipping):
    for parameter in parameters:
        dims = {"dim": 1, "keepdim": True} if parameter.dim() > 1 else {}
        limit = clipping * parameter.detach().norm(**dims).clamp(min=1e-3)
        parameter.grad *= (limit / parameter.grad.norm(**dims)).clamp(max=1)


def whole_gradients(model):
    grads = [parameter.grad for parameter in model.parameters()]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for grad in grads]


def compare(parallelize):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 3))
    model, batch = copy.deepcopy(whole), torch.randn(8, 4, 5)
    part, collectives = parallelize(model, batch), []
    for ours, theirs, limit in [
        (clip_grad_norm_, nn.utils.clip_grad_norm_, 0.1),
        (clip_grad_value_, nn.utils.clip_grad_value_, 0.01),
        (clip_grad_unitwise_, clip_units_by_hand, 0.03),
    ]:
        for module, inputs in ((model, part), (whole, batch)):
            module.zero_grad()
            module(inputs).square().mean().backward()
        before = whole_gradients(whole)
        with record_collectives() as calls:
            norm = ours(model, limit)
        collectives.append(calls.names)
        torch.testing.assert_close(norm, theirs(whole.parameters(), limit), rtol=1e-6, atol=0)
        torch.testing.assert_close(whole_gradients(model), whole_gradients(whole), rtol=1e-5, atol=1e-7)
        assert not all(map(torch.equal, before, whole_gradients(whole)))
    return collectives[0]


@pytest.mark.parametrize("parallelize", [fsdp, hsdp, fsdp_and_tp, tp_alone])
def test_every_rule_clips_as_on_the_unsharded_model(ranks, parallelize):
    expected = ["all_reduce", "all_gather"] if parallelize is tp_alone else ["all_gather"]
    assert ranks(4, compare, parallelize) == [expected] * 4
