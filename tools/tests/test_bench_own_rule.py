"""`gradkit bench rule`: right rules are timed, and wrong updates are caught with their arguments named."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from examples.own_rules import Adam, AdEMAMix, Lion
from gradkit.step import fused_optimizer
from gradkit.tools.bench.own import rule_check
from gradkit.tools.bench.own.hoisting import split_at_step
from gradkit.tools.bench.own.rule_check import Formats, PlainRule
from gradkit.tools.bench.own.rule_contest import RuleContest
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.state import FORMATS
from gradkit.tools.errors import CommandError
from testing.command import gradkit, slow

EXAMPLES = Path(__file__).parents[2] / "examples/own_rules.py"
QUICK = ["--device=cpu", "--size=2048", "--repeats=2", "--threads=1"]
LENGTH = 2048
WIDE, LEANEST = Formats(), Formats(None, torch.int8)


@fused_optimizer(state=[])
def SignDescent(weight, grad, *, lr=1e-4):
    return weight - lr * grad.sign()


@fused_optimizer(state=["last_grad", "last_weight"])
def ReturnsItsArguments(weight, grad, last_grad, last_weight, *, lr=1e-3):
    return weight - lr * (2 * grad - last_grad) + 0.5 * (weight - last_weight), grad, weight


@fused_optimizer(state=["mean"])
def InPlace(weight, grad, mean, *, lr=1e-3, step):
    mean.mul_(0.9).add_(grad.mul_(0.1))
    return weight.sub_(lr / step * mean), mean


@fused_optimizer(state=["mean"], squares=["mean"])
def NoSquare(weight, grad, mean, *, lr=1e-3):
    return weight - lr * mean, 0.9 * mean + grad


def workload_of(rule, formats=WIDE, dtype=torch.bfloat16, compile=False, **options):
    case = Case("toy", [(LENGTH,)], dtype, torch.device("cpu"), compile)
    return RuleContest(rule, case, options, formats).workload()


def failure_of(*arguments, **options):
    with pytest.raises(CommandError) as caught:
        workload_of(*arguments, **options)
    return str(caught.value)


def plant(monkeypatch, rule, fault):
    """`fault(optimizer, step)` takes the place of the rule's step."""
    step = rule.step
    monkeypatch.setattr(rule, "step", lambda optimizer: fault(optimizer, lambda: step(optimizer)))


def with_options(**options):
    def fault(optimizer, step):
        optimizer.param_groups[0].update(options)
        step()

    return fault


def test_a_rule_is_timed_beside_eager_torch(tmp_path):
    flags = ["--no-compile", "--option=betas=(0.8, 0.9)", "--json", tmp_path / "out.json"]
    status, output, errors = gradkit("bench", "rule", f"{EXAMPLES}:Lion", *QUICK, *flags)
    assert status == 0, errors
    assert all(title in output for title in ("Lion on bf16, 2048", "of limit", "gradkit is"))
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["contender"] for row in rows] == ["gradkit", "eager torch"]
    assert all(row["share_of_memory_limit"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["torch.optim:Adam"], "Adam is no rule. Decorate its function with @fused_optimizer"),
        (["math:pi"], "is no rule"),
        (["examples.own_rules:Lion", "--option=rate=1"], "Lion has no option 'rate'. Choose from lr, betas"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    status, output, errors = gradkit("bench", "rule", *arguments, *QUICK)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


@pytest.mark.parametrize(
    ("rule", "formats", "bytes_an_element"),
    [
        (Lion, WIDE, 2 + 2 + 8 + 8),
        (Lion, LEANEST, 2 + 4 + 2.125),
        (SignDescent, WIDE, 2 + 2 + 8),
        (Adam, Formats(torch.int16, torch.bfloat16), 2 + 4 + 4 + 2 * 4),
        slow(AdEMAMix, WIDE, 2 + 2 + 8 + 3 * 8),
    ],
)
def test_a_right_rule_passes_and_counts_the_bytes_of_its_formats(rule, formats, bytes_an_element):
    workload = workload_of(rule, formats)
    assert list(workload.contenders) == ["gradkit", "eager torch"]
    assert workload.nbytes == bytes_an_element * LENGTH


@pytest.mark.slow
@pytest.mark.parametrize(("master", "moment"), FORMATS)
def test_adam_passes_in_every_format(master, moment):
    assert "gradkit" in workload_of(Adam, Formats(master.dtype, moment.dtype), weight_decay=0.1).contenders


@pytest.mark.parametrize("compile", [False, slow(True)])
@pytest.mark.parametrize("rule", [ReturnsItsArguments, InPlace])
def test_the_peers_take_a_function_that_returns_or_changes_its_arguments(rule, compile):
    assert len(workload_of(rule, dtype=torch.float32, compile=compile).contenders) == 2 + compile


@pytest.mark.slow
def test_the_compiled_peer_is_compiled_once():
    run = workload_of(Adam, compile=True).contenders["torch.compile"]
    [weight] = run.__self__.state
    before = weight.detach().clone()
    with torch.compiler.set_stance("fail_on_recompile"):
        run()
    assert not torch.equal(weight, before)


def test_the_compiled_peer_takes_no_power_of_the_step_for_each_element():
    scalars, update = split_at_step(PlainRule(Adam, {"betas": (0.5, 0.75)}), torch.device("cpu"))
    assert [float(each) for each in scalars(torch.tensor(2.0, dtype=torch.float64))] == [0.75, 0.4375]
    assert "pow.Scalar" in scalars.code
    assert "pow.Scalar" not in update.code


@pytest.mark.parametrize("formats", [WIDE, LEANEST])
@pytest.mark.parametrize("lr", [0.0, 1.02e-4])
def test_a_wrong_update_at_the_default_rate_is_caught_in_any_format(monkeypatch, formats, lr):
    plant(monkeypatch, Lion, with_options(lr=lr))
    message = failure_of(Lion, formats)
    assert re.match(r"Lion is wrong: weight\[\d+\] is \S+, and the reference gives", message)
    assert re.search(r"The inputs there: weight=\S+, grad=\S+, exp_avg=0\.", message)
    assert re.search(r"Lion\(weight=bfloat16\[\d+\], grad=bfloat16\[\d+\], lr=0.0001, .*step=1\)", message)


@pytest.mark.parametrize("formats", [WIDE, LEANEST])
def test_wrong_state_is_caught_before_it_reaches_a_weight(monkeypatch, formats):
    plant(monkeypatch, Lion, with_options(betas=(0.9, 0.9895)))
    assert re.match(r"Lion is wrong: exp_avg\[\d+\] .*step=1\)", failure_of(Lion, formats))


def test_a_weight_decay_that_is_lost_is_caught(monkeypatch):
    plant(monkeypatch, Lion, with_options(weight_decay=0.0))
    assert "weight_decay=0.01" in failure_of(Lion, weight_decay=0.01)


@pytest.mark.parametrize("value", [math.nan, 5.0])
def test_one_wrong_element_is_caught_in_any_piece_of_the_timed_size(monkeypatch, value):
    def fault(optimizer, step):
        step()
        for weight, state in optimizer.state.items():
            if len(weight) == LENGTH:
                state["exp_avg"][1500] = value

    monkeypatch.setattr(rule_check, "_PIECE", 1024)
    plant(monkeypatch, Lion, fault)
    assert f"exp_avg[1500] is {value:g}," in failure_of(Lion)


def test_a_crash_names_the_arguments(monkeypatch):
    plant(monkeypatch, Lion, lambda *_: 1 / 0)
    assert re.match(r"Lion raised ZeroDivisionError.*weight=bfloat16.*lr=0.5", failure_of(Lion, lr=0.5))


def test_a_square_that_turns_negative_is_reported_in_narrow_formats():
    assert "gradkit" in workload_of(NoSquare).contenders
    message = failure_of(NoSquare, Formats(torch.float32, torch.int8))
    assert re.search(r"mean\[\d+\] becomes -.*take mean out of them.*moment_dtype=int8", message)
