"""The AdamW kernel against torch.optim.AdamW in fp64."""

import math
from dataclasses import replace

import pytest
import torch

from gradkit.kernels import AdamWSettings, AdamWTensors, adamw_

from .values import BF16, FP16, FP32, FP64, LAYOUTS, LENGTHS, exact, label, random, slow_except

SETTINGS = AdamWSettings(lr=0.05, beta1=0.8, beta2=0.6, eps=1e-3, weight_decay=0.1)
# Of weights and of gradients, and whether with AMSGrad.
DTYPES = [
    (FP32, FP32, False),
    (FP32, FP32, True),
    (FP32, BF16, False),
    (FP32, FP64, False),
    (BF16, FP32, False),
    (BF16, FP32, True),
    (BF16, BF16, False),
    (FP16, FP32, False),
    (FP16, FP16, True),
    (FP64, FP64, True),
    (FP64, FP32, False),
]


def fresh_state(weights, grad_dtype=FP32, amsgrad=False):
    def zeros(dtype):
        return [torch.zeros_like(weight, dtype=dtype) for weight in weights]

    wide = FP64 if weights[0].dtype == FP64 else FP32
    return AdamWTensors(
        weights,
        grads=zeros(grad_dtype),
        exp_avgs=zeros(wide),
        exp_avg_sqs=zeros(wide),
        steps=[torch.zeros((), device=weight.device) for weight in weights],
        masters=[weight.float() for weight in weights] if weights[0].element_size() == 2 else None,
        max_exp_avg_sqs=zeros(wide) if amsgrad else None,
    )


def snapshot(tensors):
    return [tensor.clone() for column in vars(tensors).values() for tensor in column or ()]


def check_against_torch(tensors, settings, factor=1.0, first_steps=None):
    twins = [exact(weight).requires_grad_() for weight in tensors.weights]
    optimizer = torch.optim.AdamW(
        twins,
        lr=float(settings.lr),
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        maximize=settings.maximize,
        amsgrad=tensors.max_exp_avg_sqs is not None,
    )
    for twin, step, count in zip(twins, tensors.steps, first_steps or (), strict=False):
        step.fill_(count)
        moments = {name: torch.zeros_like(twin) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[twin] = {"step": torch.tensor(float(count)), **moments}
    for size in (1.0, 0.1, 0.5):  # a fall in the variance sets AMSGrad apart
        for twin, grad in zip(twins, tensors.grads, strict=True):
            twin.grad = exact(grad.copy_(torch.randn(grad.shape) * size)) * float(factor)
        adamw_(tensors, settings, factor=factor)
        optimizer.step()

    precise = tensors.masters or tensors.weights
    tolerance = 10 * torch.finfo(precise[0].dtype).eps
    for index, twin in enumerate(twins):
        expected = {"weight": twin.detach(), **optimizer.state[twin]}
        found = {name: getattr(tensors, name + "s")[index] for name in optimizer.state[twin]}
        for name, tensor in {"weight": precise[index], **found}.items():
            torch.testing.assert_close(
                exact(tensor), exact(expected[name]), rtol=tolerance, atol=tolerance / 5
            )
        assert torch.equal(tensors.weights[index], precise[index].to(tensors.weights[index].dtype))
        assert torch.equal(exact(tensors.grads[index]) * float(factor), twin.grad)


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "amsgrad"),
    slow_except([(FP32, FP32, False), (BF16, FP32, False), (BF16, FP32, True)], DTYPES),
    ids=label,
)
def test_dtypes(device, dtype, grad_dtype, amsgrad):
    weights = [random(shape, dtype, device) for shape in [(), (5, 211)]]
    check_against_torch(fresh_state(weights, grad_dtype, amsgrad), SETTINGS, factor=0.3)


@pytest.mark.parametrize(
    "settings",
    [AdamWSettings(), replace(SETTINGS, maximize=True), replace(SETTINGS, beta1=0.0, beta2=0.0, eps=0.1)],
    ids=["defaults", "maximize", "no-memory"],
)
def test_settings(device, settings):
    check_against_torch(fresh_state([random(300, BF16, device)]), settings)


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=label)
def test_the_rate_and_the_factor_may_be_tensors(device, dtype):
    lr, factor = torch.tensor([0.05, 0.3], dtype=dtype, device=device)
    settings = replace(SETTINGS, lr=lr, maximize=True)
    check_against_torch(fresh_state([random(300, BF16, device)]), settings, factor)


@pytest.mark.slow_when_interpreted
def test_each_weight_has_its_own_length_and_count_of_steps(device):
    tensors = fresh_state([random(length, BF16, device) for length in LENGTHS])
    check_against_torch(tensors, replace(SETTINGS, beta2=0.999), first_steps=[3, 0, 1, 9, 0, 10**5, 2, 40])


@pytest.mark.slow_when_interpreted
def test_gradients_need_not_lie_as_their_weights_do(device):
    tensors = fresh_state([view(random(2000, FP32, device)) for view in LAYOUTS.values()])
    grads = [view(random(2000, FP32, device)) for view in reversed(LAYOUTS.values())]
    check_against_torch(replace(tensors, grads=grads), SETTINGS, first_steps=range(len(grads)))


def test_a_skipped_step_changes_nothing(device):
    tensors = fresh_state([random(300, BF16, device), random((9, 9), BF16, device)[:, ::2]], amsgrad=True)
    tensors.grads[0].fill_(math.inf)
    before = snapshot(tensors)
    adamw_(tensors, SETTINGS, factor=math.nan, skip=torch.tensor(True, device=device))
    assert all(map(torch.equal, snapshot(tensors), before))

    tensors.grads[0].fill_(1)
    adamw_(tensors, SETTINGS, skip=torch.tensor(False, device=device))
    assert [step.item() for step in tensors.steps] == [1, 1]
    assert tensors.exp_avgs[0].tolist() == pytest.approx([0.2] * 300)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_a_weight_set_from_outside_is_adopted_and_the_others_keep_their_masters(device, dtype):
    tensors = fresh_state([torch.ones(2, dtype=dtype, device=device)])
    tensors.masters[0].fill_(1.0001)
    tensors.weights[0][1] = 5
    tensors.grads[0].fill_(1)
    adamw_(tensors, AdamWSettings(lr=0.5, weight_decay=0))
    assert tensors.masters[0].tolist() == pytest.approx([0.5001, 4.5], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_master_is_kept_by_a_zero_of_either_sign_and_a_nan_by_no_weight(device, dtype):
    tensors = fresh_state([torch.tensor([0.0, -0.0], dtype=dtype, device=device)])
    tiny, carrying_nan = -(2.0**-140), torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    tensors.masters[0].copy_(torch.stack([torch.tensor(tiny), carrying_nan]))
    tensors.grads[0].zero_()
    adamw_(tensors, AdamWSettings(lr=0.5, weight_decay=0))
    assert tensors.masters[0].tolist() == [tiny, 0.0]


def test_a_nan_gradient_reaches_its_own_weight_only(device):
    tensors = fresh_state([torch.ones(3, dtype=BF16, device=device)], amsgrad=True)
    tensors.grads[0][1] = math.nan
    adamw_(tensors, SETTINGS)
    for column in (tensors.weights, tensors.masters, tensors.max_exp_avg_sqs):
        assert column[0].isnan().tolist() == [False, True, False]
