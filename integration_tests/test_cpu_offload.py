"""Under FSDP2's `CPUOffloadPolicy`, shards are not on the device of their mesh.

A mesh of device type "cpu:0" has the same effect without a GPU: `DTensor.from_local` copies.
"""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial

from gradkit.clip import clip_grad_norm_, clip_grad_value_
from gradkit.core.internal import dtensor_over, local_tensor, whole_tensor, wrapped_like
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW

# Ours, torch's, and whether ours clips in a stage.
OPTIMIZERS = {
    "SGD": (lambda ps: ComposedOptimizer(ps, torch.optim.SGD, lr=0.1, momentum=0.5), "SGD", False),
    "composed AdamW": (lambda ps: ComposedOptimizer(ps, stages=[ClipNorm(0.5)], lr=0.1), "AdamW", True),
    "AdamW alone": (lambda ps: FusedAdamW(ps, lr=0.1), "AdamW", False),
}


with_that_device_type = mock.patch.object(torch, "cpu:0", torch.cpu, create=True)


def elsewhere(mesh):
    mesh._device_type, probe = "cpu:0", torch.ones(2)
    assert local_tensor(DTensor.from_local(probe, mesh)).data_ptr() != probe.data_ptr()
    return mesh


@with_that_device_type
def trains_as_one_process():
    for name, (build, theirs, clips_itself) in OPTIMIZERS.items():
        torch.manual_seed(0)
        model, mesh = (
            nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)),
            DeviceMesh("cpu", [0, 1]),
        )
        reference, data = copy.deepcopy(model).double(), torch.randn(3, 2, 4)
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        elsewhere(mesh)  # only now, since fully_shard refuses that device type
        optimizer, options = build(list(model.parameters())), {"momentum": 0.5} if theirs == "SGD" else {}
        expected = getattr(torch.optim, theirs)(reference.parameters(), lr=0.1, **options)
        for batch in data:
            model(batch[dist.get_rank()]).square().sum().backward()
            if not clips_itself:
                clip_grad_norm_(model, 0.5)
            optimizer.step()
            optimizer.zero_grad()
            reference(batch.double()).square().mean().backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            expected.step()
            expected.zero_grad()
        for ours, wanted in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(whole_tensor(ours.detach()), wanted.detach().float(), msg=name)


def test_offloaded_shards_are_clipped_and_updated(ranks):
    ranks(2, trains_as_one_process)


@with_that_device_type
def wraps_in_place():
    mesh = elsewhere(DeviceMesh("cpu", [0, 1]))
    weight = nn.Parameter(dtensor_over(torch.ones(2), mesh, [Partial()], torch.Size([2]), (1,)))
    local = torch.full((2,), 3.0, dtype=torch.float64)
    wrapped = wrapped_like(weight, local)
    assert (local_tensor(wrapped).data_ptr(), wrapped.dtype) == (local.data_ptr(), torch.float64)

    if dist.get_rank():  # the other rank is given a gradient to hold the clamped sum
        weight.grad = wrapped_like(weight, local.float())
    clip_grad_value_([weight], 1.0)
    assert whole_tensor(weight.grad).tolist() == [1.0, 1.0]


def test_a_wrapped_tensor_keeps_its_memory(ranks):
    ranks(2, wraps_in_place)
