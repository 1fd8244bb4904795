import os
import threading

import pytest
import torch
import torch.distributed as dist

from testing import ranks as rank_module
from testing.ranks import RankFailure, RankPools


@pytest.fixture(scope="module")
def pools():
    """Pools apart from the shared ones, which these tests would end."""
    pools = RankPools()
    yield pools
    pools.close()


def sum_of_ranks(offset, factor=1):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total.item() * factor, os.getpid()


def wait_for_a_peer():
    dist.barrier()


def never_arrive():
    threading.Event().wait()


def hang():
    never_arrive() if dist.get_rank() else wait_for_a_peer()


def fail_on_the_last_rank():
    if dist.get_rank():
        pytest.fail("the last rank's complaint")
    wait_for_a_peer()


def die_on_the_last_rank():
    if dist.get_rank():
        os._exit(1)


def test_results_come_in_rank_order_from_ranks_that_stay_alive(pools):
    first = pools(2, sum_of_ranks, 1, factor=10)
    assert [result[:2] for result in first] == [(0, 30), (1, 30)]
    assert pools(2, sum_of_ranks, 1, factor=10) == first


@pytest.mark.slow
def test_a_hang_becomes_a_failure_with_each_ranks_traceback(pools):
    before = pools(2, sum_of_ranks, 0)
    with pytest.raises(RankFailure, match=r"(?s)rank 0 hangs.*wait_for_a_peer.*rank 1 hangs.*never_arrive"):
        pools(2, hang, timeout=1)
    after = pools(2, sum_of_ranks, 0)
    assert [result[:2] for result in after] == [(0, 1), (1, 1)]
    assert not {result[2] for result in before} & {result[2] for result in after}


@pytest.mark.slow
def test_one_ranks_failure_does_not_wait_for_the_timeout(pools, monkeypatch):
    pools(2, sum_of_ranks, 0)
    monkeypatch.setattr(rank_module, "GRACE_SECONDS", 0.5)
    with pytest.raises(RankFailure, match=r"(?s)rank 0 hangs.*rank 1 raised.*the last rank's complaint"):
        pools(2, fail_on_the_last_rank, timeout=3600)


def test_a_dead_rank_is_named(pools):
    with pytest.raises(RankFailure, match="rank 1 died"):
        pools(2, die_on_the_last_rank)
