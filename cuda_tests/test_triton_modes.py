"""Whole steps where Triton cannot build, and with the kernels' own code in the interpreter."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

# A clip, eager steps and replays, against torch in fp64. It prints the back end and the warnings.
TRAINS = """
import copy, warnings, torch
from gpu_checks import cuda
from gradkit import kernels
from gradkit.clip import clip_grad_norm_
from gradkit.step import SkipNonFinite, compose

torch.manual_seed(0)
exact = torch.nn.Linear(70, 30).double()
model, inputs = copy.deepcopy(exact).float().cuda(), torch.zeros(70, device="cuda")
adamw, oracle = (torch.optim.AdamW(each.parameters(), lr=0.1, eps=1e-2) for each in (model, exact))

def step(model, optimizer, inputs, clip):
    model(inputs).square().sum().backward()
    clip(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

with warnings.catch_warnings(record=True) as caught, cuda.side_stream(inputs.device):
    warnings.simplefilter("always", UserWarning)
    optimizer = compose(model, adamw, stages=[SkipNonFinite()])
    ours = lambda: step(model, optimizer, inputs, clip_grad_norm_)
    for number in range(4):
        inputs.copy_(values := torch.randn(70))
        ours = cuda.captured(inputs.device, ours) if number == 2 else ours
        ours()
        step(exact, oracle, values.double(), torch.nn.utils.clip_grad_norm_)
torch.testing.assert_close(model.weight.cpu(), exact.weight.float(), rtol=0, atol=1e-5)
print(kernels.backend_for("cuda").name, *(each.message for each in caught), sep="\\n")
"""


def trains(**environment):
    done = subprocess.run(
        [sys.executable, "-c", TRAINS], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_a_compiler_it_says_so_once_and_is_right(tmp_path):
    printed = trains(CC=str(tmp_path / "no-compiler"), TRITON_CACHE_DIR=str(tmp_path))
    assert printed.startswith("reference\n")
    assert printed.count("Triton cannot build") == 1
    assert "C compiler" in printed


def test_so_it_is_without_a_cache_to_write_to(tmp_path):
    (tmp_path / "file").touch()
    printed = trains(TRITON_CACHE_DIR=str(tmp_path / "file/cache"))
    assert printed.startswith("reference\n")
    assert printed.count("Triton cannot build") == 1


@pytest.mark.stand_ins
def test_the_kernels_own_code_follows_the_tables_that_reach_the_device():
    assert trains(TRITON_INTERPRET="1").strip() == "triton"
