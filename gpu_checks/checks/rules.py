"""Traced rules against fp64. Only a GPU runs libdevice's functions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.own_rules import AdEMAMix, Lion
from gpu_checks.checks.kernels import shapes_for
from gpu_checks.trial import Check, Trial
from gradkit.step import SkipNonFinite, compose, fused_optimizer

FUNCTIONS = "exp", "log", "tanh", "atan2", "pow"
SPECIAL = [0.0, -0.0, 1.0, -1.0, -2.0, 0.5, 1e-40, 1e30, math.inf, -math.inf, math.nan]
TORCHS: dict[str, Any] = {
    "Adam": partial(torch.optim.Adam, lr=0.1, eps=0.1, weight_decay=0.1, amsgrad=True),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
}


@fused_optimizer(state=FUNCTIONS)
def Functions(x: Tensor, y: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return x, x.exp(), x.log(), x.tanh(), x.atan2(y), x**y


def has_torchs_functions(trial: Trial) -> None:
    pairs = torch.cat([torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2), 3 * torch.randn(4096, 2)])
    x, y = (each.to(trial.device, copy=True).contiguous() for each in pairs.T)
    optimizer, x.grad = Functions([x]), y
    optimizer.step()
    for name, exact in zip(FUNCTIONS, Functions.function(*pairs.double().T)[1:], strict=True):
        found, expected = optimizer.state[x][name].cpu(), exact.float()
        is_right = found.isclose(expected, rtol=1e-5, atol=1e-44, equal_nan=True)
        is_right &= (expected != 0) | (found.signbit() == expected.signbit())
        trial.holds(f"{name} is right, and not at {pairs[~is_right][:3].tolist()}", bool(is_right.all()))


def follows_its_function(rule: Any, moment_dtype: torch.dtype, tolerance: float, trial: Trial) -> None:
    options = {"lr": 0.1} if rule is Lion else {"lr": 0.1, "eps": 0.1, "warmup": 3}
    for shape in shapes_for(trial)[1:]:
        weight = torch.randn(shape).to(trial.device, torch.bfloat16)
        optimizer, start = rule([weight], moment_dtype=moment_dtype, **options), weight.cpu().double()
        exact, drift = (
            [start, *[torch.zeros_like(start)] * (1 if rule is Lion else 3)],
            torch.randn(shape).sign(),
        )
        for step in range(1, 5):
            grad = (
                drift * (0.5 + torch.rand(shape))
            ).bfloat16()  # of one sign, so that no rounding flips Lion's
            weight.grad, count = grad.to(trial.device), {} if rule is Lion else {"step": step}
            optimizer.step()
            exact = rule.function(exact[0], grad.double(), *exact[1:], **options, **count)
        moved = optimizer.state[weight]["master"].cpu() - start
        trial.near(f"the movement of {weight.numel()} weights", moved, exact[0] - start, tolerance)


def fuses_torchs(name: str, trial: Trial) -> None:
    start = [torch.randn(shape) for shape in shapes_for(trial)[1:3]]
    model, exact = (
        nn.ParameterList(each.clone() for each in start).to(trial.device),
        [s.double() for s in start],
    )
    ours, oracle = (
        compose(model, TORCHS[name](model.parameters()), stages=[SkipNonFinite()]),
        TORCHS[name](exact),
    )
    for _ in range(3):
        for twin in exact:
            twin.grad = torch.randn(twin.shape).double()
        torch.autograd.backward(list(model), [torch.as_tensor(twin.grad).to(model[0]) for twin in exact])
        ours.step()
        oracle.step()
    for weight, before, after in zip(model, start, exact, strict=True):
        trial.near(
            f"the movement of {weight.numel()} weights", weight.detach().cpu() - before, after - before, 5e-6
        )


def checks(ranks: int) -> list[Check]:
    return [
        Check("a rule's functions, with NaN, inf and signed zeros", has_torchs_functions),
        *(
            Check(
                f"{rule.__name__} with {dtype} moments", partial(follows_its_function, rule, dtype, tolerance)
            )
            for rule in (Lion, AdEMAMix)
            for dtype, tolerance in ((torch.float32, 5e-6), (torch.int8, 0.03))
        ),
        *(Check(f"compose fuses torch's {name}", partial(fuses_torchs, name)) for name in TORCHS),
    ]
