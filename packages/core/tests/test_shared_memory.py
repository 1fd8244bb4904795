"""The link through shared memory: the sockets' bits, and the sockets themselves where it cannot work."""

import contextlib
import gc
import itertools
import os
import re
import resource
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.core import ArgumentError, Residuals, Transport
from gradkit.core.internal import CastWire, world_cache
from gradkit.core.ranks import neighbours
from gradkit.core.transport.algorithms import direct
from gradkit.core.transport.links import segments, shared
from gradkit.core.transport.memory import Scratch
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer
from testing.buffers import batch, every_path, give, mlp, weights
from testing.checkpoints import assert_identical, rank
from testing.collectives import over_sockets, record_collectives
from testing.memory import open_segments, shared_mappings
from testing.ranks import RankFailure
from testing.user_wire import Fp24Wire

pytestmark = pytest.mark.skipif(not neighbours.IS_POSSIBLE, reason="needs Linux")


def values(length, seed=0):
    return torch.randn(length, generator=torch.Generator().manual_seed(100 * seed + rank()))


def results_of_calls(lengths=(1, 5000, 70, 30_000, 5000), **options):
    """All are under way at once, and their sizes rise and fall."""
    transport, residuals, size = Transport(None, "cpu", **options), Residuals(), dist.get_world_size()
    tensors, jobs = [], []
    for seed, length in enumerate(lengths):
        tensors += [values(length, seed), torch.empty(length), values(length, seed)]
        bounds = [0, *(length * part // (size + 1) for part in range(2, size + 2))]
        jobs.append(transport.all_reduce(tensors[-3], scale=0.3, residuals=residuals))
        jobs.append(transport.reduce_scatter(tensors[-2], values(length * size, seed)))
        jobs.append(transport.all_gather(tensors[-1], bounds))
    return [job.wait() for job in jobs], tensors


def calls_on_both_links():
    layouts = [{}, {"hosts": 2}] if dist.get_world_size() == 4 else [{}]
    for wire, layout in itertools.product([None, torch.bfloat16, torch.int8, Fp24Wire()], layouts):
        with record_collectives() as through_memory:
            found = results_of_calls(wire=wire, **layout)
        with over_sockets(), record_collectives() as through_sockets:
            assert_identical(found, results_of_calls(wire=wire, **layout))
        sent = [sum(c.sent for c in calls if c.name == "send") for calls in (through_memory, through_sockets)]
        assert sent[0] < sent[1] * (0.45 if layout else 0.02)


@pytest.mark.parametrize(
    "size", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_every_call_has_the_bits_of_the_sockets_and_sends_only_signals(ranks, size):
    ranks(size, calls_on_both_links)


def trained(**options):
    model = mlp(torch.bfloat16)
    buffers = GradBuffers(model, bucket_bytes=256, wire=torch.bfloat16, **options)
    optimizer = ComposedOptimizer(model, stages=[ClipNorm(0.1)], lr=0.1)
    for step in range(3):
        model(batch(step, rank(), dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
    assert not any(p.data_ptr() in each for each in shared_mappings() for p in model.parameters())
    buffers.close()
    return model.state_dict(), optimizer.report


def training_on_both_links():
    extras = itertools.cycle([{"overlap_gather": True}, {"split": "tensors"}, {}])
    with mock.patch.object(direct, "SMALL_INBOX_BYTES", 0):  # so that long rows travel in windows
        for path, extra in zip(every_path().values(), extras, strict=False):
            found = trained(**path, **extra)
            with over_sockets():
                assert_identical(found, trained(**path, **extra))


@pytest.mark.slow
def test_training_has_the_bits_of_the_sockets_and_each_rank_its_own_weights(ranks):
    ranks(4, training_on_both_links)


class SlowToRead(CastWire):
    def unpack_sum(self, *arguments):
        time.sleep(0.03 * rank())
        return super().unpack_sum(*arguments)


def one_rank_reads_late():
    transport = Transport(None, "cpu", wire=SlowToRead(torch.float32))
    for number in range(6):
        out, tensor = torch.empty(1024 << number % 3), torch.full((2048 << number % 3,), float(number))
        transport.reduce_scatter(out, tensor).wait()
        assert (out == 2 * number).all()
    model = torch.nn.ParameterList(torch.ones(1024) for _ in range(8))
    buffers = GradBuffers(model, shard="dp", wire=SlowToRead(torch.float32), bucket_bytes=4096)
    for step in range(2):
        sum((number + step) * weight.sum() for number, weight in enumerate(model)).backward()
        assert [set(buffers.local_grad(p).tolist()) for p in model] == [{n + step} for n in range(8)]
        buffers.zero()


def test_memory_is_not_reused_before_a_slow_peer_has_read_it(ranks):
    ranks(2, one_rank_reads_late)


def lifetimes():
    gc.collect()
    before = len(shared_mappings()), {each.st_ino for each in open_segments()}
    transport = Transport(None, "cpu")
    for length in (1 << 18, 1 << 19, *[1 << 20] * 5):
        transport.reduce_scatter(torch.empty(length // 2), torch.ones(length)).wait()
    ours = [each for each in open_segments() if each.st_ino not in before[1]]
    # With no name, a file ends with the last process that holds it, even one that is killed.
    assert [(each.st_nlink, each.st_mode & 0o777) for each in ours] == [(0, 0o600)] * 2
    assert all(each.st_blocks * 512 <= 2 * 4 * (1 << 20) for each in ours)
    transport.close()
    assert (len(shared_mappings()), {each.st_ino for each in open_segments()}) == before


def test_segments_are_private_nameless_bounded_and_end_with_their_transport(ranks):
    ranks(2, lifetimes)


def segment_names(process):
    return set(re.findall(r"gradkit-\w+", Path(f"/proc/{process}/maps").read_text()))


def be_killed_in_turn(record):
    transport = Transport(None, "cpu")
    transport.all_reduce(torch.ones(1 << 20)).wait()
    dist.barrier()
    if rank() == 0:
        with pytest.raises(RuntimeError, match="by peer"):
            transport.all_reduce(torch.ones(1 << 20)).wait()
        record.write_text(" ".join(segment_names("self")))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_peer_raises_and_no_segment_outlives_the_ranks(ranks, tmp_path):
    with pytest.raises(RankFailure, match=r"(?s)rank 0 died.*rank 1 died"):
        ranks(2, be_killed_in_turn, tmp_path / "names")
    names = set((tmp_path / "names").read_text().split())
    assert len(names) >= 2
    assert names.isdisjoint(os.listdir("/dev/shm"))
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            assert names.isdisjoint(segment_names(process))


def policies_of_new_threads():
    before, policy = set(os.listdir("/proc/self/task")), os.sched_getscheduler(0)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    kept = []
    while not (new := set(os.listdir("/proc/self/task")) - before):  # idle channels are reused first
        kept.append(Transport(None, "cpu"))
    policies = {os.sched_getscheduler(int(thread)) for thread in new}, os.sched_getscheduler(0)
    os.sched_setscheduler(0, policy, os.sched_param(0))
    return policies


def test_only_gloos_threads_wait_their_turn(ranks):
    assert ranks(2, policies_of_new_threads) == [({os.SCHED_BATCH, os.SCHED_OTHER}, os.SCHED_OTHER)] * 2


def areas_made_in_warm_steps():
    model = weights(4096)
    GradBuffers(model)
    optimizer, reserve = ComposedOptimizer(model), segments.SharedPool._reserve
    with mock.patch.object(segments.SharedPool, "_reserve", autospec=True, side_effect=reserve) as made:
        for _ in range(30):
            give(model, [1.0])
            optimizer.step()
    return made.call_count


def test_a_step_of_one_collective_reuses_its_area(ranks):
    assert ranks(2, areas_made_in_warm_steps) == [1, 1]


def staging_of_training():
    before = {each.st_ino for each in open_segments()}
    model = weights(*[4096] * 8, dtype=torch.bfloat16)
    buffers = GradBuffers(model, shard="dp", wire=torch.bfloat16, bucket_bytes=4 * 4096)
    optimizer, sizes = ComposedOptimizer(model), set()
    with mock.patch.object(Scratch, "take", side_effect=AssertionError("There is no need of an inbox.")):
        for _ in range(20):
            give(model, [1.0] * 8)
            optimizer.step()
            sizes |= {each.st_blocks * 512 for each in open_segments() if each.st_ino not in before}
    buffers.close()
    return sizes


def test_training_stages_at_most_three_payloads_where_the_sockets_add_an_inbox(ranks):
    assert all(sizes <= {2 * 4096 * count for count in (1, 2, 3)} for sizes in ranks(2, staging_of_training))


@contextlib.contextmanager
def little_shared_memory():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


OBSTACLES = {
    "could not get more shared memory": little_shared_memory,
    "another container": lambda: mock.patch.object(os, "getpid", os.getppid),
    "no such files": lambda: mock.patch.object(os, "memfd_create", side_effect=OSError("refused")),
}


def with_an_obstacle(name):
    with over_sockets():
        expected = results_of_calls(wire=torch.bfloat16)
    world_cache().pop("warned of sockets")
    obstacle = OBSTACLES[name]() if rank() == 1 else contextlib.nullcontext()
    with obstacle, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_identical(results_of_calls(wire=torch.bfloat16), expected)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("name", OBSTACLES)
def test_where_one_rank_cannot_share_all_use_sockets_with_one_warning(ranks, name):
    for (message,) in ranks(3, with_an_obstacle, name):
        assert "use sockets" in message
        assert (name if "memory" in name else "seem to share a node") in message


def switched_off_by_one():
    with over_sockets() if rank() else contextlib.nullcontext(), record_collectives() as calls:
        Transport(None, "cpu").all_reduce(torch.ones(4096)).wait()
    assert sum(call.sent for call in calls if call.name == "send") >= 4 * 4096
    misspelt = mock.patch.dict(os.environ, {shared.SWITCH: "no"} if rank() else {})
    with misspelt, pytest.raises(ArgumentError, match="0 for sockets"):
        Transport(None, "cpu")


def test_one_rank_can_switch_it_off_for_all(ranks):
    ranks(2, switched_off_by_one)
