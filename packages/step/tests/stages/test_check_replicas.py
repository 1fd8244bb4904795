"""`CheckReplicas` finds one flipped bit, and compares only what should be equal."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

from gradkit.core import ArgumentError, ReplicaMismatchError
from gradkit.step import CheckReplicas, ComposedOptimizer, compose
from testing.buffers import batch, mlp, weights
from testing.checkpoints import assert_identical, rank
from testing.collectives import record_collectives
from testing.steps import set_ups, step_mlp, under_fsdp2


def flip(weight, element, bit):
    local = weight.to_local() if hasattr(weight, "to_local") else weight
    local.data.view(-1).view(torch.uint8)[element * local.element_size() + bit // 8] ^= 1 << bit % 8


def catches_a_bit_on_every_path():
    for model, optimizer in set_ups(lambda: [CheckReplicas(every=3)], fsdp=False):
        for _ in range(3):
            step_mlp(model, optimizer)
        if rank() == 1:
            flip(getattr(model, "module", model)[3].weight, 400, 0)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(
            ReplicaMismatchError, match=r"weights: '.*3\.weight' on rank 1 differs from ranks 0, 2\."
        ):
            step_mlp(model, optimizer)
        assert_identical(model.state_dict(), before)


def test_one_flipped_bit_is_caught_and_named_on_every_rank(ranks):
    ranks(3, catches_a_bit_on_every_path)


def catches_every_bit():
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        model = weights((), 0, (3, 1021), 5000, dtype=dtype)
        optimizer = ComposedOptimizer(model, stages=[CheckReplicas(1)], mesh=dist.group.WORLD)
        for bit in range(8 * dtype.itemsize):
            index = (0, 2, 3)[bit % 3]
            element = (977 * bit) % model[index].numel()
            for has_flipped in (True, False):
                if rank():
                    flip(model[index], element, bit)
                caught = pytest.raises(ReplicaMismatchError, match=f"'{index}' on rank 1 .*too few replicas")
                with caught if has_flipped else contextlib.nullcontext():
                    optimizer.step()


@pytest.mark.slow
def test_every_bit_of_every_dtype_counts(ranks):
    ranks(2, catches_every_bit)


def compares_only_replicas():
    model = under_fsdp2(mlp(), replicate=2, shard=2)
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[CheckReplicas(2)])
    step_mlp(model, optimizer)
    model(batch(rank())).sum().backward()
    with record_collectives() as calls:
        optimizer.step()
    assert calls.names in ([], ["all_gather"], ["all_reduce"])  # the norm's
    if rank() == 3:
        flip(model[0].bias, 5, 3)
    with pytest.raises(ReplicaMismatchError, match=r"'0\.bias' on rank 3 differs from rank 1 "):
        step_mlp(model, optimizer)

    model = under_fsdp2(mlp())
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[CheckReplicas()])
    with pytest.raises(ArgumentError, match="no two ranks with the same weights"):
        step_mlp(model, optimizer)


def test_shards_are_compared_with_their_replicas_only(ranks):
    ranks(4, compares_only_replicas)
