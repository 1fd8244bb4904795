import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

from gradkit.clip import clip_grad_norm_, clip_grad_norms_, clip_grads_with_norm_
from gradkit.norms import NonFiniteNormError
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh, draw_model, exact_norm, placed, with_grad


def test_a_generator_is_both_measured_and_clipped():
    parameter = with_grad([3.0, 4.0])
    assert clip_grad_norm_(iter([parameter]), 1) == 5
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("p", [2, 1, 3, "inf"])
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e6, math.inf])
def test_the_result_is_torchs(p, max_norm):
    torch.manual_seed(0)
    grads = [torch.randn(5, 3), torch.randn(7), torch.randn(()), torch.randn(2, dtype=torch.complex64)]
    ours, theirs = ([with_grad(grad.clone()) for grad in grads] for _ in range(2))
    norms = clip_grad_norm_(ours, max_norm, p, True, True), nn.utils.clip_grad_norm_(theirs, max_norm, p)
    torch.testing.assert_close(*norms, rtol=3e-7, atol=0)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_factor_is_not_rounded_to_16_bits(dtype):
    values = torch.linspace(100, 60000, 500).to(dtype)
    parameter = with_grad(values.clone())
    clip_grad_norm_(parameter, 0.777)
    factor = 0.777 / (exact_norm([values]) + 1e-6)
    assert torch.equal(parameter.grad, (values.float() * factor).to(dtype))


def test_a_norm_past_fp32_still_clips():
    parameter = with_grad([3e38] * 4)
    assert clip_grad_norm_(parameter, 1e3) == math.inf
    assert parameter.grad.tolist() == pytest.approx([500] * 4)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_main_gradients_are_scaled_in_place():
    sparse, mixed = with_grad(torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (2,))), with_grad([9.0])
    mixed.main_grad = torch.tensor([4.0])
    assert clip_grad_norm_([sparse, mixed], 1) == 5
    assert [*sparse.grad.to_dense(), *mixed.main_grad, *mixed.grad] == pytest.approx([0, 0.6, 0.8, 9])


def test_a_nan_reaches_every_gradient_unless_it_is_an_error():
    good, bad = with_grad([1.0]), with_grad([math.nan])
    with pytest.raises(NonFiniteNormError):
        clip_grad_norm_([good, bad], 0.1, error_if_nonfinite=True)
    with pytest.raises(NonFiniteNormError, match="'bad'"):
        clip_grad_norms_({"good": good, "bad": bad}, 0.1, error_if_nonfinite=True)
    assert good.grad == 1
    assert clip_grad_norm_([good, bad], 0.1).isnan()
    assert good.grad.isnan()


@pytest.mark.parametrize("known", [10.0, 10, torch.tensor(10.0), torch.tensor([10.0], dtype=torch.bfloat16)])
def test_a_known_norm_is_used_as_given(known):
    parameter = with_grad([3.0, 4.0])
    clip_grads_with_norm_(parameter, 1, known)
    assert parameter.grad.tolist() == pytest.approx([0.3, 0.4])


def pipeline_stages():
    parameter = with_grad(by_rank([3.0], [4.0]))
    clip_grad_norm_(parameter, 1, mesh=device_mesh(pp=2))
    return parameter.grad.item()


def test_pipeline_stages_share_one_factor(ranks):
    assert ranks(2, pipeline_stages) == pytest.approx([0.6, 0.8])


def norm_from_torch():
    parameter = with_grad(placed(by_rank([3.0], [4.0]), device_mesh(dp=2), Shard(0)))
    clip_grads_with_norm_(parameter, 1, nn.utils.get_total_norm([parameter.grad]))
    return parameter.grad.to_local().item()


def test_a_known_norm_may_be_a_partial_dtensor(ranks):
    assert ranks(2, norm_from_torch) == pytest.approx([0.6, 0.8])


def groups_of_shards():
    mesh = device_mesh(tp=2)
    groups = {name: with_grad(by_rank([3.0], [4.0]), mesh=mesh, sharded="tp") for name in "abc"}
    with record_collectives() as calls:
        norms = clip_grad_norms_(groups, {"a": 1, "b": 2, "c": math.inf}, names=list(groups), mesh=mesh)
    assert (calls.names, norms) == (["all_gather"], {"a": 5, "b": 5, "c": 5})
    return [parameter.grad.item() for parameter in groups.values()]


def test_each_group_is_clipped_by_its_own_norm_from_one_collective(ranks):
    assert ranks(2, groups_of_shards) == [pytest.approx([0.6, 1.2, 3]), pytest.approx([0.8, 1.6, 4])]


def clip_drawn(seeds):
    fired = 0
    for seed in seeds:
        world, drawn = draw_model(seed)
        factor = min(1, 2 / (exact_norm([each.grad for each in drawn if each.grad is not None]) + 1e-6))
        fired += factor < 1
        clip_grad_norm_([each.parameter for each in drawn], 2, mesh=world)
        for each in drawn:
            if each.local is None:
                assert each.parameter is None or each.parameter.grad is None
                continue
            now, limits = each._replace(partial_ranks=[]).gradient_now(), torch.finfo(each.parameter.dtype)
            rtol, atol = max(limits.eps, 1e-6), limits.eps * limits.tiny
            torch.testing.assert_close(now, each.local * factor, rtol=rtol, atol=atol, msg=f"seed {seed}")
    return fired


def test_drawn_layouts_are_scaled_by_the_fp64_factor(ranks):
    assert min(ranks(4, clip_drawn, range(300, 340))) > 20
