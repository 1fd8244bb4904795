"""Norms of tensors that are spread over real ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, Partial, Replicate, Shard

from gradkit.core import GradkitError, Mesh, set_layout
from gradkit.norms import NonFiniteNormError, grad_norm, total_norm
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh, draw_model, exact_norm, placed, with_grad


def sharded(*parts, shape=None):
    return placed(by_rank(*parts), device_mesh(dp=2), Shard(0), shape=shape)


def largest_beside_a_nan():
    return total_norm(sharded([1.0], [math.nan]), math.inf)


def largest_beside_an_empty_shard():
    return total_norm(sharded([-7.0], [], shape=(1,)), math.inf)


def smallest_beside_an_empty_shard():
    return total_norm(sharded([-7.0], [], shape=(1,)), -math.inf)


def two_meshes():
    return total_norm(
        [placed([3.0], device_mesh(dp=2), Replicate()), placed([4.0], device_mesh(tp=2), Replicate())]
    )


def dtensor_and_plain():
    return total_norm([placed([3.0], device_mesh(dp=2), Replicate()), torch.tensor([4.0])])


def sharded_and_replicated():
    return total_norm([sharded([1.0], [2.0]), placed([2.0], device_mesh(dp=2), Replicate())])


def tied_across_stages():
    return grad_norm(with_grad([3.0, 4.0], mesh=device_mesh(pp=2), tied="pp"))


def an_expert_without_gradient():
    expert = with_grad([3.0], mesh=device_mesh(ep=2), sharded="ep")
    expert.grad = by_rank(expert.grad, None)
    return grad_norm(expert)


def a_rank_without_experts():
    mesh = device_mesh(ep=2)
    return grad_norm(by_rank([with_grad([3.0], mesh=mesh, sharded="ep")], []), mesh=mesh)


def bf16_partial_dtensor():
    return total_norm(placed(by_rank([256.0], [1.0]), device_mesh(tp=2), Partial(), dtype=torch.bfloat16))


def bf16_partial_plain_tensor():
    values = torch.tensor(by_rank([256.0], [1.0]), dtype=torch.bfloat16)
    set_layout(values, device_mesh(tp=2), partial="tp")
    return total_norm(values)


def the_weights_of_a_parameter_with_partial_gradients():
    return total_norm(with_grad([0.0] * 4, mesh=device_mesh(tp=2), partial="tp"))


def a_whole_partial_gradient_of_a_sharded_parameter():
    parameter = nn.Parameter(sharded([0.0], [0.0]))
    parameter.grad = placed(by_rank([1.0, 1.0], [2.0, 3.0]), device_mesh(dp=2), Partial())
    return grad_norm(parameter)


def a_plain_main_grad_of_a_dtensor():
    parameter = nn.Parameter(sharded([0.0], [0.0]))
    parameter.main_grad = torch.tensor(by_rank([3.0], [4.0]))
    return grad_norm(parameter)


def a_collective_still_in_flight():
    return total_norm(sharded([3.0], [4.0]).redistribute(placements=[Replicate()], async_op=True))


def an_empty_stage():
    return grad_norm(by_rank([], [with_grad([3.0, 4.0])]), mesh=device_mesh(pp=2))


def stages_of_different_dtypes():
    norm = grad_norm(with_grad([0.1], by_rank(torch.float64, torch.bfloat16)), pipeline=dist.group.WORLD)
    assert norm.dtype == torch.float64
    return norm


def a_pipeline_switched_off():
    return grad_norm(with_grad([3.0, 4.0]), mesh=device_mesh(pp=2), pipeline=())


def two_replicas_of_shards():
    return total_norm(
        placed(by_rank([3.0], [4.0], [3.0], [4.0]), device_mesh(dp=2, tp=2), Replicate(), Shard(0))
    )


def sub_meshes_that_only_cross():
    mesh = device_mesh(dp=2, tp=2)
    along_dp = placed(by_rank([1.0], [1.0], [2.0], [2.0]), mesh["dp"], Shard(0))
    return total_norm([along_dp, placed(by_rank([2.0], [4.0], [2.0], [4.0]), mesh["tp"], Shard(0))])


def a_sub_mesh_alone_stays_within_itself():
    norm = total_norm(placed(by_rank([3.0], [4.0], [6.0], [8.0]), device_mesh(dp=2, tp=2)["tp"], Shard(0)))
    return norm / by_rank(1, 1, 2, 2)


def an_empty_stage_beside_a_sharded_one():
    mesh = device_mesh(pp=2, dp=2)
    shard = placed(by_rank([3.0], [4.0], [0.0], [0.0]), mesh["dp"], Shard(0))
    return total_norm(by_rank([shard], [shard], [], []), pipeline=mesh["pp"])


def tied_across_the_outer_two_of_four_stages():
    mesh, ends = device_mesh(stage=4), dist.new_group([0, 3])
    parameters = [with_grad([2.0])]
    if dist.get_rank() in (0, 3):
        parameters.append(with_grad([3.0], mesh=mesh, tied=ends))
    return grad_norm(parameters, mesh=mesh, pipeline="stage")


def dense_and_expert_groups_that_overlap():
    grid = device_mesh(edp=2, ep=2)
    groups = {"dp": dist.group.WORLD, "ep": grid.get_group("ep"), "edp": grid.get_group("edp")}
    mesh = Mesh.from_groups(groups, whole=dist.group.WORLD)
    expert = with_grad(by_rank([1.0], [2.0], [1.0], [2.0]), mesh=mesh, sharded="ep")
    return grad_norm([with_grad([2.0]), expert], mesh=mesh)


CASES = [
    (2, largest_beside_a_nan, math.nan),
    (2, largest_beside_an_empty_shard, 7),
    (2, smallest_beside_an_empty_shard, 7),
    (2, two_meshes, 5),
    (2, dtensor_and_plain, 5),
    (2, sharded_and_replicated, 3),
    (2, tied_across_stages, 5),
    (2, an_expert_without_gradient, 3),
    (2, a_rank_without_experts, 3),
    (2, bf16_partial_dtensor, 257),
    (2, bf16_partial_plain_tensor, 257),
    (2, the_weights_of_a_parameter_with_partial_gradients, 2),
    (2, a_whole_partial_gradient_of_a_sharded_parameter, 5),
    (2, a_plain_main_grad_of_a_dtensor, 5),
    (2, a_collective_still_in_flight, 5),
    (2, an_empty_stage, 5),
    (2, stages_of_different_dtypes, math.hypot(0.1, 0.10009765625)),
    (2, a_pipeline_switched_off, 5),
    (4, two_replicas_of_shards, 5),
    (4, sub_meshes_that_only_cross, 5),
    (4, a_sub_mesh_alone_stays_within_itself, 5),
    (4, an_empty_stage_beside_a_sharded_one, 5),
    (4, tied_across_the_outer_two_of_four_stages, 5),
    (4, dense_and_expert_groups_that_overlap, 3),
]


@pytest.mark.parametrize(("size", "case", "expected"), CASES, ids=[case[1].__name__ for case in CASES])
def test_every_rank_gets_the_norm(ranks, size, case, expected):
    assert [norm.item() for norm in ranks(size, case)] == pytest.approx([expected] * size, 1e-12, nan_ok=True)


def drawn_norms(seeds):
    results = []
    for seed in seeds:
        world, drawn = draw_model(seed)
        parameters = [each.parameter for each in drawn]
        grads = [each.grad for each in drawn if each.grad is not None]
        for p in (2, [1, 0.5, 3.5, 0, math.inf, -math.inf][seed % 6]):
            norm = grad_norm(parameters, p, mesh=world)
            # The parts are summed in fp32, whose rounding is all there is where they nearly cancel.
            floor = 3e-7 if any(each.partial_ranks for each in drawn) and p else 0
            assert norm.item() == pytest.approx(exact_norm(grads, p), rel=1e-6, abs=floor), (seed, p)
            results.append((norm.item().hex(), norm.dtype))
    return results


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 120), marks=pytest.mark.slow)], ids=str)
def test_drawn_layouts_match_fp64_and_agree_to_the_bit(ranks, seeds):
    first, *others = ranks(4, drawn_norms, seeds)
    assert others == [first] * 3


def collectives_of_norms():
    mesh = device_mesh(dp=2, tp=2)
    values = [placed(torch.ones(2, 2), mesh, *placements) for placements in [(Shard(0), Shard(1))] * 20]
    values += [placed([1.0], mesh["tp"], Shard(0)), placed([1.0], device_mesh(ep=4), Shard(0)), torch.ones(1)]
    over_tp = [
        placed([1.0], mesh, Shard(0), Partial(kind), dtype=torch.bfloat16) for kind in ("sum", "avg") * 5
    ]
    over_both = [placed([1.0], mesh, Partial(), Partial())]
    records = []
    for tensors, given in [
        ([torch.ones(1)], None),
        (values, None),
        (values, mesh),
        (values + over_tp, mesh),
        (values + over_tp + over_both, mesh),
    ]:
        with record_collectives() as calls:
            total_norm(tensors, mesh=given)
        records.append(sorted((call.name, len(call.ranks), call.dtype) for call in calls))
    return records


def test_a_norm_costs_one_collective_and_one_for_each_partial_layout(ranks):
    gather = ("all_gather", 4, torch.float64)
    over_tp, over_both = ("all_reduce", 2, torch.float32), ("all_reduce", 4, torch.float32)
    expected = [[], [gather], [gather], [gather, over_tp], [gather, over_tp, over_both]]
    assert ranks(4, collectives_of_norms) == [expected] * 4


def raise_together():
    with pytest.raises(NonFiniteNormError):
        total_norm(sharded([1.0], [math.inf]), error_if_nonfinite=True)
    return total_norm(sharded([3.0], [4.0]), error_if_nonfinite=True)


def test_error_if_nonfinite_raises_on_all_ranks_and_leaves_them_in_step(ranks):
    assert ranks(2, raise_together) == [5, 5]


def refusals():
    mesh, rank = device_mesh(dp=2, tp=2), dist.get_rank()
    partial = placed([1.0], mesh["tp"], Partial())
    halves = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])]
    for tensor, options, message in [
        (placed([1.0], mesh["dp"], Shard(0)), {"mesh": mesh["tp"]}, "Tensor 1.*outside the mesh"),
        (placed([1.0], mesh, Replicate(), Replicate()), {"mesh": mesh["tp"]}, "Tensor 1.*outside the mesh"),
        (placed([1.0], mesh["dp"], Partial("max")), {}, "Tensor 1.*placement.*not supported"),
        (torch.linalg.vector_norm(placed([1.0], mesh["tp"], Shard(0))), {}, "placement.*not supported"),
        (placed([1.0], halves[rank < 2], Replicate()), {"mesh": mesh}, f"Rank {rank} is not in"),
        (torch.ones(1), {"mesh": mesh, "pipeline": "pp"}, "Unknown axis 'pp'"),
        (torch.ones(1, dtype=torch.int64), {}, "Tensor 1.*int64"),
    ]:
        with record_collectives() as calls, pytest.raises(GradkitError, match=message):
            total_norm([partial, tensor], **options)
        assert not calls


def test_bad_layouts_raise_before_anything_is_sent(ranks):
    ranks(4, refusals)
