import functools
import os
from contextlib import ExitStack

import pytest
import torch

from gradkit.core.ranks.scheduling import batch_scheduled_threads
from testing.memory import freeze_heap
from testing.nccl import START_METHOD, join_nccl, serve
from testing.ranks import PRELOAD, RankPools

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure(config):
    # Processes that tests start must find the source tree too, when nothing is installed.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    PRELOAD.append("testing.warm_ranks")
    if config.getoption("numprocesses", None):
        # The workers inherit this. Idle OpenMP threads would spin on the cores that ranks are waiting for.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if hasattr(config, "workerinput"):  # then ranks far outnumber the cores, and gloo would mostly spin
        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(batch_scheduled_threads())


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests for a device that is absent, whose skips would hide the few that say something."""
    has = {"gpu": torch.cuda.is_available(), "stand_ins": "CUDA_STAND_INS" in os.environ}
    kept, left_out = [], []
    for item in items:
        can_run = all(has.get(marker.name, True) for marker in item.iter_markers())
        (kept if can_run else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):  # or tens of gigabytes would stay cached, and lost to other processes
        torch.cuda.empty_cache()


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    freeze_heap()


@pytest.fixture(scope="session")
def rank_pools():
    pools = RankPools()
    yield pools
    pools.close()


@pytest.fixture
def ranks(rank_pools):
    """`ranks(n, function, *args)` runs the function on n real gloo ranks and returns their results."""
    yield rank_pools
    rank_pools.discard_crowded()


@pytest.fixture(scope="session")
def nccl_ranks():
    """As `ranks`, in a world with NCCL alone. Each rank's GPU is its current device."""
    store = serve()
    pools = RankPools(functools.partial(join_nccl, store.port), START_METHOD)
    yield pools
    pools.close()
