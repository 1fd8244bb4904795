"""`speed_test` in a user's own test file, outside this repository."""

import json
import subprocess
import sys

import pytest
import torch

from gradkit.tools import Kernel, speed_test
from gradkit.tools.errors import CommandError

USERS_FILE = """
import torch
from examples.own_rules import Lion
from gradkit.tools import Kernel, speed_test

def arguments(shape, dtype, device):
    return [torch.randn(shape, dtype=dtype, device=device)]

toy = {"size": "1K", "device": "cpu", "repeats": 2, "compile": False}
test_lion = speed_test(Lion, options={"lr": 3e-4}, **{**toy, "compile": True})
test_right = speed_test(Kernel(lambda x: x + x, lambda x: 2 * x, arguments), **toy)
test_wrong = speed_test(Kernel(lambda x: x * x, lambda x: 2 * x, arguments), **toy)
"""
DOUBLE = Kernel(lambda x: x + x, lambda x: 2 * x, lambda shape, dtype, device: [torch.randn(shape)])


@pytest.mark.slow
def test_a_users_file_gets_the_check_the_group_and_the_share(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or pytest-benchmark would time nothing
    (tmp_path / "test_mine.py").write_text(USERS_FILE)
    command = [sys.executable, "-m", "pytest", "--benchmark-json=out.json"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 6 passed" in output, output
    assert "The call: kernel(x=bfloat16[1]). A wrong result is not timed." in output
    assert output.count("of limit") == 6
    rows = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    of_lion = [row["param"] for row in rows if row["group"] == "test_lion: Lion on bf16, 1K"]
    assert of_lion == ["gradkit", "eager torch", "torch.compile"]
    assert all(row["extra_info"]["share_of_memory_limit"] > 0 for row in rows)
    assert "test_wrong[yours]" not in [row["name"] for row in rows]


def test_each_contender_is_a_case():
    [mark] = speed_test(DOUBLE, size="1K").pytestmark
    assert mark.args == ("contender", ["yours", "eager torch", "torch.compile"])


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (DOUBLE, {"size": "lots"}, "Cannot read the size"),
        (DOUBLE, {"dtype": torch.float32}, "Choose from bf16, fp16, fp32"),
        (DOUBLE, {"moment_dtype": torch.int8}, "Choose from 'fp32', 'bf16', 'int8'"),
        (DOUBLE, {"moment_dtype": "int8"}, "A Kernel has no optimizer state"),
        (DOUBLE, {"repeats": 1}, "Pass repeats=2 or more"),
        (torch.optim.Adam, {}, "Adam is no rule"),
    ],
)
def test_bad_arguments_are_refused_at_once(target, settings, message):
    with pytest.raises(CommandError, match=message):
        speed_test(target, **settings)
