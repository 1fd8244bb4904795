"""Traced rules on every back end, against their own functions in fp64."""

import itertools
import math
import os
import random

import pytest
import torch

from gradkit.kernels.internal import Formula, PreparedUpdate, StepScalars, UpdateTensors, traced_kernel
from gradkit.step import fused_optimizer
from testing.rules import Eager, EveryOperation

from .values import BF16, FP32, FP64

INT8 = torch.int8
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -0.5, 1e-40, -1e-30, 1e30, math.inf, -math.inf, math.nan]

# `a`, `b` and `c` are tensors, and `n` is a number.
EXACT = [
    *("a + b", "a - n", "n - a", "a * b", "n * a", "a / b", "-a", "abs(a)", "a.sign()", "a.sqrt()"),
    *("a.square()", "a**2", "a**0.5", "a.reciprocal()", "a.abs() * (b > c)", "(a <= b).to(a.dtype)"),
    *("torch.where(a < b, c, a)", "torch.where(a >= n, n, b)", "a.where((b == c) | ~(a != 0), b)"),
    *("a.masked_fill((a > 0) & (b < 0), n)", "torch.where(a.isnan() ^ b.isinf(), c, -c)"),
    *("a * ((b > 0) + (c > 0))", "a * b.isfinite()", "a.nan_to_num(1, 2, 3)", "torch.full_like(a, n) * b"),
]
ROUNDED = [
    *(
        "a / n",
        "n / a",
        "a.rsqrt()",
        "a**3",
        "a**4",
        "a**-1",
        "a**-2",
        "a**-0.5",
        "a.exp()",
        "a.log()",
        "a.tanh()",
    ),
    *("torch.atan2(a, b)", "a.atan()", "a.sigmoid()"),
]
POWERS = ["a**b", "a**1.5", "a**5", "abs(n) ** a"]  # their error grows with the result's logarithm
WITH_TIES = [  # where 0 meets -0, torch's choice depends on the device
    *("torch.maximum(a, b)", "torch.minimum(a, b)", "torch.max(a, b)", "a.clamp(min=n)", "a.clamp(b, c)"),
    *("a.clamp(-1, n)", "a.clamp_max(n)", "a.relu()"),
]
SUMS = [  # which may cancel
    *("a.lerp(b, n)", "torch.lerp(a, b, c)", "a.add(b, alpha=n)", "torch.sub(a, b, alpha=n)"),
    *("a.addcmul(b, c, value=n)", "a.addcdiv(b, c, value=n)"),
]
EXPRESSIONS = EXACT + ROUNDED + POWERS + WITH_TIES + SUMS
NUMBERS = [
    "0.375",
    "-2.5",
    "x",
    "y",
    "x * y + step",
    "min(step / 4, 1)",
    "math.ceil(9 * math.cos(step))",
    "(x if step > 2 else y)",
]
OPTIONS = {"x": 0.75, "y": -1.25}
LENGTH = 8  # of a rule, in expressions
SEEDS = 200 if os.environ.get("GRADKIT_LONG") == "1" else 4


def evaluate(text, operands, number, **names):
    return eval(
        text,
        {
            "torch": torch,
            "n": eval(number, {"math": math, **names}),
            **dict(zip("abc", operands, strict=True)),
        },
    )


def rule_of(lines):
    """Each line's value is an entry of the state, so each is checked on the very operands that it had."""

    def rule(weight, grad, *state, step, x, y):
        values = [weight, grad, state[0]]
        for text, operands, number in lines:
            values.append(evaluate(text, [values[at] for at in operands], number, step=step, x=x, y=y))
        return weight, *values[3:]

    return Formula(rule, [f"value_{index}" for index in range(len(lines))])


def values_in(lines, inputs, device):
    weight, grad, first = (each.to(device, copy=True) for each in inputs)
    state = [first, *(torch.zeros_like(first) for _ in lines[1:])]
    tensors = UpdateTensors(
        [weight], [grad], None, [[each] for each in state], [torch.tensor(2.0).to(device)]
    )
    formula = rule_of(lines)
    PreparedUpdate(list(formula.moments))(tensors, traced_kernel(formula, OPTIONS), StepScalars.of(1.0, None))
    return [*inputs, *(each.cpu() for each in state)]


def check(lines, inputs, device):
    values, info = values_in(lines, inputs, device), torch.finfo(inputs[0].dtype)
    for found, (text, places, number) in zip(values[3:], lines, strict=True):
        operands = [values[at] for at in places]
        a, b, c = exact = [each.double() for each in operands]
        expected = evaluate(text, exact, number, step=3, **OPTIONS)
        units = {**dict.fromkeys(ROUNDED, 4), **dict.fromkeys(SUMS, 16)}.get(text, 1)
        size = expected.abs()
        if text in SUMS:
            size = size + (a.abs() + b.abs()) * (1 + c.abs() if text == "torch.lerp(a, b, c)" else 1)
        if text in POWERS:
            units = 4 + 2 * expected.abs().log().abs().nan_to_num(0, 0, 0)
        error = (found - expected).abs()
        is_right = error.isfinite() & (error <= units * info.eps * size + info.tiny * (text not in EXACT))
        is_right |= (found == expected.to(found.dtype)) | (found.isnan() & expected.isnan())
        if text in ROUNDED + SUMS:  # a step on the way may leave the dtype's range, as it does in torch
            alone = evaluate(text, operands, number, step=3, **OPTIONS)
            is_right |= found.isclose(alone, 4 * info.eps, 0, equal_nan=True) | ~alone.isfinite() & (
                size > 1e37
            )
        if text not in WITH_TIES:
            is_right &= (found != 0) | (expected != 0) | (found.signbit() == expected.signbit())
        wrong = torch.stack([*exact, found.double(), expected], 1)[~is_right]
        assert not len(wrong), f"{text} with n = {number}. a, b, c, found, expected: {wrong[:4].tolist()}"


def inputs_for(dtype):
    """Every triple of special values, then numbers of many sizes."""
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=3)), dtype=dtype).T
    usual = torch.randn(3, 1000, dtype=dtype) * 10 ** (torch.rand(3, 1000, dtype=dtype) * 5 - 3)
    return list(torch.cat([special, usual], 1))


@pytest.mark.parametrize("dtype", [FP32, pytest.param(FP64, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("first", range(0, len(EXPRESSIONS), 2 * LENGTH))
@pytest.mark.slow_when_interpreted
def test_each_operation_on_special_values(device, dtype, first):
    chosen = EXPRESSIONS[first : first + 2 * LENGTH]
    lines = [(text, (0, 1, 2), number) for text, number in zip(chosen, itertools.cycle(NUMBERS))]
    check(lines, inputs_for(dtype), device)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SEEDS))])
def test_random_expressions(device, seed):
    draw = random.Random(seed)
    lines = [
        (draw.choice(EXPRESSIONS), [draw.randrange(at // 2, 3 + at) for _ in range(3)], draw.choice(NUMBERS))
        for at in range(LENGTH)
    ]
    check(lines, inputs_for(FP64 if seed % 4 == 3 else FP32), device)


@pytest.mark.slow_when_interpreted
def test_functions_keep_their_digits_over_all_of_fp32(device):
    count = 8192
    any_bits = torch.randint(-(2**31), 2**31, (count,)).int().view(FP32)
    inputs = [any_bits, torch.linspace(-110, 95, count), torch.linspace(0.01, 3, count)]
    lines = [(text, (at, 2 - at, 0), "x") for text in ("a.exp()", "a.log()", "a.tanh()") for at in range(3)]
    lines += [
        (text, places, "x") for text in ("a**b", "torch.atan2(a, b)") for places in ((0, 2, 0), (2, 1, 0))
    ]
    check(lines, inputs, device)


def test_the_check_sees_a_wrong_zero_and_a_lost_nan(monkeypatch):
    def planted(change):
        monkeypatch.setattr(f"{__name__}.values_in", lambda _, inputs, __: [*inputs, change(inputs[0])])
        check([("-a", (0, 1, 2), "x")], inputs_for(FP32), "cpu")

    planted(torch.neg)
    for change in (lambda a: 0 - a, lambda a: -a.nan_to_num(0, math.inf, -math.inf), lambda a: a * -1.000001):
        with pytest.raises(AssertionError, match="-a with"):
            planted(change)


@pytest.mark.parametrize("dtype", [FP32, pytest.param(BF16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.slow_when_interpreted
def test_tensors_with_counts_of_their_own_follow_the_function(device, dtype):
    weights = [torch.randn(length).to(device, dtype) for length in (0, 1, 70, 1100)]
    exact = [weight.cpu().double() for weight in weights]
    rate = torch.tensor(0.1, dtype=FP64, device=device)
    ours, oracle = EveryOperation(weights, lr=rate), Eager(exact, EveryOperation)
    for step in range(3):
        for index, (weight, twin) in enumerate(zip(weights, exact, strict=True)):
            weight.grad = torch.randn_like(weight) if step + 1 != index else None
            twin.grad = None if weight.grad is None else weight.grad.cpu().double()
        oracle.param_groups[0]["lr"] = float(rate.mul_(0.9))
        ours.step()
        oracle.step()
    for weight, twin in zip(weights, exact, strict=True):
        state = {name: value.cpu().double() for name, value in ours.state[weight].items()}
        torch.testing.assert_close(state.pop("master", weight.cpu().double()), twin, rtol=1e-6, atol=2e-7)
        assert state.pop("step") == oracle.state[twin].pop("step")
        torch.testing.assert_close(state, oracle.state[twin], rtol=1e-6, atol=1e-7)


@fused_optimizer(state=["inverse", "old_weight"], squares=["inverse"])
def Inverting(weight, grad, inverse, old_weight):
    return weight + 1, 1 / grad**2, weight


@pytest.mark.slow_when_interpreted
def test_what_a_rule_makes_of_zeros_past_the_end_stays_out_of_8_bit_scales(device):
    weights = [torch.full((length,), 3.0, device=device) for length in (1, 70, 530)]
    for weight in weights:
        weight.grad = torch.full_like(weight, 2.0)
    optimizer = Inverting(weights, moment_dtype=INT8)
    optimizer.step()
    for weight, state in zip(weights, optimizer.state_dict()["state"].values(), strict=True):
        found = [weight, state["inverse"].float(), state["old_weight"].float()]
        torch.testing.assert_close(found, [torch.full_like(weight, each) for each in (4, 0.25, 3)])
