"""Communicators, threads and staging memory: reused, released, and out of the way at exit."""

import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.core import GradkitError, Transport, streams
from gradkit.core.transport import lanes, memory
from testing.collectives import over_sockets
from testing.ranks import RankFailure


def open_and_drop():
    def use(transport):
        transport.all_reduce(torch.ones(100)).wait()
        return transport

    kept = [use(Transport(None, "cpu")) for _ in range(2)]
    first, second = (transport.channel.groups for transport in kept)
    assert first
    assert second
    assert not first & second
    assert dist.group.WORLD not in first | second
    kept.clear()
    before = threading.active_count(), len(os.listdir("/dev/fd"))
    for _ in range(20):
        use(Transport(None, "cpu", wire=torch.bfloat16))
        kept.append(use(Transport(None, "cpu")))
        kept[-1].close()
    assert (threading.active_count(), len(os.listdir("/dev/fd"))) == before

    first = Transport(None, "cpu")
    taken = first.channel
    if dist.get_rank() == 0:
        first.close()
    assert use(Transport(None, "cpu")).channel is not taken  # it is free on one rank only


def test_communicators_are_reused(ranks):
    ranks(2, open_and_drop)


def outlive_a_prepared_gather():
    transport, tensors = Transport(None, "cpu"), [torch.ones(100) for _ in range(3)]
    freed, replaced, intact = map(transport.prepare_gather, tensors)
    tensors[0].untyped_storage().resize_(0)
    tensors[1].data = torch.ones(100)
    for gather in (freed, replaced):
        with pytest.raises(GradkitError, match="replaced or freed"):
            gather()
    assert intact().as_future(tensors[2]).wait() is tensors[2]
    transport.close()
    with pytest.raises(GradkitError, match="closed"):
        intact()


@pytest.mark.parametrize("size", [1, 2])
def test_a_prepared_gather_refuses_lost_memory_and_a_closed_transport(ranks, size):
    ranks(size, outlive_a_prepared_gather)


@over_sockets()
def send_and_close():
    transport, memories = Transport(None, "cpu"), []

    def pack(payload, wire, factor):
        memories.append(weakref.ref(payload.untyped_storage()))
        wire.pack(payload, torch.ones(128), factor, None)

    for _ in range(2):
        transport.send(pack, [0, 64, 128], torch.empty(64), scatter=True)
        transport.reclaim()
    assert memories[0]() is memories[1]() is not None
    for _ in range(2):
        transport.close()
        transport.reclaim()
    assert memories[0]() is None


def test_payload_memory_is_reused_until_the_transport_closes(ranks):
    ranks(2, send_and_close)


def cross_the_models_collective():
    transport, ours, theirs = Transport(None, "cpu"), torch.ones(100), torch.full((100,), 10.0)
    if dist.get_rank() == 0:
        pending = transport.all_reduce(ours)
        assert not pending.ends_within(0.05)
    dist.all_reduce(theirs)
    if dist.get_rank() == 1:
        pending = transport.all_reduce(ours)
    pending.wait()
    assert (ours[0], theirs[0]) == (2, 20)


def test_calls_do_not_block_and_may_cross_other_collectives(ranks):
    ranks(2, cross_the_models_collective)


def lose_a_peer():
    transport = Transport(None, "cpu")
    transport.all_reduce(torch.ones(1000)).wait()
    if dist.get_rank() == 1:
        time.sleep(0.1)
        os._exit(1)
    first, second = transport.all_reduce(torch.ones(1000)), transport.all_reduce(torch.ones(1000))
    with pytest.raises(RuntimeError, match="by peer"):
        first.wait()
    with pytest.raises(GradkitError, match="earlier collective failed"):
        second.wait()


def test_a_dead_peer_fails_this_call_and_all_later_ones(ranks):
    with pytest.raises(RankFailure, match="rank 0 returned\n--- rank 1 died"):
        ranks(2, lose_a_peer)


def wait_for_a_silent_peer():
    patient = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        Transport(patient, "cpu").close()  # leaves a free communicator with a long timeout
    dist.barrier()
    group = dist.new_group([1, 2], timeout=timedelta(seconds=3))
    dist.barrier()
    if dist.get_rank() > 0:
        transport = Transport(group, "cpu")
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="Timed out"):
            transport.all_reduce(torch.ones(1000)).wait()
    dist.barrier()


def test_the_groups_timeout_holds(ranks):
    ranks(3, wait_for_a_silent_peer, timeout=60)


TWO_WORLDS = """
import gc, sys, threading, time, weakref
import torch, torch.distributed as dist
from gradkit.core import Transport
from testing.collectives import over_sockets
from gradkit.core.ranks.team import world_cache

rank, folder = int(sys.argv[1]), sys.argv[2]

def start(name):
    dist.init_process_group("gloo", f"file://{folder}/{name}", world_size=2, rank=rank)
    transport = world_cache()["as the hooks keep it"] = Transport(None, "cpu", wire=torch.bfloat16)
    ones = torch.ones(1000)
    transport.all_reduce(ones).as_future(ones).wait()
    assert ones[0] == 2
    return transport

first = weakref.ref(start("first"))
dist.barrier()
dist.destroy_process_group()
for thread in threading.enumerate()[1:]:
    gc.collect()
    thread.join(20)
assert first() is None and threading.active_count() == 1

transport = start("second")
if rank == 0:
    dist.destroy_process_group()
else:  # it leaves with the group alive, and its lane busy inside torch
    def busy(until=time.monotonic() + 0.7):
        while time.monotonic() < until:
            torch.ones(1000).sum()
        print("drained")
    transport.channel.submit(busy)
"""


@pytest.mark.slow
def test_a_process_can_start_another_group_and_exits_cleanly(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", TWO_WORLDS]
    processes = [
        subprocess.Popen([*command, str(rank), tmp_path], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        assert [(each.communicate(timeout=120)[0], each.returncode) for each in processes] == [
            ("", 0),
            ("drained\n", 0),
        ]
    finally:
        for process in processes:
            process.kill()


class Job:
    """Ends at once, when waited for, or not before `wait`."""

    def __init__(self, stalls, waits):
        self._stalls, self._waits = stalls, waits

    def ends_within(self, seconds):
        self._waits.append(seconds)
        return seconds > 0 and not self._stalls

    def wait(self):
        pass


def step_of(outbox, stalls):
    """How many payloads a step of eight buckets uses, and how often it waits in vain."""
    waits, payloads = [], []
    for _ in range(8):
        payloads.append(outbox.take(64))
        outbox.sent(payloads[-1], Job(stalls, waits))
    outbox.reclaim()
    return len(set(map(id, payloads))), sum(map(bool, waits)) if stalls else 0


def test_one_straggler_does_not_lift_the_bound_on_staging_memory():
    outbox = memory.Outbox(torch.device("cpu"))
    for _ in range(2):
        assert step_of(outbox, stalls=True) == (8, 1)
        step_of(outbox, stalls=False)
        step_of(outbox, stalls=False)
        assert step_of(outbox, stalls=False) == (memory.BUCKETS_IN_FLIGHT, 0)


def test_a_graph_that_always_stalls_is_rarely_waited_for():
    outbox = memory.Outbox(torch.device("cpu"))
    assert sum(step_of(outbox, stalls=True)[1] for _ in range(200)) == 3


def test_a_device_job_keeps_its_tensors_until_it_is_over_or_awaited():
    event, stream = mock.Mock(**{"query.return_value": False}), mock.Mock()
    stream.record_event.return_value = event
    device = mock.Mock(create=lambda: stream, use=lambda _: nullcontext())
    with mock.patch.dict(streams.BY_DEVICE_TYPE, cuda=lambda _: device):
        lane = lanes.lane_for(torch.device("cuda", 0))
    tensors = [torch.ones(1), torch.ones(1)]
    dropped, awaited = map(weakref.ref, tensors)
    lane.submit(lambda: None, tensors[:1])
    pending = lane.submit(lambda: None, tensors[1:])
    del tensors
    assert awaited() is not None
    assert not device.current().wait_event.called
    pending.wait()
    assert (dropped() is None, awaited() is None) == (False, True)
    event.query.return_value = True
    lane.submit(lambda: None)
    assert dropped() is None
