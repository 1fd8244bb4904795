"""Casting, scaling and adding: every row of the table of formulas, on every back end."""

import math

import pytest
import torch

from gradkit.kernels import cast_scale_accumulate_, scale_, use_backend

from .formulas import CASES, ROWS, TYPICAL, assert_rounded_from_fp64, stepwise
from .values import (
    BF16,
    FLOATS,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    LENGTHS,
    assert_same_bits,
    exact,
    label,
    random,
    slow_except,
)

# Numba compiles each pairing. The quick ones have every kernel and every dtype.
QUICK = [*TYPICAL, *(case for case in ROWS if case.dtypes[:2] == (FP32, BF16))]
QUICK += [case for case in CASES if case.name == "add" and case.dtypes == (FP16, FP64)]
each_case = pytest.mark.parametrize("case", slow_except(QUICK, CASES), ids=str)


def check(case, columns, scalar):
    entries = [[tensor.clone() for tensor in entry] for entry in zip(*columns, strict=True)]
    case.run(*columns, scalar)
    for before, (result, *operands) in zip(entries, zip(*columns, strict=True), strict=True):
        assert_rounded_from_fp64(result, case, [exact(tensor) for tensor in before], float(scalar))
        assert_same_bits(result, stepwise(case, before, float(scalar)))
        assert all(map(torch.equal, operands, before[1:]))


@each_case
def test_every_pairing_follows_fp64(device, case):
    check(case, [[random(n, dtype, device) for n in (0, 1, 1031)] for dtype in case.dtypes], 0.3)


@each_case
def test_every_pairing_keeps_nan_inf_denormals_and_signed_zeros(device, case):
    def extremes(dtype):
        info = torch.finfo(dtype)
        magnitudes = torch.tensor(
            [0, 1, info.tiny, info.tiny * info.eps, info.max, math.inf, math.nan], dtype=FP64
        )
        return torch.cat([magnitudes, -magnitudes])[torch.randint(14, (1000,))].to(dtype).to(device)

    tensors = [extremes(dtype) for dtype in case.dtypes]
    expected = stepwise(case, tensors, 1.5)
    case.run(*([tensor] for tensor in tensors), 1.5)
    assert_same_bits(tensors[0], expected)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_lengths_in_one_call_and_alone(device, case):
    columns = [[random(n, dtype, device) for n in [(), *LENGTHS]] for dtype in case.dtypes]
    check(case, columns, -0.7)
    for entry in zip(*columns, strict=True):
        expected = stepwise(case, entry, 0.3)
        case.run(*entry, 0.3)
        assert_same_bits(entry[0], expected)


@pytest.mark.parametrize("scalar_dtype", [*FLOATS, torch.int64], ids=label)
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_the_scalar_may_be_a_tensor(device, case, scalar_dtype):
    for place in {device, "cpu"}:
        scalar = torch.tensor([0.0, 2.3], dtype=FP64).to(place, scalar_dtype)[1]
        check(case, [[random(n, dtype, device) for n in (5, 300)] for dtype in case.dtypes], scalar)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_any_strides_beside_any_others(device, case, layout):
    dst = [LAYOUTS[layout](random(2000, case.dtypes[0], device)) for _ in LAYOUTS]
    operands = [[view(random(2000, dtype, device)) for view in LAYOUTS.values()] for dtype in case.dtypes[1:]]
    check(case, [dst, *operands], 0.3)


def test_one_call_takes_mixed_dtypes_expanded_sources_and_parameters(device):
    dst = [torch.nn.Parameter(torch.ones(2, 3, dtype=dtype, device=device)) for dtype in FLOATS]
    src = [torch.tensor([2, 4, 6], dtype=dtype, device=device).expand(2, 3) for dtype in reversed(FLOATS)]
    cast_scale_accumulate_(iter(dst), iter(src), 0.5)
    assert [tensor.tolist() for tensor in dst] == [[[2, 3, 4]] * 2] * 4


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_all_16_bit_values_and_ties(device, dtype):
    """Each value widens exactly, each tie rounds to even, and its neighbours to the nearer side."""
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(2**16, device=device)
    cast_scale_accumulate_(wide, narrow.to(device), overwrite=True)
    assert_same_bits(wide, narrow.float())

    half_a_step = (narrow.double().roll(-1) - narrow.double()) / 2
    last_tie = narrow.double() + half_a_step.roll(1)  # between the largest value and inf
    ties = (narrow.double() + half_a_step).where(half_a_step.isfinite(), last_tie).float()
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(FP32)  # these round to no NaN
    values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), nans])
    result = torch.empty(len(values), dtype=dtype, device=device)
    cast_scale_accumulate_(result, values.to(device), overwrite=True)
    assert_same_bits(result, values.to(dtype))


def test_a_thousand_bf16_ones_add_up_in_fp32(device):
    total = torch.full((3,), 990.0, device=device)
    for _ in range(10):
        cast_scale_accumulate_(total, torch.ones(3, dtype=BF16, device=device))
    assert total.tolist() == [1000] * 3


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=label)
def test_scaling_complex_tensors(device, dtype):
    values = torch.randn(2, 9, dtype=dtype).to(device)
    expected = values * 0.25
    scale_([values[0], values[1].conj()], 0.25)
    assert torch.equal(values, expected)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP64])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_factor_below_fp32s_range_keeps_its_precision(device, dtype, as_tensor):
    values = torch.tensor([3e38, -1e36, 7e33, 0.0], dtype=dtype)
    for factor in (2.0**-126, 1.1e-38, -1.7e-42, 1.3e-60, 0.0):
        ours, reference = values.to(device, copy=True), values.clone()
        scale_(ours, torch.tensor(factor, dtype=FP64, device=device) if as_tensor else factor)
        with use_backend("reference"):
            scale_(reference, factor)
        assert_same_bits(ours, reference)
        expected = values.double() * factor
        torch.testing.assert_close(ours.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=0)
