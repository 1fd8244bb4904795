"""Norms of every order, against fp64 and against values worked out by hand."""

import math

import pytest
import torch

from gradkit.kernels import merge_power_sums, norm_from_power_sums, power_sums, sum_of_squares

from .values import (
    BF16,
    FLOATS,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    LENGTHS,
    exact,
    label,
    random,
    slow_except,
    sum_error,
)

ORDERS = [2.0, 1.0, 0.0, math.inf, -math.inf, 0.5, 3.0, 40.5]
POWERS = [p for p in ORDERS if 0 < p < math.inf]


def norms(groups, p):
    return norm_from_power_sums(power_sums(groups, p), p).tolist()


def close_to(expected, device, dtype=FP64, p=2):
    if p in (1, 2):
        return pytest.approx(expected, rel=sum_error(device, dtype, p * 1e-12) / p, abs=0)
    # A back end may raise values of 32 bits or fewer to an unusual power in fp32.
    return pytest.approx(expected, rel=1e-12 if dtype == FP64 or p not in POWERS else 1e-6, abs=0)


def fp64_norm(tensors, p):
    magnitudes = torch.cat([torch.empty(0), *(exact(tensor).flatten() for tensor in tensors)]).abs()
    if not magnitudes.any():
        return 0.0
    largest = magnitudes.max().item() if p in POWERS else 1.0
    return largest * torch.linalg.vector_norm(magnitudes / largest, p).item()


@pytest.mark.parametrize("dtype", slow_except([FP32, FP64], FLOATS), ids=label)
@pytest.mark.parametrize("p", ORDERS)
def test_each_group_follows_fp64(device, p, dtype):
    lengths = LENGTHS if dtype == FP32 or p == 2 else LENGTHS[:5]
    tensors = [random(length, dtype, device) for length in lengths]
    tensors[4][::3] = 0
    groups = [tensors[:4], [], tensors[4:], tensors[:1], [tensors[1][0]], [tensors[3] * 0]]
    assert norms(groups, p) == close_to([fp64_norm(group, p) for group in groups], device, dtype, p)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("p", ORDERS)
def test_mixed_dtypes_strides_and_complex_values(device, p):
    views = [view(random(2000, FLOATS[i % 4], device)) for i, view in enumerate(LAYOUTS.values())]
    views.append(random(3, FP32, device).expand(4, 3))
    waves = torch.randn(6, 5, dtype=torch.complex64).to(device)
    magnitudes = waves.to(torch.complex128).abs()
    result = norms([views, [waves.t().conj(), waves[:, 1], views[0]]], p)
    assert result == close_to(
        [fp64_norm(views, p), fp64_norm([magnitudes, magnitudes[:, 1], views[0]], p)], device, FP32, p
    )


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (FP16, 60000),
        (FP16, 2.0**-24),
        (BF16, 2.0**127),
        (FP32, 1e25),
        (FP32, 1e-30),
        (FP32, 2.0**-149),
        (FP64, 1e300),
        (FP64, 1e-300),
        (FP64, 2.0**-1030),
    ],
    ids=label,
)
@pytest.mark.parametrize("p", POWERS)
def test_nothing_overflows_or_underflows_where_the_norm_fits(device, p, dtype, value):
    values = torch.full((4,), -value, dtype=dtype, device=device)
    group = [values[:1], torch.zeros_like(values), values[1:]]
    assert norms([group], p) == close_to([-values[0].item() * 4 ** (1 / p)], device, dtype, p)


def test_the_largest_fp64_value_and_a_tiny_order(device):
    largest = torch.finfo(FP64).max
    for p in POWERS:
        assert norms([[torch.tensor([largest, 0], dtype=FP64, device=device)]], p) == close_to(
            [largest], device
        )
    assert norms([[torch.full((10_000,), 1e-300, dtype=FP64, device=device)]], 0.01) == close_to(
        [1e100], device
    )


@pytest.mark.parametrize("dtype", slow_except([FP32], [BF16, FP32, FP64]), ids=label)
@pytest.mark.parametrize("p", ORDERS[:-2])
def test_nan_and_inf_reach_the_norm_of_their_group_only(device, p, dtype):
    groups = [[random(300, dtype, device), random(9, dtype, device)] for _ in range(5)]
    groups[0][0][0] = groups[1][1][-1] = math.nan
    groups[2][0][299], groups[3][1][0] = math.inf, -math.inf
    result = norms(groups, p)
    assert all(map(math.isnan, result[:2]))
    assert all(norm == math.inf if p > 0 else math.isnan(norm) for norm in result[2:4])
    assert result[4] == close_to(fp64_norm(groups[4], p), device, dtype, p)


@pytest.mark.parametrize("p", ORDERS)
def test_merged_parts_give_the_norm_of_the_whole(device, p):
    parts = [[random(50, FP64, device) * 1e-200], [], [random(7, FP64, device) * 1e-190]]
    merged = merge_power_sums(power_sums(parts, p), p)
    assert norm_from_power_sums(merged, p).item() == close_to(fp64_norm(parts[0] + parts[2], p), device)


def test_the_sum_of_squares_is_fp64(device):
    values = torch.full((2**17,), 0.01, device=device)
    squares = sum_of_squares([values, torch.ones(1000, dtype=BF16, device=device)])
    assert (squares.dtype, squares.shape, squares.device) == (FP64, (), values.device)
    assert squares.item() == pytest.approx(
        values[0].item() ** 2 * 2**17 + 1000, rel=sum_error(device, FP32, 1e-12)
    )


def test_no_values_have_a_norm_of_zero():
    assert sum_of_squares([]).item() == 0
    assert power_sums([], 2.0).shape == (0, 2)
