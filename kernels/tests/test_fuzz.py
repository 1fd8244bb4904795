"""Seeded lengths, offsets, strides and aliasing. Whole arenas are compared, so a stray write shows."""

import random as draws

import pytest
import torch

from gradkit.kernels import (
    AdamWSettings,
    AdamWTensors,
    adamw_,
    cast_scale_accumulate_,
    int8_bytes,
    pack_int8_,
    scale_,
    sum_int8_,
    sum_of_squares,
    sum_rows_,
    use_backend,
)

from .formulas import ELEMENTWISE, TYPICAL, stepwise
from .values import BF16, FLOATS, FP32, LONG, exact, random, slow_except, sum_error

SEEDS = range(400 if LONG else 4)
GUARD = 64
ARENA = 4000


def draw_view(draw, shape, crowded):
    """Sizes, strides and offset of a view whose elements are distinct."""
    strides, reach = [0] * len(shape), 1
    gaps = draw.random() < 0.4
    for dim in draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else range(len(shape))[::-1]:
        strides[dim] = reach + draw.randrange(3 if gaps else 1)
        reach = strides[dim] * max(shape[dim], 1)
    return shape, strides, GUARD + draw.randrange(3 if crowded else ARENA - 2 * GUARD - reach)


def draw_length(draw):
    return max(1, draw.choice([16, 256, 1024, 4096, 32768]) * draw.randint(0, 2) + draw.randint(-3, 3))


@pytest.mark.parametrize(
    ("seed", "cases"),
    [
        pytest.param(-1, TYPICAL, id="typical"),  # which leaves Numba little to compile
        *(pytest.param(seed, ELEMENTWISE, id=str(seed), marks=pytest.mark.slow) for seed in SEEDS),
    ],
)
def test_entries_act_as_if_run_in_order_however_they_overlap(device, seed, cases):
    draw = draws.Random(seed)
    for _ in range(25):
        case, crowded = draw.choice(cases), draw.random() < 0.3
        shapes = [[draw.randrange(9) for _ in range(draw.randrange(4))] for _ in range(draw.randint(1, 4))]
        views = [[draw_view(draw, shape, crowded) for shape in shapes] for _ in case.dtypes]
        expected = {dtype: torch.randn(ARENA).to(dtype) for dtype in FLOATS}
        arenas = {dtype: arena.to(device, copy=True) for dtype, arena in expected.items()}

        for entry in zip(*views, strict=True):
            tensors = [
                expected[dtype].as_strided(*view) for dtype, view in zip(case.dtypes, entry, strict=True)
            ]
            tensors[0].copy_(stepwise(case, tensors, 0.3))
        columns = zip(case.dtypes, views, strict=True)
        case.run(*([arenas[dtype].as_strided(*view) for view in column] for dtype, column in columns), 0.3)
        assert all(torch.equal(arenas[dtype].cpu(), expected[dtype]) for dtype in FLOATS), (case, views)


@pytest.mark.parametrize("seed", slow_except([0], SEEDS))
def test_no_kernel_touches_the_guard_zones(device, seed):
    draw = draws.Random(seed)
    guards = []

    def guarded(length, dtype=FP32):
        # A NaN guard also shows a stray read, in the results.
        mark, start = (
            (0xFF, 4 * draw.randint(16, 20)) if dtype == torch.uint8 else (torch.nan, draw.randint(64, 80))
        )
        arena = torch.full((start + length + GUARD,), mark, dtype=dtype, device=device)
        guards.extend((zone, zone.clone()) for zone in (arena[:start], arena[start + length :]))
        return arena[start : start + length].copy_(torch.rand(length))

    for length in (draw_length(draw), draw_length(draw)):
        grad, residual, master, mean, variance = (guarded(length) for _ in range(5))
        weight, payload = guarded(length, BF16), guarded(int8_bytes(length), torch.uint8)
        cast_scale_accumulate_(grad, weight, 0.3)
        scale_([grad, residual], 0.5)
        pack_int8_(payload, grad, residual=residual)
        sum_int8_(grad, payload[None], own=payload)
        squares = sum_rows_(grad, guarded(2 * length, BF16).view(2, -1), own=weight)
        adamw_(AdamWTensors([weight], [grad], [mean], [variance], [guarded(1)[0]], [master]), AdamWSettings())

        assert all(tensor.isfinite().all() for tensor in (grad, residual, master, mean, variance, weight))
        expected = pytest.approx(
            exact(grad).square().sum().item(), rel=sum_error(grad.device, grad.dtype, 1e-12)
        )
        assert [squares.item(), sum_of_squares(grad).item()] == [expected] * 2
    assert all(torch.equal(zone.view(torch.uint8), before.view(torch.uint8)) for zone, before in guards)


def test_a_scalar_may_be_an_element_of_what_it_scales(device):
    first, second = torch.full((3,), 2.0, device=device), torch.ones(3, dtype=BF16, device=device)
    scale_([first, second], first[0])
    assert (first.tolist(), second.tolist()) == ([4] * 3, [2] * 3)


def test_views_of_one_memory_in_two_dtypes(device):
    wide = random(1000, FP32, device)
    expected = wide.bfloat16()
    cast_scale_accumulate_(wide.view(BF16)[1000:], wide, overwrite=True)
    assert torch.equal(wide.view(BF16)[1000:], expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_strided_tensors_larger_than_one_staging_copy(backend):
    arena, src = torch.zeros(2, 1100, 2000), torch.randn(1000, 1100, 2).bfloat16().permute(2, 1, 0)
    with use_backend(backend):
        cast_scale_accumulate_(arena[..., ::2], src)
        assert sum_of_squares(arena[..., ::2]).item() == pytest.approx(exact(src).square().sum().item())
    assert torch.equal(arena[..., ::2], src.float())
    assert not arena[..., 1::2].any()
