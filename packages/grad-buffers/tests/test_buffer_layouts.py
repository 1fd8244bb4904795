"""Buffers beside tensor, pipeline and expert parallelism."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from gradkit.core import GradkitError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from testing.buffers import (
    PATHS,
    assert_gradients,
    assert_near,
    batch,
    give,
    mesh_of,
    weights,
)
from testing.layouts import by_rank, device_mesh, exact_norm

OPTIONS = [*PATHS.values(), {"shard": "dp", "split": "tensors"}]


def values(*key, shape=(6, 50)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(key) % 2**32))


def mean_over(count, function):
    return sum(function(index).double() for index in range(count)) / count


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 30), nn.Tanh(), nn.Linear(30, 5))


def dtensors():
    mesh = device_mesh(dp=2, tp=2)
    dp, tp = mesh.get_coordinate()
    whole = block().double()
    inputs = torch.cat([batch(*key) for key in itertools.product(range(2), repeat=2)])
    (whole(inputs.double()).square().sum() / 2).backward()
    for options in OPTIONS:
        plan = {
            "0": SequenceParallel(sequence_dim=0),  # its gradients are partial
            "1": ColwiseParallel(input_layouts=Shard(0)),
            "3": RowwiseParallel(),
        }
        model = parallelize_module(block(), mesh["tp"], plan)
        buffers = GradBuffers(model, mesh, **options)
        with buffers.no_sync():
            model(batch(dp, 0).chunk(2)[tp]).square().sum().backward()
        model(batch(dp, 1).chunk(2)[tp]).square().sum().backward()
        assert_near(grad_norm(model), exact_norm(p.grad for p in whole.parameters()))
        expected = [
            distribute_tensor(reference.grad, p.device_mesh, p.placements, src_data_rank=None).to_local()
            for p, reference in zip(model.parameters(), whole.parameters(), strict=True)
        ]
        assert_gradients(buffers, model.parameters(), expected, note=options)


def test_tensor_and_sequence_parallel_dtensors(ranks):
    ranks(4, dtensors)


def declared_layouts():
    mesh = mesh_of(dp=2, tp=2)
    dp, tp = mesh.rank("dp"), mesh.rank("tp")
    rows = [slice(0, 5), slice(5, 6)][tp]  # uneven
    for options in OPTIONS:
        model = weights(values(0)[rows].shape, (6, 50), (6, 50), (6, 50))
        set_layout(model[0], mesh, sharded={"tp": 0})
        set_layout(model[1], mesh, partial="tp")
        set_layout(model[3], mesh, partial="tp", tied="tp")
        buffers = GradBuffers(model, mesh, **options)
        for _ in range(2):
            give(
                model, [values(0, dp)[rows], values(1, dp, tp), values(2, dp), values(3, dp) if tp else None]
            )
        expected = [
            mean_over(2, lambda dp: 2 * values(0, dp)),
            mean_over(2, lambda dp: 2 * (values(1, dp, 0) + values(1, dp, 1))),
            mean_over(2, lambda dp: 2 * values(2, dp)),
            mean_over(2, lambda dp: 2 * values(3, dp)),
        ]
        for _ in range(2):  # asking again must not sum again
            assert_near(grad_norm(model), exact_norm(expected), note=options)
            assert_gradients(buffers, model, [expected[0][rows], *expected[1:]], note=options)


def test_sharded_and_partial_plain_tensors(ranks):
    ranks(4, declared_layouts)


def tied_embedding():
    mesh = mesh_of(pp=2, dp=2)
    dp, stage = mesh.rank("dp"), mesh.rank("pp")
    for options in OPTIONS:
        tied, own = nn.Parameter(values(9, dist.get_rank())), weights(*[[70], [900, 3]][stage])
        set_layout(tied, mesh, tied="pp")
        model = [tied, *own] if stage == 0 else [*own, tied]
        buffers = GradBuffers(model, mesh, **options)
        assert torch.equal(tied, values(9, 0))
        give([tied, *own], [values(stage, dp), *[1] * len(own)])
        expected = mean_over(2, lambda dp: values(0, dp) + values(1, dp))
        assert_near(grad_norm(model), exact_norm([expected, torch.ones(973)]), note=options)
        assert_gradients(buffers, [tied], [expected], note=options)
        buffers.zero()
        give([tied, *own], [None, *[1 if stage else None] * len(own)])  # one stage's buffers stay empty
        for _ in range(2):
            assert_gradients(buffers, [tied, *own], [0, *[stage] * len(own)], 0)


def test_a_tied_weight_is_summed_and_counted_once(ranks):
    ranks(4, tied_embedding)


def dense_and_experts():
    dense_mesh, expert_mesh = mesh_of(dp=4), mesh_of(dp=2, ep=2)
    rank, ep = dist.get_rank(), expert_mesh.rank("ep")
    for options in OPTIONS:
        dense, expert = weights((6, 50), (6, 50))
        set_layout(expert, expert_mesh, sharded={"ep": 0})
        dense_buffers = GradBuffers([dense], dense_mesh, **options)
        expert_buffers = GradBuffers([expert], expert_mesh, scale=2 / 4, **options)
        for _ in range(2):
            give([dense, expert], [values(0, rank), None if rank == 3 else values(1, rank)])  # no tokens on 3
        shared = mean_over(4, lambda rank: 2 * values(0, rank))
        experts = [(values(1, 0) + values(1, 2)) / 2, values(1, 1) / 2]
        assert_near(grad_norm([dense, expert], mesh=dense_mesh), exact_norm([shared, *experts]))
        assert_gradients(dense_buffers, [dense], [shared])
        assert_gradients(expert_buffers, [expert], [experts[ep]])


def test_dense_and_expert_buffers(ranks):
    ranks(4, dense_and_experts)


def bad_layouts():
    mesh, model = mesh_of(dp=2, tp=2), nn.Linear(2, 2)
    with pytest.raises(GradkitError, match="several axes"):
        GradBuffers(model, mesh)
    set_layout(model.weight, mesh, sharded="tp")
    with pytest.raises(GradkitError, match="weight is sharded over ranks"):
        GradBuffers(model, mesh, shard=("dp", "tp"))
    set_layout(model.weight, mesh, tied=("dp", "tp"))
    with pytest.raises(GradkitError, match=r"weight is tied or partial .* count twice"):
        GradBuffers(model, mesh, replicate="dp")
    set_layout(model.weight, mesh)
    buffers = GradBuffers(model, mesh, replicate="dp")
    set_layout(model.bias, mesh, partial="tp")
    with pytest.raises(GradkitError, match="layout of bias changed"):
        buffers.finish()


def test_layouts_that_would_mix_or_repeat_elements_raise(ranks):
    ranks(4, bad_layouts)


def converted_dtensors():
    mesh = device_mesh(dp=2, tp=2)
    model = parallelize_module(nn.Linear(4, 4), mesh["tp"], ColwiseParallel())
    buffers = GradBuffers(model, mesh, replicate="dp")
    with pytest.raises(RuntimeError, match=r"Linear\.weight"):
        model.bfloat16()  # it would take away the hooks
    buffers.close()
    assert isinstance(model.bfloat16().weight, DTensor)


def test_a_dtensor_cannot_be_converted_under_its_buffers(ranks):
    ranks(4, converted_dtensors)


def partial_and_tied():
    mesh, (weight,) = mesh_of(pp=2, tp=2), weights((3,))
    weight.data.fill_(dist.get_rank())
    set_layout(weight, mesh, partial="tp", tied="pp")
    buffers = GradBuffers([weight], mesh, replicate=())
    give([weight], [10.0 ** dist.get_rank()])
    assert weight.tolist() == [0.0] * 3
    assert_gradients(buffers, [weight], [1111.0])
    assert_near(grad_norm([weight]), 1111.0 * 3**0.5)


def test_all_ranks_sum_partial_before_tied(ranks):
    ranks(4, partial_and_tied)


def owners_of_uneven_slices():
    mesh = device_mesh(dp=2, tp=2)
    # On the first tensor-parallel rank the first slice is the larger, and on the second it is the smaller.
    whole = [torch.ones(3, 640), torch.ones(2, 960)]
    parameters = [nn.Parameter(distribute_tensor(values, mesh["tp"], [Shard(0)])) for values in whole]
    buffers = GradBuffers(parameters, mesh, shard="dp", split="tensors")
    return [buffers.local_grad(parameter).numel() > 0 for parameter in parameters]


def test_all_slices_of_a_dtensor_have_one_owner(ranks):
    assert ranks(4, owners_of_uneven_slices) == [[True, False]] * 2 + [[False, True]] * 2


def tied_across_stages():
    mesh, model = mesh_of(pp=2), weights(3)
    set_layout(model[0], mesh, tied="pp")
    buffers = GradBuffers(model, mesh)
    give(model, [by_rank(1, 3)])
    assert_gradients(buffers, model, [4], 0)


def test_a_weight_tied_across_stages(ranks):
    ranks(2, tied_across_stages)
