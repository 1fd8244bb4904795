"""Builds the kernels for real GPUs, without one, and reads the machine code.

The real launchers run against Triton's specialisation, cache and compiler; only the launch is left out.
That takes a process without the interpreter, so this file is also the script of that process. GRADKIT_LONG=1
builds every combination of dtypes and modes.
"""

import importlib
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradkit.kernels
from gradkit.kernels import AdamWSettings, AdamWTensors, int8_bytes
from gradkit.kernels.internal import Descent, LeanTensors, Momenta

triton = pytest.importorskip("triton")

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
DOUBLED = "sm_80"  # also built with twice the elements for each thread
NVIDIA = ["sm_80", "sm_90", "sm_100"]
BF16, FP16, FP32, FP64 = FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
BOTH = False, True
SMALL_KERNELS = {"coefficients_kernel", "merge_kernel", "total_kernel"}  # they read no gradient

# (tensors, length, offset, scalar). Triton would specialise on 1, on multiples of 16, and on needing 64 bits.
FIRST_INPUT = (3, 5000, 0, 0.3)
OTHER_INPUTS = [(1, 1, 1, 0.0), (16, 4096, 3, 2.0), (17, 16, 0, 1e-300), (1, 2**31 + 8, 0, -1.5)]


def tensors(dtype, count, length, offset):
    device = "meta" if length > 2**31 else "cpu"
    return [torch.empty(offset + length, dtype=dtype, device=device)[offset:] for _ in range(count)]


def scalar_like(value, count):
    """A float or a device scalar of either width, by turns."""
    return {16: torch.tensor(value, dtype=FP32), 17: torch.tensor(value, dtype=FP64)}.get(count, value)


# Each call returns the bytes an element that its kernel's code should load and store.


def accumulate(dst, src, overwrite, backend, shape, value):
    backend.accumulate(tensors(dst, *shape), tensors(src, *shape), scalar_like(value, shape[0]), overwrite)
    return src.itemsize + (0 if overwrite else dst.itemsize), dst.itemsize


def add_cast(dst, first, second, backend, shape, value):
    backend.add_cast(*(tensors(d, *shape) for d in (dst, first, second)), scalar_like(value, shape[0]))
    return first.itemsize + second.itemsize, dst.itemsize


def scale(dtype, backend, shape, value):
    backend.scale(tensors(dtype, *shape), scalar_like(value, shape[0]))
    return dtype.itemsize, dtype.itemsize


def power_sums(dtype, p, backend, shape, value):
    backend.power_sums([[t] for t in tensors(dtype, *shape)], p + abs(value) if p == 3 else p)
    return dtype.itemsize, 0


def sum_rows(dst, rows, overwrite, backend, shape, value, squares=True):
    count, length, offset = shape
    width = int8_bytes(length) if rows == torch.uint8 else length
    (flat,) = tensors(rows, 1, count * width, 4 * offset)
    own = tensors(rows, 1, width, 0)[0] if offset else None
    method = backend.sum_int8 if rows == torch.uint8 else backend.sum_rows
    method(tensors(dst, *shape)[0], flat.view(count, width), own, value, overwrite, squares=squares)
    return 2 * rows.itemsize + (0 if overwrite else dst.itemsize), dst.itemsize  # the first row, and a loop


def sum_rows_without_squares(*arguments):
    return sum_rows(*arguments, squares=False)


def sum_int8(dst, overwrite, backend, shape, value):
    return sum_rows(dst, torch.uint8, overwrite, backend, shape, value)


def pack_int8(dtype, residual, backend, shape, value):
    (payload,) = tensors(torch.uint8, 1, int8_bytes(shape[1]), 4 * shape[2])
    backend.pack_int8(
        payload, tensors(dtype, *shape)[0], value, tensors(FP32, *shape)[0] if residual else None
    )
    return dtype.itemsize + 4 * residual, 1 + 4 * residual


def adamw(weight, grad, amsgrad, backend, shape, value):
    wide, count = FP64 if weight == FP64 else FP32, shape[0]
    batch = AdamWTensors(
        *(tensors(dtype, *shape) for dtype in (weight, grad, wide, wide)),
        steps=[torch.tensor(float(count)) for _ in range(count)],
        masters=tensors(wide, *shape) if weight != wide else None,
        max_exp_avg_sqs=tensors(wide, *shape) if amsgrad else None,
    )
    scalar = scalar_like(value, count)
    settings = AdamWSettings(scalar, beta1=value / 4, weight_decay=value, maximize=count == 1)
    backend.adamw(batch, settings, scalar, torch.tensor(False) if count > 3 else None)
    written = weight.itemsize + wide.itemsize * (2 + amsgrad + (weight != wide))
    return written + grad.itemsize, written


def lean_adamw(weight, master, moment, backend, shape, value):
    count, coded = shape[0], moment == torch.int8
    batch = LeanTensors(
        *(tensors(dtype, *shape) for dtype in (weight, FP32, moment, torch.uint8 if coded else moment)),
        steps=[torch.tensor(float(count)) for _ in range(count)],
        masters=master and tensors(master, *shape),
        origins=[2**32 - 1] * count,
        scales=[tensors(FP32, count, 1, 0) if coded else None] * 2 + [None],
    )
    backend.lean_adamw(batch, AdamWSettings(value), value, None)
    written = sum(
        dtype.itemsize for dtype in (weight, master, moment, moment) if dtype and dtype.itemsize > 1
    )
    return written + 4, written


def masters(weight, master, splits, backend, shape, value):
    whole, rounded, rest = (tensors(dtype, *shape)[0] for dtype in (FP32, weight, master))
    if splits:
        backend.split_master(whole, rounded, rest, torch.tensor(1.0), shape[0])
    else:
        backend.join_master(whole, rounded, rest)
    narrow = 2 + master.itemsize * (master.itemsize > 1)
    return (4, narrow) if splits else (narrow, 4)


def push_momenta(momentum, direction, backend, shape, value):
    count, coded = shape[0], momentum == torch.int8
    scales, steps = (tensors(FP32, count, 1, 0) if coded else None for _ in range(2))
    batch = Momenta(
        tensors(FP32, *shape),
        tensors(momentum, *shape),
        scales,
        tensors(direction, *shape),
        steps,
        [7] * count,
    )
    backend.push_momenta(batch, value, True, scalar_like(value, count), None)
    return 4 + momentum.itemsize * (not coded), direction.itemsize + momentum.itemsize * (not coded)


def descend(master, direction, backend, shape, value):
    weights, masters, count = tensors(BF16, *shape), master and tensors(master, *shape), shape[0]
    batch = Descent(weights, masters, tensors(direction, *shape), tensors(FP32, count, 1, 0), [7] * count)
    backend.descend(batch, scalar_like(value, count), value, None)
    written = 2 + (master.itemsize if master and master.itemsize > 1 else 0)
    return written + direction.itemsize, written


# Each call's launches, and its representative and full choices of dtypes and modes.
CALLS = {
    accumulate: (1, [(FP32, BF16, False), (BF16, FP64, True)], [FLOATS, FLOATS, BOTH]),
    add_cast: (1, [(BF16, FP32, BF16)], [FLOATS, FLOATS, FLOATS]),
    scale: (1, [(FP16,)], [FLOATS]),
    power_sums: (
        2,
        [(FP16, 2), (FP32, 1), (FP32, -math.inf), (FP32, 3)],
        [FLOATS, (0, 1, 2, 3, math.inf, -math.inf)],
    ),
    sum_rows: (2, [(FP32, BF16, False)], [FLOATS, FLOATS, BOTH]),
    sum_rows_without_squares: (1, [(BF16, BF16, True)], [FLOATS, FLOATS, BOTH]),
    sum_int8: (2, [(FP32, True)], [FLOATS[:3], BOTH]),
    pack_int8: (1, [(FP32, True)], [FLOATS[:3], BOTH]),
    adamw: (2, [(BF16, FP32, False)], [FLOATS, FLOATS, BOTH]),
    masters: (1, [(BF16, torch.int16, False), (BF16, torch.int8, True)], [(BF16, FP16), (torch.int8,), BOTH]),
    push_momenta: (1, [(torch.int8, BF16)], [(FP32, BF16, torch.int8), (BF16, FP32)]),
    descend: (1, [(FP32, BF16)], [(FP32, torch.int16, torch.int8, None), (BF16, FP32)]),
    lean_adamw: (
        2,
        [(BF16, torch.int8, torch.int8), (BF16, torch.int16, BF16), (BF16, None, torch.int8)],
        [(BF16, FP16), (FP32, torch.int8, None), (FP32, BF16, torch.int8)],
    ),
}


class AbsentGpu:
    """As much of a driver as Triton needs to compile."""

    def __init__(self, target):
        self.get_current_target = lambda: triton.backends.compiler.GPUTarget(*TARGETS[target])
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def describe(build):
    tile = build.src.constants[(build.src.fn.arg_names.index("TILE"),)]
    facts = {"name": build.name, "tile": None if build.name in SMALL_KERNELS else tile}
    if "cubin" not in build.asm:
        return {**facts, "code": build.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {**facts, "code": build.asm["ptx"], "usage": usage, "warps": build.metadata.num_warps}


def build_all(target):
    from gradkit.kernels.triton.backend import TritonBackend

    triton.runtime.driver.set_active(AbsentGpu(target))
    launched, run = [], triton.JITFunction.run

    def only_build(function, *words, warmup, **constants):
        """Returns no build for gradkit to keep, so that Triton chooses one for every call."""

        def build(factor):
            return run(function, *words, warmup=True, **{**constants, "TILE": factor * constants["TILE"]})

        launched.append((build(1), build))

    triton.JITFunction.run = only_build
    for call, (launches, representative, axes) in CALLS.items():
        for choice in itertools.product(*axes) if os.environ.get("GRADKIT_LONG") == "1" else representative:
            picks = []
            for *shape, value in [FIRST_INPUT, *OTHER_INPUTS]:
                launched.clear()
                traffic = call(*choice, TritonBackend(), shape, value)
                picks.append([build.hash for build, _ in launched])
            (again,) = (again for build, again in launched if build.name not in SMALL_KERNELS)
            yield {
                "call": f"{call.__name__}{choice}",
                "launches": launches,
                "picks": picks,
                "traffic": traffic,
                "builds": [describe(build) for build, _ in launched],
                "doubled": again(2).asm["ptx"] if target == DOUBLED else None,
            }


@pytest.fixture(scope="module")
def calls():
    """The record of every call, for each target."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}

    def record(target):
        done = subprocess.run([sys.executable, __file__, target], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    with ThreadPoolExecutor(min(len(TARGETS), os.cpu_count())) as pool:
        return dict(zip(TARGETS, pool.map(record, TARGETS), strict=True))


def builds(calls, target):
    return [(call["call"], build) for call in calls[target] for build in call["builds"]]


def declared_kernels():
    folders = [path.parent.name for path in Path(gradkit.kernels.__file__).parent.glob("*/triton.py")]
    forms = [importlib.import_module(f"gradkit.kernels.{folder}.triton") for folder in folders]
    return {name: each for form in forms for name, each in vars(form).items() if name.endswith("_kernel")}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds(calls, target):
    assert {build["name"] for _, build in builds(calls, target)} == set(declared_kernels())


@pytest.mark.parametrize("target", TARGETS)
def test_lengths_counts_alignments_and_scalars_neither_compile_nor_launch_more(calls, target):
    for call in calls[target]:
        first, *others = call["picks"]
        assert len(first) == call["launches"], call["call"]
        assert others == [first] * len(OTHER_INPUTS), call["call"]


def vector_bytes(code, operation):
    """How many bytes one thread moves in 128-bit accesses."""
    return 16 * len(re.findall(rf"\b{operation}\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)\b", code))


@pytest.mark.parametrize("target", NVIDIA)
def test_the_aligned_path_moves_every_element_once_in_128_bit_accesses(calls, target):
    for call in calls[target]:
        (build,) = (build for build in call["builds"] if build["tile"])
        per_thread = build["tile"] // (32 * build["warps"])
        moved = [vector_bytes(build["code"], operation) / per_thread for operation in ("ld", "st")]
        assert moved == call["traffic"], call["call"]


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
        usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", build["usage"])}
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


if __name__ == "__main__":
    json.dump(list(build_all(sys.argv[1])), sys.stdout)
