"""Reads the machine code that `testing/triton_builds.py` builds for real GPUs."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from testing.triton_builds import BF16, DOUBLED, OTHER_INPUTS, TARGETS, declared_kernels

NVIDIA = ["sm_80", "sm_90", "sm_100"]


@pytest.fixture(scope="module")
def calls():
    """The record of every call, for each target."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}

    def record(target):
        command = [sys.executable, "-m", "testing.triton_builds", target]
        done = subprocess.run(command, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    with ThreadPoolExecutor(min(len(TARGETS), os.cpu_count())) as pool:
        return dict(zip(TARGETS, pool.map(record, TARGETS), strict=True))


def builds(calls, target):
    return [(call["call"], build) for call in calls[target] for build in call["builds"]]


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds(calls, target):
    assert {build["name"] for _, build in builds(calls, target)} == set(declared_kernels())


@pytest.mark.parametrize("target", TARGETS)
def test_lengths_counts_alignments_and_scalars_neither_compile_nor_launch_more(calls, target):
    for call in calls[target]:
        first, *others = call["picks"]
        assert len(first) == call["launches"], call["call"]
        assert others == [first] * len(OTHER_INPUTS), call["call"]


def wide_traffic(call, build):
    """The bytes that one thread should load and store in 128-bit accesses: all but those of 8-bit state."""
    shares = [[size * build["per_thread"] for size in sizes] for sizes in call["traffic"]]
    is_state = call["call"].startswith(("lean_adamw", "masters", "push_momenta", "descend"))
    return [sum(share for share in each if not (is_state and share == 8)) for each in shares]


def vector_bytes(code, operation):
    """How many bytes one thread moves in 128-bit accesses."""
    return 16 * len(re.findall(rf"\b{operation}\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)\b", code))


@pytest.mark.parametrize("target", NVIDIA)
def test_the_aligned_path_moves_every_element_once_in_128_bit_accesses(calls, target):
    for call in calls[target]:
        (build,) = (build for build in call["builds"] if build["tile"])
        moved = [vector_bytes(build["code"], operation) for operation in ("ld", "st")]
        assert moved == wide_traffic(call, build), call["call"]


@pytest.mark.parametrize("target", NVIDIA)
def test_8_bit_state_moves_in_64_bit_accesses(calls, target):
    name = f"lean_adamw{BF16, torch.int8, torch.int8}"
    (code,) = (build["code"] for call, build in builds(calls, target) if call == name and build["tile"])
    assert [len(re.findall(rf"\b{operation}\.global\S*\.v2\.b32\b", code)) for operation in ("ld", "st")] == [
        3,
        3,
    ]


@pytest.mark.parametrize("target", NVIDIA)
def test_nvidia_builds_do_not_spill(calls, target):
    for call, build in builds(calls, target):
        usage = build["usage"]
        assert usage["STACK"] == usage["LOCAL"] == 0, call
        assert usage["REG"] <= (168 if "float64" in call else 128), call  # room for 12 or 16 warps


@pytest.mark.parametrize("target", NVIDIA)
def test_nvidia_builds_have_no_atomics_and_round_as_ieee_does(calls, target):
    for call, build in builds(calls, target):
        assert not re.search(r"\b(atom|red)\.", build["code"]), call
        assert not re.search(
            r"\b(fma|div\.full|\w+\.approx|(?!abs)\w+(\.\w+)*\.ftz)\S*\.f32", build["code"]
        ), call


def fp64_instructions(code):
    return len(re.findall(r"^\s*(?:@\S+\s+)?[\w.]+\.f64\b", code, re.MULTILINE))


def test_fp64_work_grows_with_the_elements_only_for_fp64_data_and_unusual_orders(calls):
    for call in calls[DOUBLED]:
        (build,) = (build for build in call["builds"] if build["tile"])
        plain, doubled = fp64_instructions(build["code"]), fp64_instructions(call["doubled"])
        if re.match(r"power_sums.*, 3\)", call["call"]) or call["call"].startswith(
            "accumulate(torch.bfloat16, torch.float64"
        ):
            assert doubled > plain, call["call"]  # which shows that the count can tell
        elif "float64" not in call["call"]:
            assert doubled == plain <= 32, call["call"]


@pytest.mark.parametrize("target", NVIDIA)
def test_no_load_goes_through_the_read_only_cache(calls, target):
    """The masked path of the row sums reads back what other threads have just written."""
    for call, build in builds(calls, target):
        assert not re.search(r"\bld\.global\S*\.nc\b", build["code"]), call


def test_amd_builds_have_wide_accesses_and_no_spills_atomics_or_fused_casts(calls):
    for call, build in builds(calls, "gfx942"):
        assert re.search(r"\.vgpr_spill_count:\s+0\b", build["code"]), call
        assert not re.search(r"_atomic_|v_fma_mix(lo|hi)", build["code"]), call
        assert not build["tile"] or re.search("_load_dwordx[24]", build["code"]), call
