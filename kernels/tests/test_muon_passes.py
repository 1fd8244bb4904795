"""Muon's two passes on every back end, against fp64."""

import math

import pytest
import torch

from gradkit.kernels.internal import (
    Momenta,
    PreparedMomenta,
    PreparedUpdate,
    StepScalars,
    UpdateTensors,
    traced_kernel,
)
from gradkit.step.rules.muon.rule import DESCENT

from .narrow_state import INT8, INT16, assert_same, everything, fresh, moment_of, spacing, value_of
from .values import BF16, FP16, FP32, FP64, slow_except

FORMATS = [
    (FP32, None, FP32, FP32),
    (BF16, INT16, BF16, BF16),
    (BF16, INT8, INT8, FP32),
    (FP16, FP32, FP32, FP64),
]


def passes(prepared, tensors, directions, nesterov, skip):
    rest = directions, tensors.steps, tensors.random_offsets
    factor = tensors.steps[0].new_tensor(0.5)
    momenta = Momenta(tensors.grads, tensors.exp_avgs, tensors.scales[0], *rest)
    push, descend = prepared
    push(momenta, 0.75, nesterov, StepScalars.of(factor, skip))
    descent = UpdateTensors(tensors.weights, directions, tensors.masters, [], tensors.steps, (), rest[-1])
    descend(descent, traced_kernel(DESCENT, {"lr": 0.01, "weight_decay": 2.0}), StepScalars.of(factor, skip))


@pytest.mark.parametrize(
    ("dtype", "master", "moment", "direction"),
    slow_except(FORMATS[1:3], FORMATS),
    ids=str,
)
def test_they_follow_fp64_and_a_skip_changes_nothing(device, dtype, master, moment, direction):
    tensors = fresh(
        [torch.randn(length + 1).to(device, dtype)[1:] for length in (0, 1, 70, 2100)], master, moment
    )
    directions = [torch.zeros_like(weight, dtype=direction) for weight in tensors.weights]
    prepared = PreparedMomenta(), PreparedUpdate([], lean=True)
    for nesterov in (True, False):
        before = [(value_of(tensors, at), moment_of(tensors, 0, at)[0]) for at in range(4)]
        grads = [grad.normal_().cpu().double() / 2 for grad in tensors.grads]
        passes(prepared, tensors, directions, nesterov, None)
        for at, ((value, mean), grad) in enumerate(zip(before, grads, strict=True)):
            mean, (found, room) = mean.lerp(grad, 0.25), moment_of(tensors, 0, at)
            assert ((found - mean).abs() <= room + 1e-7).all()
            wanted, rounding = grad.lerp(mean, 0.75) if nesterov else mean, torch.finfo(direction).eps
            torch.testing.assert_close(directions[at].cpu().double(), wanted, rtol=rounding, atol=2e-7)
            error = value_of(tensors, at) - (0.98 * value - 0.01 * directions[at].cpu().double())
            assert (error.abs() <= spacing(tensors.weights[at].cpu()) / 256 * (master == INT8) + 5e-7).all()
    tensors.grads[-1].fill_(math.nan)
    before = everything(tensors)
    passes(prepared, tensors, directions, True, torch.tensor(True, device=device))
    assert_same(everything(tensors), before)
