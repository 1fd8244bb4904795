"""AdamW on narrow state, against fp64 arithmetic on what `formats/definition.py` says the bits mean."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from gradkit.kernels import AdamWSettings, GradkitError, use_backend
from gradkit.kernels.internal import (
    StepScalars,
    formats,
    join_master_,
    split_master_,
)
from testing.adamw import PreparedAdamW

from .narrow_state import INT8, INT16, assert_same, everything, fresh, moment_of, spacing, value_of
from .values import BF16, FP16, FP32

MASTERS = [(BF16, FP32), (BF16, INT16), (BF16, INT8), (BF16, None), (FP16, INT8), (FP16, None), (FP32, None)]
# Every piece, in as few kernels as that takes. The step's tests run all pairings.
PAIRINGS = [(*master, moment) for master, moment in zip(MASTERS, itertools.cycle([INT8, BF16, INT8]))]
SETTINGS = AdamWSettings(lr=0.01, beta1=0.8, beta2=0.6, eps=1e-3, weight_decay=0.1)


def each_of(pairings):
    """Two are quick: between them they have both remainders and both narrow moments."""
    marked = [pytest.param(p, marks=() if p in PAIRINGS[1:3] else pytest.mark.slow) for p in pairings]
    return pytest.mark.parametrize("pairing", marked, ids=lambda each: str(each).replace("torch.", ""))


each_pairing = each_of(PAIRINGS)


def update(tensors, settings=SETTINGS, factor=1.0, skip=None):
    PreparedAdamW(lean=True)(tensors, settings, StepScalars.of(factor, skip))


def check_steps(tensors, master):
    for step, size in enumerate((1.0, 0.1, 0.5), 1):
        expected = []
        for index, grad in enumerate(tensors.grads):
            grad.copy_(torch.randn(grad.shape) * size * 10 ** (-3 * torch.rand(grad.shape)))
            scaled = grad.cpu().double() * 0.5
            mean = 0.8 * moment_of(tensors, 0, index)[0] + 0.2 * scaled
            peak = variance = 0.6 * moment_of(tensors, 1, index)[0] + 0.4 * scaled**2
            if tensors.max_exp_avg_sqs:
                peak = torch.maximum(variance, moment_of(tensors, 2, index)[0])
            change = 0.01 * mean / (1 - 0.8**step) / ((peak / (1 - 0.6**step)).sqrt() + 1e-3)
            expected.append((value_of(tensors, index) * (1 - 0.001) - change, mean, variance, peak))
        update(tensors, factor=0.5)
        for index, (value, *moments) in enumerate(expected):
            room = spacing(tensors.weights[index].cpu()) * {None: 1, INT8: 2**-8}.get(master, 0)
            assert ((value_of(tensors, index) - value).abs() <= room + 3e-7 * value.abs() + 1e-8).all()
            for which, moment in enumerate(moments[: 3 if tensors.max_exp_avg_sqs else 2]):
                found, room = moment_of(tensors, which, index)
                assert ((found - moment).abs() <= room + 1e-6 * moment.abs() + 1e-8 * (which == 0)).all()


@each_pairing
def test_each_step_stores_a_neighbour_of_the_fp64_result(device, pairing):
    weights = [torch.randn(length + 1).to(device, pairing[0])[1:] for length in (0, 1, 63, 65, 300)]
    check_steps(fresh([*weights, torch.randn(4200).to(device, pairing[0])], *pairing[1:]), pairing[1])


@pytest.mark.slow
def test_amsgrad_keeps_its_peak_in_the_same_format(device):
    check_steps(fresh([torch.randn(2100).to(device, BF16)], INT8, INT8, amsgrad=True), INT8)


@pytest.mark.slow_when_interpreted
@each_pairing
def test_back_ends_draw_the_same_bits_however_a_tensor_is_cut_between_blocks(device, pairing):
    weight, grad = torch.randn(4500).to(pairing[0]), torch.randn(4500)
    whole = fresh([weight.clone()], *pairing[1:])
    cut = fresh([part.to(device, copy=True) for part in weight.split([192, 4308])], *pairing[1:])
    cut = replace(cut, random_offsets=[whole.random_offsets[0], whole.random_offsets[0] + 192])
    # Numbers for which every coefficient is exact, so that all back ends do the same arithmetic.
    settings = AdamWSettings(lr=2**-12, beta1=0.0, beta2=0.0, eps=0.25, weight_decay=0.5)
    for size in (1.0, 0.3):
        update(replace(cut, grads=list((grad * size).to(device).split([192, 4308]))), settings)
        with use_backend("cpu"):
            update(replace(whole, grads=[grad * size]), settings)
    for name in ("weights", "masters", "exp_avgs", "exp_avg_sqs"):
        if getattr(whole, name):  # torch's own square root may be one bit off
            differing = torch.cat(getattr(cut, name)).cpu() != getattr(whole, name)[0]
            assert differing.float().mean() < 0.002, name


@each_pairing
def test_a_skipped_step_changes_nothing(device, pairing):
    tensors = fresh([torch.randn(200).to(device, pairing[0])], *pairing[1:])
    tensors.grads[0].normal_()
    update(tensors)
    tensors.grads[0].fill_(math.nan)
    before = everything(tensors)
    update(tensors, skip=torch.tensor(True, device=device))
    assert_same(everything(tensors), before)


@pytest.mark.slow_when_interpreted
@each_pairing
@pytest.mark.parametrize("fault", [math.nan, math.inf, 1e30])
def test_what_is_not_finite_never_hides_in_a_block(device, pairing, fault):
    tensors = fresh([torch.ones(200, dtype=pairing[0], device=device)], *pairing[1:])
    tensors.grads[0].fill_(1.0)[70] = fault  # the square of 1e30 overflows
    update(tensors)
    tensors.grads[0].fill_(1.0)
    update(tensors)
    assert not moment_of(tensors, 1)[0][70].isfinite()
    assert value_of(tensors)[70].isnan() or (fault == 1e30 and pairing[2] != INT8)
    healthy = value_of(tensors)[[*range(64), *range(128, 200)]]
    assert ((healthy < 0.995) & (healthy > 0.96)).all()


@pytest.mark.slow_when_interpreted
@each_of(PAIRINGS[1:6])
def test_every_weight_survives_beside_any_old_remainder(device, pairing):
    dtype, master, _ = pairing
    every = torch.arange(-(2**15), 2**15, 1 if device == "cuda" else 8).short().view(dtype)
    tensors = fresh([every.to(device, copy=True)], *pairing[1:])
    if master:
        tensors.masters[0].random_(torch.iinfo(master).min, torch.iinfo(master).max)
        tensors.masters[0][len(every) // 2] = -100  # beside 0
    update(tensors, replace(SETTINGS, lr=0.0))
    assert_same(tensors.weights, [every])


@each_of(PAIRINGS[1:6])
@pytest.mark.parametrize("start", [1.0, -1e-6])
def test_updates_far_below_the_last_bit_add_up(pairing, start):
    weight = torch.full((4096,), start, dtype=pairing[0])
    tensors, first, last_bit = fresh([weight], *pairing[1:]), weight[0].item(), spacing(weight)[0].item()
    tensors.grads[0].fill_(-math.copysign(1, start))
    prepared = PreparedAdamW(lean=True)
    for _ in range(2048):  # across two ties
        prepared(tensors, AdamWSettings(last_bit / 1024, 0.0, 0.0, 0.0, 0.0), StepScalars.of(1.0, None))
    moved = (value_of(tensors).abs() - abs(first)) / last_bit
    assert moved.mean().item() == pytest.approx(2, abs=0.08 if pairing[1] is None else 0.005)


@pytest.mark.slow
@pytest.mark.parametrize("pairing", PAIRINGS[1:3], ids=str)
@pytest.mark.parametrize("size", [1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_the_second_moment_follows_gradients_that_fall_tenfold(pairing, size, noise):
    tensors, prepared = fresh([torch.zeros(2048, dtype=BF16)], *pairing[1:]), PreparedAdamW(lean=True)
    sizes, exact = size * torch.randn(2048).mul(0.5).exp(), torch.zeros(2048, dtype=torch.float64)
    for step in range(6000):
        grad = torch.mul(sizes, torch.randn(2048) if noise else 1, out=tensors.grads[0])
        grad *= 1 if step < 2000 else 0.1
        exact.lerp_(grad.double() ** 2, 0.001)
        prepared(tensors, AdamWSettings(), StepScalars.of(1.0, None))
    assert (moment_of(tensors, 1)[0] / exact).median().item() == pytest.approx(1, abs=0.03)


def test_a_small_gradient_beside_a_large_one_takes_no_huge_step():
    tensors, prepared = fresh([torch.zeros(6400)], None, INT8), PreparedAdamW(lean=True)
    sizes, largest = 10 ** (-9 * torch.rand(6400)), 0.0
    for step in range(300):
        tensors.grads[0].copy_(sizes * torch.randn(6400) * (step < 200))
        before = tensors.weights[0].clone()
        prepared(tensors, AdamWSettings(1.0, eps=1e-20, weight_decay=0.0), StepScalars.of(1.0, None))
        largest = max(largest, (tensors.weights[0] - before).abs().max().item())
        assert tensors.exp_avg_sqs[0].all()
    assert largest < 3  # fp32 moments reach about 1


def test_random_bits_are_uniform_and_independent_between_steps_neighbours_and_uses():
    first, second = (formats.random_bits(2**32 - 9, 1 << 18, torch.tensor(step)) for step in (5.0, 6.0))
    streams = torch.stack([*first, *second, first.weight.roll(1), first.mean.roll(64)]).double() / 65536
    assert (streams.mean(1) - 0.5).abs().max() < 0.003
    assert (torch.corrcoef(streams) - torch.eye(8)).abs().max() < 0.01


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_tensors_that_lie_otherwise_give_the_same_bits(backend):
    weight, grad = torch.randn(33, 50).to(BF16), torch.randn(33, 50)
    plain, odd = (fresh([weight.clone()], INT8, INT8) for _ in range(2))
    with_gaps = torch.zeros(33, 100, dtype=BF16)[:, ::2].copy_(weight)
    odd = replace(odd, weights=[with_gaps], grads=[grad.T.contiguous().T])
    plain.grads[0].copy_(grad)
    with use_backend(backend):
        for tensors in (plain, odd, plain, odd):
            update(tensors)
    assert_same(everything(odd), everything(plain))


@each_of(PAIRINGS[1:5])
def test_a_value_splits_into_neighbours_and_joins_again_with_any_strides(device, pairing):
    dtype, master, _ = pairing
    value = (torch.randn(33, 70) * 10 ** (-7 * torch.rand(33, 70))).to(device)
    tensors = fresh([torch.zeros(70, 33, dtype=dtype, device=device).T], master, FP32)
    weight, remainder = tensors.weights[0], tensors.masters and tensors.masters[0]
    split_master_(value, weight, remainder, torch.tensor(3.0, device=device), 2**32 + 77)
    error = (
        (value_of(tensors) - value.cpu()) / spacing(weight.cpu()) * {None: 1, INT8: 256, INT16: 65536}[master]
    )
    assert error.abs().max() < (1 if master != INT16 else 1e-9)
    assert error.mean().abs() < 0.03
    random = formats.random_bits(77, value.numel(), torch.tensor(3.0)).weight.view(value.shape)
    assert torch.equal(weight.cpu(), formats.split(value.cpu(), dtype, master, random)[0])
    if master:
        join_master_(value, weight, remainder)
        assert torch.equal(value.cpu().double(), value_of(tensors))


def test_a_whole_master_gives_way_to_a_weight_from_outside_in_place(device):
    master = torch.randn(2100).to(device)
    weight, expected = master.bfloat16(), master.clone()
    weight[::3] = expected[::3] = 17.0
    join_master_(master, weight, master)
    assert torch.equal(master, expected)


def test_what_is_no_format_is_refused_with_nothing_changed():
    tensors = fresh([torch.randn(200).to(BF16)], INT8, INT8)
    before = everything(tensors)
    for wrong in (
        replace(tensors, scales=[None] * 3),
        replace(tensors, scales=[tensors.scales[0], [torch.zeros(3)], None]),
        replace(tensors, exp_avg_sqs=[torch.zeros(200, dtype=INT8)]),
        fresh([torch.randn(200).half()], INT16, FP32),
    ):
        with pytest.raises(GradkitError, match=r"scale|format"):
            update(wrong)
    assert_same(everything(tensors), before)
