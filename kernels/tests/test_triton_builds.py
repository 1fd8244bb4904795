"""Reads the machine code that `testing/triton_builds.py` builds for real GPUs."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from testing.sass import Path, aligned_path
from testing.triton_builds import BF16, COUNTED, DOUBLED, OTHER_INPUTS, TARGETS, declared_kernels

NVIDIA = ["sm_80", "sm_90", "sm_100"]
EIGHT_BIT_ADAMW = f"lean_adamw{BF16, torch.int8, torch.int8}"


def record(target, *names):
    command = [sys.executable, "-m", "testing.triton_builds", target, *names]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def calls():
    """The record of every call, for each target."""
    with ThreadPoolExecutor(min(len(TARGETS), os.cpu_count())) as pool:
        return dict(zip(TARGETS, pool.map(record, TARGETS), strict=True))


def builds(calls, target):
    return [(call["call"], build) for call in calls[target] for build in call["builds"]]


def eight_bit_adamw(calls, target):
    (found,) = (build for call, build in builds(calls, target) if call == EIGHT_BIT_ADAMW and build["tile"])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds(calls, target):
    assert {build["name"] for _, build in builds(calls, target)} == set(declared_kernels())


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_lengths_counts_alignments_and_scalars_neither_compile_nor_launch_more(calls, target):
    for call in calls[target]:
        first, *others = call["picks"]
        assert len(first) == call["launches"], call["call"]
        assert others == [first] * len(OTHER_INPUTS), call["call"]


def wide_traffic(call, build):
    """The bytes that one thread should load and store in 128-bit accesses: all but those of 8-bit state."""
    shares = [[size * build["per_thread"] for size in sizes] for sizes in call["traffic"]]
    is_state = call["call"].startswith(
        ("lean_adamw", "lion", "ademamix", "every_operation", "masters", "push_momenta", "descend")
    )
    return [sum(share for share in each if not (is_state and share == 8)) for each in shares]


def vector_bytes(code, operation):
    """How many bytes one thread moves in 128-bit accesses."""
    return 16 * len(re.findall(rf"\b{operation}\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)\b", code))


def test_one_kernel_builds_with_128_bit_accesses():
    plain, compact = record(COUNTED, "add_cast")
    for call in (plain, compact):
        (build,) = call["builds"]
        assert aligned_path(build["sass"]).wide_bytes == sum(wide_traffic(call, build))


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA)
def test_the_aligned_path_moves_every_element_once_in_128_bit_accesses(calls, target):
    for call in calls[target]:
        (build,) = (build for build in call["builds"] if build["tile"])
        moved = [vector_bytes(build["code"], operation) for operation in ("ld", "st")]
        assert moved == wide_traffic(call, build), call["call"]


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA)
def test_8_bit_state_moves_in_64_bit_accesses(calls, target):
    code = eight_bit_adamw(calls, target)["code"]
    assert [len(re.findall(rf"\b{operation}\.global\S*\.v2\.b32\b", code)) for operation in ("ld", "st")] == [
        3,
        3,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA)
def test_nvidia_builds_do_not_spill(calls, target):
    for call, build in builds(calls, target):
        usage = build["usage"]
        assert usage["STACK"] == usage["LOCAL"] == 0, call
        assert usage["REG"] <= (168 if "float64" in call else 128), call  # room for 12 or 16 warps


def inexact_operations(code):
    """How many fp32 operations of each kind differ from IEEE's plain ones."""
    counts = Counter()
    for opcode in re.findall(r"\b(?:fma|div\.full|\w+\.approx|(?!abs)\w+(?:\.\w+)*\.ftz)\S*\.f32\w*", code):
        kind = ".".join(opcode.split(".")[:2]) if opcode.startswith(("fma.rn.f32", "sqrt.approx")) else opcode
        counts[kind] += 2 if opcode.endswith("x2") else 1  # sm_100 has instructions for pairs
    return counts


def written_on_purpose(call, build):
    """The fmas of a rule's `lerp`, and the fmas and approximate roots that make 8-bit moments.

    All means share one of their two fmas. test_triton_formats.py shows those of the encoders harmless.
    """
    if build["name"] == "update_kernel":
        lerps, means, variances = {"lion": (2, 1, 0), "ademamix": (3, 2, 1)}.get(
            call.split("(")[0], (0, 1, 1)
        )
        if not call.endswith("torch.int8)"):
            means = variances = 0
        elements = build["per_thread"] + build["per_thread"] // 4  # the masked path takes a quarter at a time
        counts = {"fma.rn": lerps + means + bool(means) + 2 * variances, "sqrt.approx": means + 2 * variances}
        return {kind: count * elements for kind, count in counts.items() if count}
    if re.match(r"push_momenta\w*\(torch.int8", call):
        elements = 2 * build["per_thread"]
        return {"fma.rn": 2 * elements, "sqrt.approx": elements}
    return {}


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA)
def test_nvidia_builds_have_no_atomics_and_round_as_ieee_does(calls, target):
    for call, build in builds(calls, target):
        assert not re.search(r"\b(atom|red)\.", build["code"]), call
        if build["name"] != "numbers_kernel" and not call.startswith(
            "every_operation"
        ):  # they call libdevice
            assert inexact_operations(build["code"]) == written_on_purpose(call, build), call


@pytest.mark.slow
def test_8_bit_adamw_takes_at_most_140_instructions_an_element(calls):
    build = eight_bit_adamw(calls, COUNTED)
    assert aligned_path(build["sass"]).instructions <= 140 * build["per_thread"]


@pytest.mark.slow
def test_the_counted_path_is_the_one_that_moves_the_whole_tile(calls):
    for call in calls[COUNTED]:
        (build,) = (build for build in call["builds"] if build["tile"])
        assert aligned_path(build["sass"]).wide_bytes == sum(wide_traffic(call, build)), call["call"]


@pytest.mark.slow
def test_the_count_grows_with_the_aligned_path_alone(calls):
    sass = eight_bit_adamw(calls, COUNTED)["sass"]

    def grown_by_one_before(pattern):
        planted, places = re.subn(rf"(?m)^(?=.*{pattern})", "/*0*/ NOP ;\n", sass)
        assert places
        return aligned_path(planted).instructions - aligned_path(sass).instructions

    assert grown_by_one_before(r"STG\.E\.128") == 1  # the weights
    assert grown_by_one_before(r"STG\.E\.64") == 3  # the 8-bit state
    assert grown_by_one_before(r"STG\.E\.U8") == 0  # the same, on the masked path
    assert grown_by_one_before(r"CALL\.") == 0


def listing(*lines):
    return "\n".join(line if line.endswith(":") else f"  /*00f0*/  {line} ;" for line in lines)


def test_the_count_takes_each_loop_once_and_the_longer_side_of_a_choice():
    search = ["@P0 EXIT", "@P0 BRA `(.found)", ".search:", "LDG.E.64 R2", "@P0 BRA `(.search)", ".found:"]
    aligned = ["@P1 BRA `(.masked)", "LDG.E.128 R4", "@P2 FMUL R4", "BAR.SYNC 0x0", "STG.E.128 R4", "EXIT"]
    masked = [".masked:", *["LDG.E R4"] * 20, "EXIT"]
    assert aligned_path(listing(*search, *aligned, *masked)) == Path(32, 4 + 6, 1)


def test_a_kernel_that_always_calls_is_not_counted():
    with pytest.raises(ValueError, match="takes a call"):
        aligned_path(listing("CALL.REL.NOINC `(.slow)", "EXIT", ".slow:", "RET.REL.NODEC R2"))


def fp64_instructions(code):
    return len(re.findall(r"^\s*(?:@\S+\s+)?[\w.]+\.f64\b", code, re.MULTILINE))


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA)
def test_no_load_goes_through_the_read_only_cache(calls, target):
    """The masked path of the row sums reads back what other threads have just written."""
    for call, build in builds(calls, target):
        assert not re.search(r"\bld\.global\S*\.nc\b", build["code"]), call


@pytest.mark.slow
def test_amd_builds_have_wide_accesses_and_no_spills_atomics_or_fused_casts(calls):
    for call, build in builds(calls, "gfx942"):
        assert re.search(r"\.vgpr_spill_count:\s+0\b", build["code"]), call
        assert not re.search(r"_atomic_|v_fma_mix(lo|hi)", build["code"]), call
        assert not build["tile"] or re.search("_load_dwordx[24]", build["code"]), call
