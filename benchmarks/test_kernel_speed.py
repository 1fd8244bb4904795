"""The workloads of `gradkit bench kernels`, for pytest-benchmark. Each group compares one with its peers."""

import functools
import subprocess
import sys
import time

import pytest
import torch

from gradkit.tools.bench.suites import shapes_of
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.kernels import BENCHMARKS

PEERS = {
    **dict.fromkeys(["accumulate", "add-cast", "sum-rows", "adamw"], "chunked torch"),
    **dict.fromkeys(["clip", "clip-under"], "torch, dot and a branch"),
}
CASES = [(kernel, "64M", PEERS.get(kernel, "eager torch")) for kernel in BENCHMARKS]
CASES.append(("accumulate", "2000x1K", "_foreach"))


@functools.lru_cache(maxsize=1)
def workload_of(kernel, size):
    return BENCHMARKS[kernel].build(Case(size, shapes_of(size), torch.bfloat16, torch.device("cpu")))


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("kernel", "size", "contender"),
    [
        (kernel, size, name)
        for kernel, size, peer in CASES
        for name in ("gradkit", peer)
        if name == "gradkit" or "int8" not in kernel
    ],
)
def test_kernel(benchmark, threads, kernel, size, contender):
    workload = workload_of(kernel, size)
    workload.check(contender)
    benchmark.group = f"{workload.name}, {threads} threads"
    benchmark.pedantic(workload.contenders[contender], setup=workload.before, rounds=9, warmup_rounds=1)


FIRST_CALL = """
import time, torch
from gradkit.kernels import cast_scale_accumulate_
began = time.perf_counter()
cast_scale_accumulate_(torch.zeros(8), torch.ones(8, dtype=torch.bfloat16))
print(time.perf_counter() - began)
"""


class Clock:
    """Advances by what the child process measured, which leaves out its start and `import torch`."""

    now = 0.0

    def __call__(self):
        return self.now + time.perf_counter() * 1e-9  # the plugin waits for a clock to tick


CLOCK = Clock()


@pytest.mark.benchmark(group="first call with a warm disk cache", timer=CLOCK)
def test_first_call(benchmark):
    def first_call():
        CLOCK.now += float(subprocess.check_output([sys.executable, "-c", FIRST_CALL]))

    benchmark.pedantic(first_call, rounds=3, warmup_rounds=1)
