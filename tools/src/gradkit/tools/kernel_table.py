"""Every kernel, with the check that `gradkit doctor` runs and the workloads that `gradkit bench` times."""

from collections.abc import Callable
from typing import NamedTuple

from gradkit.tools import kernel_checks as checks
from gradkit.tools.bench import kernel_workloads as lists
from gradkit.tools.bench import wire_workloads as wires
from gradkit.tools.bench.adamw_workload import adamw
from gradkit.tools.bench.workload import Workload


class Benchmark(NamedTuple):
    build: Callable[[lists.Case], Workload]
    takes_many: bool = True  # or only one flat tensor
    takes_dtype: bool = False  # whether the dtype of gradients matters to it


class Kernel(NamedTuple):
    check: checks.Check
    benchmarks: dict[str, Benchmark]  # by the name that `--only` takes


KERNELS = {
    "accumulate": Kernel(
        checks.accumulate,
        {
            "accumulate": Benchmark(lists.accumulate, takes_dtype=True),
            "pack": Benchmark(wires.pack, takes_many=False, takes_dtype=True),
        },
    ),
    "add and cast": Kernel(checks.add_cast, {"add-cast": Benchmark(lists.add_cast, takes_dtype=True)}),
    "scale": Kernel(checks.scale, {"scale": Benchmark(lists.scale)}),
    "norms": Kernel(
        checks.norms,
        {
            "sum-of-squares": Benchmark(lists.sum_of_squares),
            "clip": Benchmark(lists.clip),
            "clip-under": Benchmark(lists.clip_under_threshold),
        },
    ),
    "sum of rows": Kernel(
        checks.sum_rows,
        {
            "sum-rows": Benchmark(wires.sum_rows, takes_many=False, takes_dtype=True),
            "unpack": Benchmark(wires.unpack, takes_many=False, takes_dtype=True),
        },
    ),
    "int8 pack and unpack": Kernel(
        checks.int8,
        {
            "pack-int8": Benchmark(wires.pack_int8, takes_many=False),
            "unpack-int8": Benchmark(wires.unpack_int8, takes_many=False),
        },
    ),
    "AdamW": Kernel(checks.adamw, {"adamw": Benchmark(adamw, takes_dtype=True)}),
    "AdamW on 8-bit state": Kernel(checks.lean_adamw, {}),  # `bench state` times it
    "Muon": Kernel(checks.muon, {}),  # and `bench muon` this
}

BENCHMARKS = {name: benchmark for kernel in KERNELS.values() for name, benchmark in kernel.benchmarks.items()}
