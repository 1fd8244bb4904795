import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial

from gradkit.clip import clip_grad_value_
from gradkit.norms import total_norm
from testing.layouts import REAL, by_rank, device_mesh, draw_model, placed, with_grad


@pytest.mark.parametrize("dtype", REAL)
def test_the_result_is_torchs(dtype):
    ours, theirs = (with_grad([-3.0, 0.1, 2.0, math.inf, math.nan], dtype) for _ in range(2))
    clip_grad_value_(iter([ours]), 0.7)
    nn.utils.clip_grad_value_(theirs, 0.7)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0, equal_nan=True)


def test_a_bound_past_the_dtypes_range_clamps_nothing():
    parameter = with_grad([60000.0], torch.float16)
    clip_grad_value_(parameter, 1e6)
    assert parameter.grad == 60000


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_entries_with_one_index_are_clamped_as_one(dtype):
    parameter = with_grad(torch.sparse_coo_tensor([[0, 0, 1, 1]], [1.5, 1.5, 5, -4], (3,), dtype=dtype))
    clip_grad_value_(parameter, 2)
    assert (parameter.grad.to_dense().tolist(), parameter.grad.dtype) == ([2, 1, 0], dtype)


def mean_near_the_limit():
    parameter = with_grad(placed([60000.0], device_mesh(dp=2), Partial("avg"), dtype=torch.float16))
    clip_grad_value_(parameter, 40000)
    return total_norm(parameter.grad)


def test_a_partial_mean_does_not_overflow(ranks):
    assert ranks(2, mean_near_the_limit) == [40000, 40000]


def missing_where_the_sum_goes():
    parameter = with_grad([5.0], torch.bfloat16, mesh=device_mesh(tp=2), partial="tp")
    parameter.grad = None
    parameter.grad_dtype = torch.float32
    if by_rank(False, True):
        (5 * parameter).sum().backward()
    clip_grad_value_(parameter, 2)
    return total_norm(parameter.grad)


def test_a_rank_without_a_gradient_gets_one_with_its_layout(ranks):
    assert ranks(2, missing_where_the_sum_goes) == [2, 2]


def clamp_drawn(seeds):
    for seed in seeds:
        _, drawn = draw_model(seed, REAL)
        clip_grad_value_([each.parameter for each in drawn], 0.5)
        for each in drawn:
            if each.parameter is not None and each.grad is None:
                assert each.parameter.grad is None
            elif each.parameter is not None:
                expected, eps = each.cut(each.grad).clamp(-0.5, 0.5), torch.finfo(each.parameter.dtype).eps
                torch.testing.assert_close(
                    each.gradient_now(), expected, rtol=eps, atol=3e-7, msg=f"seed {seed}"
                )


@pytest.mark.parametrize(
    "seeds", [range(400, 408), pytest.param(range(408, 430), marks=pytest.mark.slow)], ids=str
)
def test_drawn_layouts_are_clamped_as_their_sums_are(ranks, seeds):
    ranks(4, clamp_drawn, seeds)
