"""`gradkit bench kernel`: right kernels are timed, and wrong ones are caught with their arguments named."""

import json
import math
import re

import pytest
import torch

from gradkit.kernels.cpu.streams import ways_to_move
from gradkit.tools import Kernel
from gradkit.tools.bench.own.kernel_contest import KernelContest
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.errors import CommandError
from testing.command import gradkit

CPU = torch.device("cpu")
QUICK = ["--device=cpu", "--size=2048", "--repeats=2", "--threads=1", "--dtype=fp32"]
LENGTH = 2048


def pair(shape, dtype, device):
    return [torch.randn(shape, dtype=dtype, device=device) for _ in range(2)]


def axpy(y, x, alpha=0.5):
    y.add_(x, alpha=alpha)


def product(y, x):
    return y * x


def copy_twice(y, x):
    y.copy_(2 * x)


def sign_step(y, x):
    y.sub_(1e-4 * (0.9 * y + 0.1 * x).sign())


def workload_of(run, reference=axpy, arguments=pair, dtype=torch.float32, options=None, **settings):
    case = Case("toy", [(LENGTH,)], dtype, CPU)
    return KernelContest(
        Kernel(run, reference, arguments, **settings), "mine", case, options or {}
    ).workload()


def failure_of(*arguments, **settings):
    with pytest.raises(CommandError) as caught:
        workload_of(*arguments, **settings)
    return str(caught.value)


AXPY = Kernel(lambda y, x, alpha=0.5: y.copy_(y + alpha * x), axpy, pair)
DEAF = Kernel(lambda y, x, alpha=0.5: axpy(y, x), axpy, pair)
BRANCHES = Kernel(axpy, lambda y, x: axpy(y, x) if x.isfinite().all() else None, pair)


def test_a_kernel_is_timed_beside_eager_torch(tmp_path):
    flags = ["--no-compile", "--option=alpha=0.25", "--size=3x100", "--json", tmp_path / "out.json"]
    status, output, errors = gradkit("bench", "kernel", f"{__file__}:AXPY", *QUICK, *flags)
    assert status == 0, errors
    assert all(title in output for title in ("AXPY on fp32, 3x100", "GB/s", "of limit", "yours is"))
    document = json.loads((tmp_path / "out.json").read_text())
    assert [row["contender"] for row in document["results"]] == ["yours", "eager torch"] * 2
    first = document["results"][0]
    assert first["gigabytes_per_second"] * first["seconds"] * 1e9 == pytest.approx(12 * LENGTH)


@pytest.mark.slow
def test_the_reference_is_compiled():
    status, output, errors = gradkit("bench", "kernel", f"{__name__}:AXPY", *QUICK)
    assert (status, "torch.compile" in output) == (0, True), errors


@pytest.mark.slow
def test_a_reference_that_does_not_compile_is_left_out():
    status, output, errors = gradkit("bench", "kernel", f"{__name__}:BRANCHES", *QUICK)
    assert (status, "eager torch" in output, "torch.compile" in output) == (0, True, False)
    assert "torch.compile is left out, since it raised" in errors


def test_a_wrong_kernel_gets_one_line_and_is_not_timed():
    status, output, errors = gradkit("bench", "kernel", f"{__name__}:DEAF", *QUICK, "--option=alpha=2")
    assert (status, "GB/s" in output) == (1, False)
    assert errors.splitlines()[-1].endswith(
        "The call: DEAF(y=float32[1], x=float32[1], alpha=2). A wrong result is not timed."
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["AXPY"], "Pass module:Name or path/to/file.py:Name"),
        (["nowhere.py:AXPY"], "No such file"),
        ([f"{__name__}:NOTHING"], "no attribute 'NOTHING'"),
        ([f"{__name__}:axpy"], "Describe it as gradkit.tools.Kernel"),
        ([f"{__name__}:AXPY", "--option=alpha"], "Pass a name and a Python literal"),
        ([f"{__name__}:AXPY", "--option=alpha=half"], "Pass a name and a Python literal"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    status, output, errors = gradkit("bench", "kernel", *arguments, *QUICK)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_one_wrong_element_is_named_with_its_inputs():
    def arguments(shape, dtype, device):
        return [torch.full(shape, 3.0), torch.arange(shape[0], dtype=dtype)]

    def run(y, x):
        axpy(y, x)
        if len(y) == LENGTH:
            y[100] = 7

    message = failure_of(run, arguments=arguments)
    assert message.startswith("mine is wrong: y[100] is 7, and the reference gives 53 ")
    assert "1 of 2,048 elements are off. The inputs there: y=3, x=100." in message
    assert "mine(y=float32[2048], x=float32[2048])" in message


def whole_blocks(function):
    return lambda y, x: function(y[: len(y) // 32 * 32 or None], x[: len(y) // 32 * 32 or None])


def unmasked(y, x):
    blocks = [-(-len(y) // 32) * 32]
    axpy(y.as_strided(blocks, [1]), x.as_strided(blocks, [1]))


@pytest.mark.parametrize(
    ("run", "reference", "expected"),
    [
        (whole_blocks(axpy), axpy, r"31 of 63 elements are off.*y=float32\[63\]"),
        (unmasked, axpy, r"it wrote 31 elements past the end of y.*y=float32\[1\]"),
        (
            lambda y, x: y.add_(x.mul_(0.5)),
            axpy,
            r"it changed x\[0\] from .* the reference leaves x as it is",
        ),
        (lambda y, x: y.add_(x, alpha=0.5)[-1:].fill_(math.nan), axpy, r"y\[0\] is nan"),
        (lambda y, x: y.add_(x, alpha=0.5)[-1:].fill_(math.inf), axpy, r"y\[0\] is inf"),
        (lambda y, x: y.add_(x, alpha=0.5001), axpy, r"y\[\d+\] is .* the reference gives"),
        (lambda y, x: None, sign_step, r"y\[0\] is"),
        (lambda y, x: y.log(), lambda y, x: y.log(), r"the result\[\d\] is nan, and the reference gives nan"),
        (lambda y, x: None, product, "it returns 0 new tensors, and the reference 1"),
        (lambda y, x: (y * x)[None], product, r"the result has the shape \[1, 1\], not \[1\]"),
        (lambda y, x: (y * x).bfloat16(), product, r"the result\[0\] is"),
        (lambda y, x: (y * x)[:1000].sum(), lambda y, x: y @ x, r"the result is .*y=float32\[4099\]"),
        (lambda y, x: y > x + 0.5, lambda y, x: y > x, r"is False, and the reference gives True"),
        (
            lambda y, x: y[5],
            axpy,
            r"mine raised IndexError: index 5 .*mine\(y=float32\[1\], x=float32\[1\]\)",
        ),
        (axpy, lambda y, x: 1 / 0, r"The reference, on fp64 copies, raised ZeroDivisionError.*y=float32"),
    ],
)
def test_a_planted_fault_is_caught(run, reference, expected):
    assert re.search(expected, failure_of(run, reference))


def test_an_output_that_already_held_the_answer_must_still_be_written():
    def arguments(shape, dtype, device):
        x = torch.randn(shape)
        return [(2 * x).nextafter(x), x]

    assert "is nan" in failure_of(whole_blocks(copy_twice), copy_twice, arguments)


def test_a_small_update_does_not_drown_in_bf16():
    assert "y=bfloat16" in failure_of(lambda y, x: None, sign_step, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda shape: [], "mine's `arguments` raised TypeError"),
        (lambda *_: [1.0], "must return a list of real, dense tensors"),
        (lambda *request: [pair(*request)], "Pass each tensor by itself"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    assert message in failure_of(axpy, axpy, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        sign_step,
        lambda y, x: y.mul_(0.9).add_(x, alpha=0.1),
        lambda y, x: (y * y.sigmoid() * x, x.relu()),
        lambda y, x: (y.float() * x.float()).sum().item(),
        lambda y, x: (y.double() * 10).round().to(torch.int8),
        lambda y, x: y.masked_fill(x > 0, -math.inf),
    ],
)
def test_what_only_rounds_passes(function, dtype):
    assert list(workload_of(function, function, dtype=dtype).contenders) == ["yours", "eager torch"]


def test_an_element_at_a_jump_may_take_either_side():
    def arguments(shape, dtype, device):
        y, x = pair(shape, dtype, device)
        y[0], x[0] = 0.1, 0.3  # in fp32, 3 * y == x
        return [y, x]

    def side(y, x):
        return (3 * y - x).sign()

    y, x = arguments((1,), torch.float32, CPU)
    assert side(y, x) != side(y.double(), x.double())
    assert "yours" in workload_of(side, side, arguments).contenders


def test_a_stated_tolerance_lets_an_approximation_pass():
    def rough(y, x):
        return y * x * 1.001

    assert "the reference gives" in failure_of(rough, product)
    assert "yours" in workload_of(rough, product, tolerance=1e-3).contenders


def test_a_peer_that_is_too_inexact_is_left_out(capsys):
    workload = workload_of(lambda y, x: y.clone(), lambda y, x: (y + 1000) - 1000, dtype=torch.bfloat16)
    assert list(workload.contenders) == ["yours"]
    assert "eager torch is left out, since it is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "settings", "bytes_an_element"),
    [
        (axpy, {}, 6),
        (lambda y, x: y.add_(x), {}, 6),  # it returns an argument, which counts once
        (copy_twice, {}, 4),
        (lambda y, x: (y * x).float(), {}, 8),
        (axpy, {"nbytes": lambda y, x: 5 * y.numel()}, 5),
    ],
)
def test_the_traffic_follows_from_what_is_read_and_written(function, settings, bytes_an_element):
    workload = workload_of(function, function, dtype=torch.bfloat16, **settings)
    assert workload.nbytes == bytes_an_element * LENGTH


def test_the_yardstick_takes_any_number_of_tensors():
    move = ways_to_move(1000, [4, 4, 2], [4, 2, 1, 1], [4, 2])[0]
    move()
    # All began as ones. The sum of those that are read is added to those updated, and written to the rest.
    assert [tensor.unique().item() for [tensor] in move.args[2]] == [1, 1, 1, 4, 4, 4, 4, 3, 3]
