"""Builds the kernels for real GPUs, without one.

The real launchers run against Triton's specialisation, cache and compiler; only the launch is left out.
That takes a process without the interpreter. As a script, this file prints a record of every call for one
target, or of those named after it. GRADKIT_LONG=1 builds every combination of dtypes and modes.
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
from pathlib import Path

import torch
import triton

import gradkit.kernels
from examples.own_rules import AdEMAMix, Lion
from gradkit.kernels import AdamWSettings, AdamWTensors, int8_bytes
from gradkit.kernels.internal import ADAMW, AMSGRAD, Momenta, UpdateTensors, compact_zeros
from gradkit.step.internal import formula_of
from gradkit.step.rules.muon.rule import DESCENT
from testing.rules import EveryOperation

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
DOUBLED = "sm_80"  # also built with twice the elements for each thread
COUNTED = "sm_90"  # whose instructions are counted
BF16, FP16, FP32, FP64 = FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
BOTH = False, True
MASTERS, MOMENTS = (FP32, torch.int16, torch.int8, None), (FP32, BF16, torch.int8)
SMALL_KERNELS = {"numbers_kernel", "merge_kernel", "total_kernel"}  # they read no gradient

# (tensors, length, offset, scalar). Triton would specialise on 1, on multiples of 16, and on needing 64 bits.
FIRST_INPUT = (3, 5000, 0, 0.3)
OTHER_INPUTS = [(1, 1, 1, 0.0), (16, 4096, 3, 2.0), (17, 16, 0, 1e-300), (1, 2**31 + 8, 0, -1.5)]


class CompactSums:
    """In the place of a dtype."""

    itemsize = 2

    def __repr__(self):
        return "compact"


COMPACT = CompactSums()
SUMS = (*FLOATS, COMPACT)


def tensors(dtype, count, length, offset):
    device = "meta" if length > 2**31 else "cpu"
    if dtype is COMPACT:
        return [compact_zeros(length + -length % 64, device, {length})[:length] for _ in range(count)]
    return [torch.empty(offset + length, dtype=dtype, device=device)[offset:] for _ in range(count)]


def scalar_like(value, count):
    """A float or a device scalar of either width, by turns."""
    return {16: torch.tensor(value, dtype=FP32), 17: torch.tensor(value, dtype=FP64)}.get(count, value)


# Each call returns the dtypes of the tensors that its kernel should load, and of those that it should store.


def accumulate(dst, src, overwrite, backend, shape, value):
    backend.accumulate(tensors(dst, *shape), tensors(src, *shape), scalar_like(value, shape[0]), overwrite)
    return [src] if overwrite else [src, dst], [dst]


def add_cast(dst, first, second, backend, shape, value):
    backend.add_cast(*(tensors(d, *shape) for d in (dst, first, second)), scalar_like(value, shape[0]))
    return [first, second], [dst]


def scale(dtype, backend, shape, value):
    backend.scale(tensors(dtype, *shape), scalar_like(value, shape[0]))
    return [dtype], [dtype]


def power_sums(dtype, p, backend, shape, value):
    backend.power_sums([[t] for t in tensors(dtype, *shape)], p + abs(value) if p == 3 else p)
    return [dtype], []


def sum_rows(dst, rows, overwrite, backend, shape, value, squares=True):
    count, length, offset = shape
    width = int8_bytes(length) if rows == torch.uint8 else length
    (flat,) = tensors(rows, 1, count * width, 4 * offset)
    own = tensors(rows, 1, width, 0)[0] if offset else None
    method = backend.sum_int8 if rows == torch.uint8 else backend.sum_rows
    method(tensors(dst, *shape)[0], flat.view(count, width), own, value, overwrite, squares=squares)
    return [rows, rows] if overwrite else [rows, rows, dst], [dst]  # the first row, and a loop


def sum_rows_without_squares(*arguments):
    return sum_rows(*arguments, squares=False)


def sum_int8(dst, overwrite, backend, shape, value):
    return sum_rows(dst, torch.uint8, overwrite, backend, shape, value)


def pack_int8(dtype, residual, backend, shape, value):
    (payload,) = tensors(torch.uint8, 1, int8_bytes(shape[1]), 4 * shape[2])
    backend.pack_int8(
        payload, tensors(dtype, *shape)[0], value, tensors(FP32, *shape)[0] if residual else None
    )
    return [dtype] + [FP32] * residual, [torch.int8] + [FP32] * residual


def adamw(weight, grad, amsgrad, backend, shape, value):
    wide, count = FP64 if weight == FP64 else FP32, shape[0]
    batch = AdamWTensors(
        *(tensors(dtype, *shape) for dtype in (weight, grad, wide, wide)),
        steps=[torch.tensor(float(count)) for _ in range(count)],
        masters=tensors(wide, *shape) if weight != wide else None,
        max_exp_avg_sqs=tensors(wide, *shape) if amsgrad else None,
    )
    scalar = scalar_like(value, count)
    settings = AdamWSettings(scalar, beta1=value / 4, weight_decay=value)
    backend.adamw(batch, settings, scalar, torch.tensor(False) if count > 3 else None)
    written = [weight] + [wide] * (2 + amsgrad + (weight != wide))
    return [*written, grad], written


def traced(formula, options, weight, master, moment, backend, shape, grad=FP32):
    count, coded, wide = shape[0], moment == torch.int8, FP64 if weight == FP64 else FP32
    moments = [torch.uint8 if coded and not is_signed else moment for is_signed in formula.moments.values()]
    is_lean = (weight.itemsize == 2 and master != FP32) or moment != wide
    batch = UpdateTensors(
        tensors(weight, *shape),
        tensors(grad, *shape),
        master and tensors(master, *shape),
        [tensors(dtype, *shape) for dtype in moments],
        [torch.tensor(float(count)) for _ in range(count)],
        [tensors(FP32, count, 1, 0) for _ in moments if coded],
        [2**32 - 1] * count * is_lean,
    )
    defaults = {name: each.default for name, each in formula.options.items()}
    backend.traced_update(batch, *formula.bound(defaults | options, wide, options["lr"]), None)
    written = [dtype for dtype in (weight, master, *moments) if dtype]
    return [*written, grad], written


def lean_adamw(weight, master, moment, backend, shape, value, amsgrad=False, grad=FP32):
    options = vars(AdamWSettings(value))
    return traced(AMSGRAD if amsgrad else ADAMW, options, weight, master, moment, backend, shape, grad)


def lion(*arguments):
    *arguments, shape, value = arguments
    return traced(formula_of(Lion), {"lr": scalar_like(value, shape[0])}, *arguments, shape)


def ademamix(*arguments):
    *arguments, value = arguments
    return traced(formula_of(AdEMAMix), {"lr": value, "warmup": 100}, *arguments)


def every_operation(*arguments):
    *arguments, value = arguments
    return traced(formula_of(EveryOperation), {"lr": value}, *arguments)


def lean_adamw_on_compact_sums(*arguments):
    return lean_adamw(*arguments, grad=COMPACT)


def lean_amsgrad(*arguments):
    return lean_adamw(*arguments, amsgrad=True)


def masters(weight, master, splits, backend, shape, value):
    whole, rounded, rest = (tensors(dtype, *shape)[0] for dtype in (FP32, weight, master))
    if splits:
        backend.split_master(whole, rounded, rest, torch.tensor(1.0), shape[0])
    else:
        backend.join_master(whole, rounded, rest)
    return ([FP32], [weight, master]) if splits else ([weight, master], [FP32])


def push_momenta(momentum, direction, backend, shape, value, grad=FP32):
    count, coded = shape[0], momentum == torch.int8
    scales, steps = (tensors(FP32, count, 1, 0) if coded else None for _ in range(2))
    batch = Momenta(
        tensors(grad, *shape),
        tensors(momentum, *shape),
        scales,
        tensors(direction, *shape),
        steps,
        [7] * count,
    )
    backend.push_momenta(batch, value, True, scalar_like(value, count), None)
    return [grad, momentum], [direction, momentum]


def push_momenta_on_compact_sums(*arguments):
    return push_momenta(*arguments, grad=COMPACT)


def descend(master, direction, backend, shape, value):
    options = {"lr": scalar_like(value, shape[0]), "weight_decay": value}
    return traced(DESCENT, options, BF16, master, FP32, backend, shape, direction)


# Each call's launches, and its representative and full choices of dtypes and modes.
CALLS = {
    accumulate: (1, [(FP32, BF16, False), (BF16, FP64, True), (COMPACT, BF16, False)], [SUMS, SUMS, BOTH]),
    add_cast: (1, [(BF16, FP32, BF16), (BF16, COMPACT, BF16)], [FLOATS, SUMS, FLOATS]),
    scale: (1, [(FP16,)], [SUMS]),
    power_sums: (
        2,
        [(FP16, 2), (FP32, 1), (FP32, -math.inf), (FP32, 3), (COMPACT, 2)],
        [SUMS, (0, 1, 2, 3, math.inf, -math.inf)],
    ),
    sum_rows: (2, [(FP32, BF16, False), (COMPACT, BF16, False)], [SUMS, FLOATS, BOTH]),
    sum_rows_without_squares: (1, [(BF16, BF16, True)], [SUMS, FLOATS, BOTH]),
    sum_int8: (2, [(FP32, True)], [(*FLOATS[:3], COMPACT), BOTH]),
    pack_int8: (1, [(FP32, True), (COMPACT, True)], [(*FLOATS[:3], COMPACT), BOTH]),
    adamw: (2, [(BF16, FP32, False)], [FLOATS, SUMS, BOTH]),
    masters: (1, [(BF16, torch.int16, False), (BF16, torch.int8, True)], [(BF16, FP16), (torch.int8,), BOTH]),
    push_momenta: (1, [(torch.int8, BF16)], [(FP32, BF16, torch.int8), (BF16, FP32)]),
    descend: (2, [(FP32, BF16)], [MASTERS, (BF16, FP32)]),
    lion: (2, [(BF16, torch.int8, torch.int8)], [(BF16,), MASTERS, MOMENTS]),
    ademamix: (2, [(BF16, torch.int8, torch.int8)], [(BF16,), MASTERS, MOMENTS]),
    every_operation: (2, [(BF16, FP32, FP32)], [(BF16,), MASTERS, MOMENTS]),
    push_momenta_on_compact_sums: (1, [], [(FP32, BF16, torch.int8), (BF16,)]),
    lean_adamw_on_compact_sums: (
        2,
        [(BF16, torch.int8, torch.int8)],
        [(BF16,), (FP32, torch.int8, None), (FP32, BF16, torch.int8)],
    ),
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


class Compiler:
    """Takes over Triton for the rest of the process, so that a launch only builds its kernel."""

    def __init__(self, target):
        triton.runtime.driver.set_active(AbsentGpu(target))
        self.target, self.launched, run = target, [], triton.JITFunction.run

        def only_build(function, *words, warmup, **constants):
            """Returns no build for gradkit to keep, so that Triton chooses one for every call."""

            def build(factor):
                return run(function, *words, warmup=True, **{**constants, "TILE": factor * constants["TILE"]})

            self.launched.append((build(1), build))

        triton.JITFunction.run = only_build

    def record(self, call, choice):
        from gradkit.kernels.backends.triton import TritonBackend

        picks = []
        for *shape, value in [FIRST_INPUT, *OTHER_INPUTS]:
            self.launched.clear()
            traffic = call(*choice, TritonBackend(), shape, value)
            picks.append([build.hash for build, _ in self.launched])
        (again,) = (again for build, again in self.launched if build.name not in SMALL_KERNELS)
        return {
            "call": f"{call.__name__}{choice}",
            "picks": picks,
            "traffic": [[dtype.itemsize for dtype in dtypes] for dtypes in traffic],
            "builds": [self.describe(build) for build, _ in self.launched],
            "doubled": again(2).asm["ptx"] if self.target == DOUBLED else None,
        }

    def describe(self, build):
        tile = build.src.constants[(build.src.fn.arg_names.index("TILE"),)]
        facts = {"name": build.name, "tile": None if build.name in SMALL_KERNELS else tile}
        if "cubin" not in build.asm:
            return {**facts, "code": build.asm["amdgcn"]}
        tools = triton.knobs.nvidia
        usage = inspect_cubin(build, tools.cuobjdump, "-res-usage")
        return {
            **facts,
            "code": build.asm["ptx"],
            "sass": inspect_cubin(build, tools.nvdisasm, "-c") if self.target == COUNTED else None,
            "usage": {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", usage)},
            "per_thread": tile // (32 * build.metadata.num_warps),
        }


def inspect_cubin(build, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, option, file.name], text=True)


def build_all(target, *names):
    compiler = Compiler(target)
    for call, (launches, representative, axes) in CALLS.items():
        if names and call.__name__ not in names:
            continue
        for choice in itertools.product(*axes) if os.environ.get("GRADKIT_LONG") == "1" else representative:
            yield {**compiler.record(call, choice), "launches": launches}


def declared_kernels():
    folders = [path.parent.name for path in Path(gradkit.kernels.__file__).parent.glob("ops/*/triton.py")]
    forms = [importlib.import_module(f"gradkit.kernels.ops.{folder}.triton") for folder in folders]
    return {name: each for form in forms for name, each in vars(form).items() if name.endswith("_kernel")}


if __name__ == "__main__":
    json.dump(list(build_all(*sys.argv[1:])), sys.stdout)
