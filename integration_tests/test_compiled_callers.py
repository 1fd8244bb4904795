"""Inside a compiled function, each call gives its eager result, and Dynamo traces none of gradkit."""

import copy
import logging.handlers
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit import clip, kernels, norms
from gradkit.core import Mesh, Residuals, Transport
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW, LossScale, TokenMean

LONG = os.environ.get("GRADKIT_LONG") == "1"
NEVER_TRACED = ("gradkit.", "numba", "concurrent")


@contextmanager
def watched_dynamo():
    """Fails if Dynamo warns, compiles a function more than twice, or takes up one of gradkit's frames."""
    from torch._dynamo import convert_frame

    torch.compiler.reset()
    logged, logger = logging.handlers.BufferingHandler(100), logging.getLogger("torch._dynamo")
    logged.setLevel(logging.WARNING)
    logger.addHandler(logged)
    try:
        with (
            mock.patch.object(convert_frame, "_compile", wraps=convert_frame._compile) as compiles,
            torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True),
            warnings.catch_warnings(record=True) as warned,
        ):
            yield
    finally:
        logger.removeHandler(logged)
    frames = [(call.args[1].get("__name__", ""), call.args[0].co_name) for call in compiles.call_args_list]
    assert frames
    traced = [frame for frame in frames if frame[0].startswith(NEVER_TRACED)]
    assert not traced, traced
    assert not [record.getMessage() for record in logged.buffer]
    assert not [str(each.message) for each in warned if each.category is UserWarning]


def assert_same_when_compiled(build, backend="eager"):
    """`build()` gives a function of one tensor, with state of its own."""
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        function, data = build(), torch.randn(4, 4) + (dist.get_rank() if dist.is_initialized() else 0)
        if compiled:
            with watched_dynamo():
                function = torch.compile(function, backend=backend)
                results.append([copy.deepcopy(function(each)) for each in data])
        else:
            results.append([copy.deepcopy(function(each)) for each in data])
    torch.testing.assert_close(*results, **({} if backend == "inductor" else {"rtol": 0, "atol": 0}))


def every_kernel():
    state = kernels.AdamWTensors(*([torch.ones(4)] for _ in range(4)), [torch.zeros(())])
    total, payload = state.grads[0], torch.empty(kernels.int8_bytes(4), dtype=torch.uint8)

    def run(x):
        kernels.cast_scale_accumulate_(total, x * 2, 0.5)
        kernels.add_cast_(total, total, x)
        kernels.pack_int8_(payload, x)
        squares = kernels.sum_int8_(total, payload[None]) + kernels.sum_rows_(total, x[None])
        kernels.scale_(total, x[0])
        kernels.adamw_(state, kernels.AdamWSettings(), skip=x[0] > 0)
        merged = kernels.merge_power_sums(kernels.power_sums([[x], [total]], 3.0), 3.0)
        return squares + kernels.sum_of_squares(x), kernels.norm_from_power_sums(merged, 3.0), state.weights

    return run


def on_a_chosen_back_end():
    def run(x):
        with kernels.use_backend("reference"):
            return kernels.sum_of_squares(x + 1) + len(kernels.backend_for("cpu").name)

    return run


def every_norm_and_clip():
    model, auto, z = nn.Sequential(nn.Linear(4, 2)), clip.AutoClip(), clip.ZClip(warmup_steps=2)

    def run(x):
        model.zero_grad()
        model(x).square().sum().backward()
        groups, accumulator = norms.group_parameters(model), norms.NormAccumulator()
        accumulator.add("x", x * 2)
        seen = [accumulator.norm("x"), accumulator.squared_norm("x"), accumulator.norms()]
        seen += [norms.total_norm(model.parameters()), norms.grad_norm(model), norms.grad_norms(groups)]
        seen += [auto.clip_(model), z.clip_(model), z.threshold(x.norm())]
        seen += [clip.clip_grad_norm_(model.parameters(), 1.0), clip.clip_grad_norms_(groups, 0.9)]
        clip.clip_grads_with_norm_(model, 0.8, seen[-2])
        clip.clip_grad_unitwise_(model, 0.5)
        clip.clip_grad_value_(model, 0.1)
        return seen, model[0].weight.grad * 2

    return run


def fused_adamw():
    model = nn.Linear(4, 2)
    optimizer = FusedAdamW(model.parameters(), lr=0.1)

    def run(x):
        model(x).square().sum().backward()
        clip.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return model(x).detach()

    return run


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(every_kernel, marks=pytest.mark.slow),
        on_a_chosen_back_end,
        every_norm_and_clip,
        fused_adamw,
    ],
)
def test_in_one_process(build):
    assert_same_when_compiled(build, "aot_eager" if build is fused_adamw else "eager")


@pytest.mark.slow
@pytest.mark.skipif(not (LONG and shutil.which("g++")), reason="needs GRADKIT_LONG=1 and a C++ compiler")
def test_with_inductor():
    assert_same_when_compiled(fused_adamw, "inductor")


def test_a_function_can_be_compiled_itself():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert torch.compile(norms.total_norm, backend="eager")([torch.tensor([3.0, 4.0])]) == 5


def every_transport_call():
    mesh = Mesh.create({"dp": 2})
    transport, residuals = Transport(None, "cpu", wire=torch.int8), Residuals()

    def run(x):
        total, row = x * 2, torch.empty(4 // mesh.size("dp"))
        squares = transport.all_reduce(total, residuals=residuals).wait()
        residuals.clear_if(~squares.isfinite())
        transport.reduce_scatter(row, x).wait()
        transport.all_gather(gathered := x + 1).wait()
        return total + gathered, row, norms.total_norm(x, mesh=mesh)

    return run


def whole_step():
    model, tokens, scale = nn.Linear(4, 2), TokenMean(), LossScale(4.0, growth_interval=2)
    buffers = GradBuffers(model, shard="dp", wire=torch.bfloat16)
    optimizer = ComposedOptimizer(model, stages=[scale, tokens, ClipNorm(1.0)], lr=0.1)

    def run(x):
        with buffers.no_sync():
            model(x).sum().backward()
        buffers.add(model.bias, x[:2])
        buffers.discard(model.bias)
        buffers.add(model.bias, x[2:])
        buffers.finish()
        seen = [buffers.full_grad(model.weight), buffers.local_grad(model.bias) * 1, norms.grad_norm(model)]
        buffers.zero()
        scale.scale(model(x).square().sum()).backward()
        tokens.add((x > -9).sum())
        tokens.add(3)
        optimizer.step()
        optimizer.zero_grad()
        buffers.wait_for_weights()
        return seen, model(x).detach(), optimizer.report["grad_norm"] * 1

    return run


@pytest.mark.parametrize("build", [pytest.param(every_transport_call, marks=pytest.mark.slow), whole_step])
def test_on_ranks(ranks, build):
    ranks(2, assert_same_when_compiled, build)


@pytest.mark.slow
def test_dynamo_is_not_imported_for_those_who_do_not_compile():
    """torch's optimizers import it themselves, so there is none here."""
    script = """
import sys, torch
from gradkit import clip, core, grad_buffers, norms, step
model = torch.nn.Linear(2, 2)
buffers = grad_buffers.GradBuffers(model, shard="dp", overlap_gather=True)
model(torch.ones(2)).sum().backward()
clip.clip_grad_norm_(model, 1.0), clip.ZClip().clip_(model), norms.total_norm(model), buffers.zero()
core.Transport(None, "cpu").all_reduce(torch.ones(2)).wait()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
