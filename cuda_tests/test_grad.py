"""Random scripts that use `.grad`, under DDP on NCCL and again after `compose`."""

import os

import pytest

from testing.machine.scripts.runs import run

pytestmark = pytest.mark.gpu

COUNTS = {1: 60, 2: 60, 4: 60} if os.environ.get("GRADKIT_LONG") == "1" else {2: 12, 4: 5}


@pytest.mark.parametrize(("size", "seed"), [(size, seed) for size in COUNTS for seed in range(COUNTS[size])])
def test_a_composed_script_reads_and_trains_as_under_ddp(nccl_ranks, size, seed):
    run(nccl_ranks, size, seed, timeout=300)
