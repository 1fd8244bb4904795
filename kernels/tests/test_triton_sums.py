"""Triton sums magnitudes and squares in fp32. Hard inputs must stay within the bound that the docs state."""

import math

import pytest
import torch

from gradkit.kernels import power_sums, sum_rows_, use_backend

from .values import BF16, FP16, FP32, FP64, TRITON_SUM_ERROR, label, random, slow_except

pytest.importorskip("triton")

from gradkit.kernels.triton.launch import INTERPRETED

DEVICE = "cpu" if INTERPRETED else "cuda"
LENGTH = 8192 + 1500  # whole tiles, then a masked one of more than a frame


@pytest.fixture(autouse=True)
def _on_triton():
    with use_backend("triton"):
        yield


def total_of(p):
    def total(values):
        scale, total = power_sums([[values]], p)[0].tolist()
        return total * scale**p

    return total


def squares_of_a_row(values):
    return sum_rows_(torch.empty_like(values), values[None], overwrite=True).item()


each_sum = pytest.mark.parametrize(
    ("total", "p"), [(total_of(1), 1), (total_of(2), 2), (squares_of_a_row, 2)], ids=["p=1", "p=2", "rows"]
)
each_dtype = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=label)


def hard_inputs(dtype, p):
    info, uniform = torch.finfo(dtype), torch.rand(LENGTH, dtype=FP64)

    def among(rest, first):
        return torch.full((LENGTH,), rest, dtype=FP64).index_fill(0, torch.tensor([0, 8192]), first)

    low, high = math.log2(info.tiny * info.eps), math.log2(info.max)
    # In a running fp32 sum that starts at 1, each of these would be lost, or count double.
    lost, doubled = ((2**-24 * factor) ** (1 / p) for factor in (0.98, 1.02))
    return {
        "the largest": among(-info.max, info.max),
        "near the largest": info.max * (1 - uniform / 2),
        "the least": among(2**low, 0.0),
        "subnormal": info.tiny * uniform,
        "either side of normal": info.tiny * uniform * 4,
        "every exponent": 2 ** (low + (high - low) * uniform),
        "the largest among the least": among(2**low, info.max),
        "lost beside a large one": among(lost * 1024, 1024.0),
        "doubled beside a large one": among(doubled * 1024, 1024.0),
        "constant": among(0.1, 0.1),
        "zero": among(0.0, -0.0),
        "a tiny tile after an empty one": (torch.arange(LENGTH) >= 8192) * uniform * info.tiny,
    }


@pytest.mark.slow
@each_sum
@each_dtype
def test_hard_inputs_stay_within_the_bound(total, p, dtype):
    for name, values in hard_inputs(dtype, p).items():
        stored = values.to(dtype)
        expected = math.fsum((stored.double().abs() ** p).tolist())
        assert math.isfinite(expected), name
        assert total(stored.to(DEVICE)) == pytest.approx(expected, rel=TRITON_SUM_ERROR, abs=0), name


@each_sum
@pytest.mark.parametrize("beside", slow_except([3e38], [0.0, 1e-45, 3e38]))
@pytest.mark.parametrize("place", [5, LENGTH - 1])
def test_nan_and_inf_come_through(total, p, beside, place):
    values = torch.full((LENGTH,), beside, device=DEVICE)
    values[place] = -math.inf
    assert total(values) == math.inf
    values[place - 1] = -math.nan
    assert math.isnan(total(values))


@pytest.mark.slow
@each_sum
def test_a_power_of_two_changes_no_bit_of_the_sum(total, p):
    values = random(LENGTH, FP32, DEVICE)
    assert [total(values * 2.0**k) / 2.0 ** (k * p) for k in (-90, 0, 110)] == [total(values)] * 3


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("p", [1, 2])
def test_a_norm_does_not_depend_on_where_its_tensor_lies(p, dtype):
    shifted = random(LENGTH + 1, dtype, DEVICE)[1:]
    assert total_of(p)(shifted) == pytest.approx(total_of(p)(shifted.clone()), rel=1e-14)
