"""The workloads of `gradkit bench collectives` and `step`, on two pooled ranks, for pytest-benchmark."""

import functools

import pytest
import torch

from gradkit.tools.bench.workloads.collectives import WORKLOADS
from gradkit.tools.bench.workloads.step import installed_peers, whole_step

CPU = torch.device("cpu")
PEERS = [peer for peer in installed_peers(CPU) if peer != "deepspeed-shm"]  # which may not build


@functools.lru_cache(maxsize=1)
def workload_of(name):
    return WORKLOADS[name](64, CPU) if name in WORKLOADS else whole_step("blocks", name, PEERS, CPU)


def checked(name, position):
    workload = workload_of(name)
    contender = list(workload.contenders)[position]
    workload.check(contender)
    return workload.name, contender


def prepare(name):
    workload_of(name).before()


def run(name, contender):
    workload_of(name).contenders[contender]()


def time_on_ranks(benchmark, ranks, name, position):
    benchmark.group, contender = ranks(2, checked, name, position, timeout=600)[0]

    def setup():
        ranks(2, prepare, name)

    benchmark.pedantic(ranks, (2, run, name, contender), setup=setup, rounds=9, warmup_rounds=1)


@pytest.mark.parametrize("position", [0, -1], ids=["gradkit", "torch"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_collective(benchmark, ranks, name, position):
    time_on_ranks(benchmark, ranks, name, position)


@pytest.mark.parametrize("position", range(1 + len(PEERS)), ids=["gradkit", *PEERS])
@pytest.mark.parametrize("microbatches", [1, 4])
def test_step(benchmark, ranks, microbatches, position):
    time_on_ranks(benchmark, ranks, microbatches, position)
