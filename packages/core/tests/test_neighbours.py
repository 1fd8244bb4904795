"""Small messages through pipes, and jobs that the caller runs itself."""

import contextlib
import functools
import os
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.core import StateError, Transport
from gradkit.core.internal import CastWire, Neighbours, Team, gather_integers
from gradkit.core.ranks import neighbours
from gradkit.core.transport import lanes
from testing.checkpoints import rank
from testing.collectives import in_two_hops, over_sockets, record_collectives

pytestmark = pytest.mark.skipif(not neighbours.IS_POSSIBLE, reason="needs Linux")


def connected(group=None):
    team = Team.of(group)
    return Neighbours.connect(team, functools.partial(gather_integers, team))


def meet():
    before, size, ours = set(os.listdir("/proc/self/fd")), dist.get_world_size(), connected()
    meetings = [ours.post(bytes([rank(), number])) for number in range(3)]
    for number in (2, 0, 1):
        assert meetings[number].wait() == [bytes([each, number]) for each in range(size)]
    values = torch.arange(100_000.0, dtype=torch.float64).view(2, -1).t()  # far more than a pipe holds
    assert ours.gather_values(values + rank()).equal(torch.stack([values + each for each in range(size)]))
    with pytest.raises(StateError, match="different exchange"):
        ours.post(bytes(rank())).wait()
    del ours, meetings
    assert set(os.listdir("/proc/self/fd")) <= before


def test_messages_meet_in_order_and_the_pipes_go_with_their_owner(ranks):
    ranks(3, meet)


def wait_in_vain():
    ours = connected(dist.new_group(timeout=timedelta(seconds=1)))
    if not rank():
        meeting = ours.post(b"first")
        assert not meeting.ends_within(0.01)
        with pytest.raises(StateError, match="Timed out"):
            meeting.wait()
    ours = connected()
    if rank():
        ours.post(b"last")
        ours.close()
    else:
        assert ours.post(b"last").wait() == [b"last"] * 2
        with pytest.raises(StateError, match="rank 1 has ended"):
            ours.post(b"more").wait()


def test_a_peer_that_never_comes_or_has_gone_raises(ranks):
    ranks(2, wait_in_vain)


def with_obstacles():
    obstacles = [
        over_sockets(),
        mock.patch.object(os, "getpid", os.getppid),  # as from another container
        mock.patch.object(os, "pipe", side_effect=OSError("Too many open files")),
    ]
    for obstacle in obstacles:
        with obstacle if rank() else contextlib.nullcontext():
            assert connected() is None


def test_where_one_rank_cannot_none_does(ranks):
    ranks(2, with_obstacles)


class Watched(CastWire):
    threads = []  # noqa: RUF012

    def unpack_sum(self, *arguments):
        self.threads.append(threading.current_thread().name)
        return super().unpack_sum(*arguments)


def who_runs_the_job():
    transport, values = Transport(None, "cpu", wire=Watched(torch.float32)), torch.ones(4)
    Watched.threads.clear()
    with mock.patch.object(lanes, "PATIENCE_SECONDS", 30):
        transport.all_reduce(values).wait()
    if rank():
        dist.barrier()
    job = transport.all_reduce(values)  # rank 0 cannot wait for rank 1, which waits for it
    if not rank():
        dist.barrier()
    job.wait()
    assert values.tolist() == [4] * 4
    return Watched.threads


def test_the_caller_runs_a_job_unless_a_peer_is_late(ranks):
    assert ranks(2, who_runs_the_job)[0] == [threading.main_thread().name, "gradkit-transport"]


@over_sockets()
def sends_of_an_all_reduce():
    everyone = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    transport, counts = Transport(None, "cpu", wire=torch.bfloat16), []
    for hops, error in ((contextlib.nullcontext(), 1e-6), (in_two_hops(), 2**-8)):
        with hops, record_collectives() as calls:
            transport.all_reduce(values := everyone[rank()].clone()).wait()
        torch.testing.assert_close(values.double(), everyone.double().sum(0), rtol=error, atol=1e-6)
        counts.append((calls.names.count("send"), values.tolist()))
    return counts


def test_a_small_all_reduce_takes_one_hop_to_the_same_bits(ranks):
    first, *others = ranks(3, sends_of_an_all_reduce)
    assert [count for count, _ in first] == [2, 4]
    assert others == [first] * 2
