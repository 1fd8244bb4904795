"""What a function may do and still be a fused optimizer, and how the rest is refused."""

import copy
import functools
import inspect
import io
import itertools
import math
import os
import random
import subprocess
import sys
import threading
from math import sqrt

import numpy as np
import pytest
import torch

from examples.own_rules import AdEMAMix, Lion
from gradkit.core import ArgumentError
from gradkit.kernels import use_backend
from gradkit.step import ComposedOptimizer, fused_optimizer
from gradkit.step.internal import formula_of
from testing.rules import Eager

OUTSIDE, COUNTER = torch.tensor(0.5), itertools.count(1)


@pytest.fixture(autouse=True)
def _no_builds():
    """The trace is the same for every back end."""
    with use_backend("reference"):
        yield


def with_one_entry(function):
    return fused_optimizer(state=["m"])(function)


def assert_follows_its_function(kind, changes=lambda step: {}, **options):
    torch.manual_seed(0)
    start = torch.randn(50, dtype=torch.float64)
    ours, oracle = kind([start.clone()], **options), Eager([start.clone()], kind, **options)
    for step in range(1, 8):
        grad = torch.randn_like(start)
        for optimizer in (ours, oracle):
            optimizer.param_groups[0].update(changes(step))
            optimizer.param_groups[0]["params"][0].grad = grad.clone()
            optimizer.step()
        found, expected = ([*each.state.keys(), *each.state.values()] for each in (ours, oracle))
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-14)
        assert torch.equal(found[0].grad, grad)
    assert not torch.equal(found[0], start)


@torch.no_grad()
def in_place(w, g, m, *, lr=0.1, beta=0.9):
    alias, copied = m, m.clone()
    m.mul_(beta).add_(g, alpha=1 - beta)
    g.div_(2).clamp_(-1, 1)
    m += g
    torch.sub(copied, g, out=copied)
    w.data.addcdiv_(alias, copied.abs().sqrt_().add_(1), value=-lr)
    return w, m


def numbers_are_not_changed_in_place(w, g, m, *, step, lr=0.1):
    rate = lr
    rate /= step
    return w - rate * g - lr * m, g


def radam(w, g, m, *, step, lr=0.1, beta=0.9):
    m = beta * m + (1 - beta) * g * g
    longest = 2 / (1 - beta) - 1
    length = longest - 2 * step * beta**step / (1 - beta**step)
    if length > 4:
        share = sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
        return w - lr * share * g / (m / (1 - beta**step)).sqrt(), m
    return w - lr * g, m


def lookahead(w, g, m, *, step, lr=0.1, period=3):
    w = w - lr * min(1, step / 4) * max(math.ceil(step / 2), step // 3) * g
    return (m.lerp(w, 0.5),) * 2 if step % period == 0 and not step < 4 else (w, m)


def with_fixed_options(w, g, m, *, step, kind="sign", limit=None, repeats=2):
    for _ in range(repeats):
        m = 0.5 * m + (g.sign() if kind == "sign" else g)
    if isinstance(limit, int | float):
        m = m.clamp(max=limit)
    return w - {2: 0.5, 3: 0.25}.get(repeats, 1) * (1 + math.cos(step / 3)) / step * m, m


def as_older_code_is(w, g, m, *, step):
    before = w.data
    if step in (1, 5) and not (torch.is_complex(g) or w.is_complex()):
        m[:] = g * g.conj()
    g[g > 1] = 1
    w.data = w.data - divmod(step, 2)[1] * g - m * ((g < 0).long() + ~torch.zeros_like(g > 0))
    (+m).add_(before)
    return w, m


def with_casts(w, g, m, *, eps=0.25):
    mask = (m * g > 0).to(g.dtype) + (g > 1).type_as(g)
    floor = torch.tensor(eps, dtype=g.dtype, device=g.device)
    size = torch.maximum(g.detach().abs(), floor) + torch.finfo(g.dtype).eps
    return w - torch.nn.functional.relu(mask - 0.5) / size, torch.zeros_like(m) + g.contiguous()


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        numbers_are_not_changed_in_place,
        radam,
        lookahead,
        with_fixed_options,
        as_older_code_is,
        with_casts,
    ],
)
def test_it_means_what_it_does_eagerly(function):
    assert_follows_its_function(with_one_entry(function))


def test_options_may_change_to_other_branches_and_kinds():
    kinds = [
        {"limit": 0.3},
        {"kind": "plain", "repeats": 3},
        {"limit": None, "repeats": np.int64(1)},
        {"limit": 1},
    ]
    assert_follows_its_function(with_one_entry(with_fixed_options), lambda step: kinds[step % 4])
    rates = [0.1, torch.tensor(0.25), np.float32(0.5), 1, torch.tensor([0.5], dtype=torch.float64)]
    assert_follows_its_function(Lion, lambda step: {"lr": rates[step % 5], "betas": [0.5, step / 10]})
    assert_follows_its_function(AdEMAMix, warmup=4)


def test_a_step_or_an_option_may_also_be_treated_as_a_tensor():
    @fused_optimizer()
    def Warming(w, g, *, step, lr):
        return torch.where(step > 1, w - torch.clamp(step / 3, max=1).sqrt() * (lr if lr > 0 else 0) * g, w)

    weight = torch.zeros(1)
    optimizer, weight.grad = Warming([weight], lr=torch.tensor(1.0)), torch.ones(1)
    for _ in range(4):
        optimizer.step()
    assert weight.item() == pytest.approx(-math.sqrt(2 / 3) - 2)


def test_it_is_traced_again_only_for_another_branch_and_has_one_program_for_each():
    calls = []

    @fused_optimizer()
    def Descent(w, g, *, lr=0.1, decay=0.0):
        calls.append(torch.is_tensor(w))
        return w - lr * (g + decay * w if decay else g)

    weight, programs = torch.ones(3), set()
    optimizer, weight.grad = Descent([weight]), torch.ones(3)
    for step in range(1, 10):
        optimizer.param_groups[0].update(lr=0.1 / step, decay=step * (step % 2) / 100)
        optimizer.step()
        programs.add(formula_of(Descent).bound(optimizer.param_groups[0], torch.float32)[0])
    assert calls == [False, True] * 2  # each trace is compared with one eager run
    assert len(programs) == 2


def test_branches_on_the_step_add_no_work_for_each_element():
    plain, warming = (
        formula_of(AdEMAMix).bound(AdEMAMix([torch.ones(1)], warmup=warmup).defaults, torch.float32)[0]
        for warmup in (None, 10)
    )
    assert warming.elements == plain.elements
    assert warming.numbers != plain.numbers


REFUSED = [
    (lambda w, g, m: (w - g / g.norm(), m), "uses `norm`.*torch.optim.Optimizer"),
    (lambda w, g, m: (w - torch.mean(g), m), "uses `mean`"),
    (lambda w, g, m: (w - g.max(), m), "form of `max`"),
    (lambda w, g, m: (w - torch.max(g, 0), m), "form of `max`"),
    (lambda w, g, m: (w - g @ g, m), "uses `matmul`"),
    (lambda w, g, m: (w - g[0], m), "uses `indexing`"),
    (lambda w, g, m: (w - g.T, m), "reads `T`"),
    (lambda w, g, m: (w - g.floor(), m), "uses `floor`"),
    (lambda w, g, m: (w.div(g, rounding_mode="floor"), m), "form of `div`"),
    (lambda w, g, m: (w - g if g > 0 else w, m), "branches on a tensor.*torch.where"),
    (lambda w, g, m: (w - max(g, m), m), "branches on a tensor"),
    (lambda w, g, m: (w - g if w.ndim > 1 else w, m), "reads `ndim`.*groups"),
    (lambda w, g, m: (w - g / len(g), m), "reads `len`.*groups"),
    (lambda w, g, m: (w - sum(g), m), "loops over a tensor"),
    (lambda w, g, m: (w - g.item(), m), "uses `item`"),
    (lambda w, g, m: (w - math.sqrt(g), m), "gives math.sqrt a tensor"),
    (lambda w, g, m: (w - torch.randn_like(g), m), "uses `randn_like`"),
    (lambda w, g, m: (w - torch.rand(()) * g, m), "makes a tensor with `rand`"),
    (lambda w, g, m: (w - g * OUTSIDE, m), "none of its arguments"),
    (lambda w, g, m: (w - g * OUTSIDE.item(), m), "none of its arguments"),
    (lambda w, g, m: (w - g.bfloat16(), m), "casts to torch.bfloat16"),
    (lambda w, g, m: (w - g.double(), m), "casts to torch.float64"),
    (lambda w, g, m: (w - g, m.__setitem__(g > 0, g)), "assigns to an index"),
    (lambda w, g, m: (setattr(w, "grad", g) or w, m), "assigns to `.grad`"),
    (lambda w, g, m, *, lr=0.1: (w - float(lr) * g, m), "Leave out float"),
    (lambda w, g, m, *, lr=0.1: (w - np.float32(lr) * g, m), "NumPy"),
    (lambda w, g, m, *, step: (w - math.erf(step) * g, m), "uses `erf`.*set an option"),
    (lambda w, g, m, *, step: (w - g if step in {1, 2} else w, m), "or a key. Compare it"),
    (lambda w, g, m, *, step: (w - g / (step - 1) ** -1, m), "raised ZeroDivisionError"),
    (lambda w, g, m, *, step, warmup=0: (w - min(step / warmup, 1) * g, m), "raised ZeroDivisionError"),
    (lambda w, g, m, *, step: (w - round(step / 2) * g, m), "uses `round`"),
    (lambda w, g, m: (w.add(-0.1, g), m), "alpha= or value="),
    (lambda w, g, m, *, step: (w - sum(g for _ in range(step)), m), "a length"),
    (lambda w, g, m, *, step: (w - sum(g for n in range(9) if step > n), m), "more than 6 branches"),
    (lambda w, g, m: (w - g / undefined, m), "raised NameError"),  # noqa: F821
]


@pytest.mark.parametrize(("function", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_anything_else_is_refused_with_its_line_when_the_optimizer_is_built(function, message):
    kind = with_one_entry(function)
    with pytest.raises(ArgumentError, match=message) as caught:
        kind([torch.ones(3)])
    assert f"{__file__}, line {function.__code__.co_firstlineno}: (lambda w, g" in str(caught.value)


@pytest.mark.parametrize(
    "returned", [lambda w, m: w, lambda w, m: None, lambda w, m: (w, 0), lambda w, m: (w, m, m)]
)
def test_it_must_return_a_tensor_for_the_weight_and_each_entry(returned):
    with pytest.raises(ArgumentError, match="return new_weight, new_m"):
        with_one_entry(lambda w, g, m: returned(w, m))([torch.ones(3)])


def catching(w, g, m, *, step, warmup=0):
    try:
        return w - step / warmup * g, m
    except ZeroDivisionError:
        return w - g, m


@pytest.mark.parametrize(
    "function",
    [
        lambda w, g, m: (w - 1e-6 * (g.clamp(-0.1, 0.1) if torch.is_tensor(g) else g), m),
        lambda w, g, m: (w, m + next(COUNTER) * g),
        lambda w, g, m, *, lr=0.1: (w - (lr if type(lr) is float else 1) * g, m),
        catching,
        lambda w, g, m: (w - random.random() * g, m),
    ],
)
def test_what_a_trace_cannot_see_is_found_by_an_eager_run(function):
    random.seed(0)
    with pytest.raises(ArgumentError, match="when it runs eagerly than when it is traced"):
        with_one_entry(function)([torch.ones(3)])


def test_a_branch_that_is_refused_later_changes_no_group():
    @fused_optimizer()
    def Normalised(w, g, *, by_norm=False):
        return w - (g / g.norm() if by_norm else g)

    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    optimizer = ComposedOptimizer([{"params": [weight]} for weight in weights], Normalised)
    optimizer.param_groups[1]["by_norm"] = True
    sum(weights).sum().backward()
    with pytest.raises(ArgumentError, match="uses `norm`"):
        optimizer.step()
    assert torch.stack(weights).eq(1).all()


def mixed_up(w, g, v, m): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fused_optimizer(radam), "must be a list of names"),
        (lambda: fused_optimizer(state="m"), "must be a list of names"),
        (lambda: fused_optimizer(state={"m", "v"}), "must be a list of names"),
        (lambda: fused_optimizer(state=["step"]), "keyword-only `step`"),
        (lambda: fused_optimizer(state=["m", "m"]), "name of its own"),
        (lambda: fused_optimizer(state=["m"], squares=["v"]), "List it in both"),
        (lambda: fused_optimizer(state=["m", "v"])(mixed_up), "one order"),
        (lambda: with_one_entry(lambda w, g, m, lr=0.1: w), "after the star"),
        (lambda: with_one_entry(lambda w, g, m, **options: w), "after the star"),
        (lambda: with_one_entry(lambda w, g, m, *, master_dtype: w), "Rename it"),
        (lambda: with_one_entry(lambda w, g, m, *, stages=2: w), "Rename it"),
        (lambda: Lion([torch.ones(1)], lr=lambda step: 0.1), "lr is function"),
        (lambda: with_one_entry(functools.partial(radam, lr=1)), "takes a function"),
        (lambda: Lion([torch.ones(1)], lr=torch.ones(2)), r"lr is a tensor of shape \(2,\)"),
        (lambda: Lion([torch.ones(1)], lr={"a": 1}), "lr is dict"),
        (lambda: Lion([torch.ones(1)], lr="1e-4"), "The rule Lion"),
        (lambda: Lion([torch.ones(1)], moment_dtype=torch.float16), "moment_dtype must be"),
        (lambda: Lion([torch.ones(1, dtype=torch.complex64)]), "real weights"),
        (
            lambda: fused_optimizer()(lambda w, g, *, c: w - sum(c) * g)([torch.ones(1)], [1.0] * 16),
            "than 15",
        ),
    ],
)
def test_mistakes_in_the_declaration_and_the_options(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_the_class_is_a_torch_optimizer_with_the_functions_name_and_options():
    weight = torch.ones(2, requires_grad=True)
    optimizer = Lion([weight], 0.5)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert list(inspect.signature(Lion).parameters)[:4] == ["params", "lr", "betas", "weight_decay"]
    assert (Lion.__name__, Lion.__doc__) == ("Lion", Lion.function.__doc__)
    with pytest.raises(TypeError, match=r"Lion\(\) .*'momentum'.*'betas'"):
        Lion([weight], momentum=0.9)
    optimizer.step(lambda: weight.sum().backward())
    torch.save(optimizer, file := io.BytesIO())
    for twin in (copy.deepcopy(optimizer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        (own,) = twin.state
        own.grad = torch.ones(2)
        twin.step()
        assert own.tolist() == [0, 0]


def test_another_thread_may_run_a_model_during_a_trace():
    model, outputs = torch.nn.Linear(2, 1), []

    @fused_optimizer()
    def Waiting(w, g):
        thread = threading.Thread(target=lambda: outputs.append(model(torch.ones(2)) * math.sqrt(4)))
        thread.start()
        thread.join()
        return w - g

    Waiting(model.parameters())
    assert outputs[0] == 2 * model(torch.ones(2))


BUILDING = """
import sys, torch
from numba.core import event
from gradkit.step import fused_optimizer

Rule = fused_optimizer()(eval(sys.argv[1]))
weights = [torch.zeros(length) for length in range(1, 300)]
optimizer = Rule(weights)
with event.install_recorder("numba:run_pass") as passes:
    for step in range(1, 4):
        optimizer.param_groups[0]["lr"], before = float(step), len(passes.buffer)
        for weight in weights[: 100 * step]:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        print(len(passes.buffer) > before, end=" ")
print(weights[0].item())
"""


@pytest.mark.slow
def test_a_rule_is_built_once_and_found_on_disk_by_its_arithmetic(tmp_path):
    def run(arithmetic):
        command = [sys.executable, "-c", BUILDING, f"lambda w, g, *, lr=1.0: {arithmetic}"]
        return subprocess.check_output(
            command, env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}, text=True
        )

    assert run("w - 2 * lr * g") == "True False False -12.0\n"
    assert run("w - 2 * lr * g") == "False False False -12.0\n"
    assert run("w - 3 * lr * g") == "True False False -18.0\n"
