"""A save in the background stores the moment of the call, and its failure is never lost."""

import contextlib
import gc
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from gradkit.step import CheckpointError, FusedAdamW, async_save_checkpoint, load_checkpoint, save_checkpoint
from gradkit.step.checkpoint import staging
from gradkit.step.checkpoint.contents import Contents
from testing.checkpoints import assert_identical, files_limited_to, rank
from testing.marks import slow_except
from testing.ranks import RankFailure
from testing.resumable import net_run


@contextlib.contextmanager
def held_back():
    """A save that starts in the block looks at no value until the block ends."""
    gate, hashed = threading.Event(), Contents.hashed

    def after_the_gate(contents):
        gate.wait()
        return hashed(contents)

    with mock.patch.object(Contents, "hashed", after_the_gate):
        try:
            yield
        finally:
            gate.set()


def loaded(path, kind="no buffers", **options):
    run = net_run(kind, seed=1, **options)
    return load_checkpoint(path, run.model, run.optimizer), run.outcome()


def stores_the_moment_of_the_call(folder, kind):
    run, twin = (net_run(kind, dtype=torch.bfloat16) for _ in range(2))
    for steps in (range(2), range(2, 4)):  # the second snapshot reuses the memory of the first
        expected = twin.train(steps).outcome()
        extra = {"seen": [rank()], "position": torch.tensor([5])}
        run.train(steps)  # with overlap_gather, the weights are still on their way
        with held_back():
            saving = async_save_checkpoint(folder / kind, run.model, run.optimizer, extra=extra)
            extra["seen"].append(9)
            extra["position"].add_(1)
            run.train([7])
            assert isinstance(saving, Future)
            assert not saving.cancel()
            assert not saving.done()
        run.train([8, 9])
        assert saving.result() is None
        extra, found = loaded(folder / kind, kind, dtype=torch.bfloat16)
        assert_identical(found, expected, kind)
        assert_identical(extra, {"seen": [rank()], "position": torch.tensor([5])})
        assert_identical(run.outcome(), twin.train([7, 8, 9]).outcome(), kind)


@pytest.mark.parametrize("kind", slow_except(["zero-1", "overlap", "fsdp", "ddp"], "zero-1"))
def test_what_changes_after_the_call_is_not_saved(ranks, tmp_path, kind):
    ranks(2, stores_the_moment_of_the_call, tmp_path, kind)


def test_nor_is_it_saved_with_no_process_group(tmp_path):
    stores_the_moment_of_the_call(tmp_path, "no buffers")


def test_lists_in_state_and_tensors_in_options_are_part_of_the_snapshot(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=torch.tensor(0.5))
    state = optimizer.state[model.weight] = {"history": [torch.ones(2)], "step": torch.tensor(1.0)}
    with held_back():
        async_save_checkpoint(tmp_path, model, optimizer)
        for tensor in (state["history"][0], state["step"], optimizer.param_groups[0]["lr"]):
            tensor.zero_()
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(optimizer.state[model.weight], {"history": [torch.ones(2)], "step": torch.tensor(1.0)})
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_state_keeps_its_bits(tmp_path, device):
    model = nn.Linear(1500, 1500, bias=False, device=device)
    packed = torch.tensor(
        [0x7F800001, 1], dtype=torch.int32, device=device
    )  # arithmetic would alter the first
    model.register_buffer("packed", packed.view(torch.float32).clone())
    optimizer = FusedAdamW(model.parameters())
    model.weight.grad = torch.randn_like(model.weight)
    optimizer.step()
    optimizer.state[model.weight]["exp_avg"][0, :4] = torch.tensor([-0.0, 1e-42, torch.inf, torch.nan])

    def bits():
        return {
            name: value.view(torch.int32).clone() for name, value in optimizer.state[model.weight].items()
        }

    expected = bits()
    async_save_checkpoint(tmp_path, model, optimizer)
    optimizer.step()
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(bits(), expected)
    assert_identical(model.packed.view(torch.int32), packed)


def calls_take_turns(folder):
    run, expected, futures = net_run("zero-1"), [], []
    for number in range(3):
        expected.append(run.train([number]).outcome())
        futures.append(async_save_checkpoint(folder / str(number), run.model, run.optimizer, extra=number))
        assert all(future.done() for future in futures[:-1])
    for number in (2, 1, 0):
        assert_identical(loaded(folder / str(number)), (number, expected[number]))
    async_save_checkpoint(folder / "0", run.model, run.optimizer, extra=3)
    save_checkpoint(folder / "0", run.model, run.optimizer, extra=4)
    assert loaded(folder / "0")[0] == 4


def test_a_later_save_or_load_waits(ranks, tmp_path):
    ranks(2, calls_take_turns, tmp_path)


def fails_on_one_rank(path):
    run = net_run("zero-1").train([0])
    save_checkpoint(path, run.model, run.optimizer, extra="old")
    before = sorted(path.rglob("*"))

    def failed_save():
        ended = threading.Event()
        limit = files_limited_to(1000) if rank() == 1 else contextlib.nullcontext()
        with limit, mock.patch.object(logging.getLogger("gradkit.step.checkpoint"), "handle") as log:
            saving = async_save_checkpoint(path, run.model, run.optimizer, extra="new")
            saving.add_done_callback(lambda _: ended.set())
            ended.wait()
        assert "File too large" in log.call_args.args[0].getMessage()
        return saving

    with pytest.raises(CheckpointError, match=r"\(rank 1\).*File too large"):
        failed_save().result()
    saving = failed_save()
    assert rank() == 0 or isinstance(saving.exception(), CheckpointError)  # one rank that asks is enough
    assert loaded(path)[0] == "old"
    failed_save()
    with pytest.raises(CheckpointError, match=r"no rank asked.*\(rank 1\).*File too large"):
        load_checkpoint(path, run.model, run.optimizer)
    assert_identical(loaded(path)[1], run.outcome())
    assert loaded(path)[0] == "old"
    assert sorted(path.rglob("*")) == before
    with pytest.raises(CheckpointError, match=r"\(rank 1\). `extra` could not be loaded"):
        async_save_checkpoint(path, run.model, run.optimizer, extra=net_run if rank() == 1 else None)
    for number, call in enumerate((save_checkpoint, async_save_checkpoint)):  # a failure costs no later save
        failed_save()
        call(path, run.model, run.optimizer, extra=number)
        assert loaded(path)[0] == number


def test_a_failure_reaches_every_rank_asked_for_or_not(ranks, tmp_path):
    ranks(3, fails_on_one_rank, tmp_path)


def dies_in_the_background(path):
    run = net_run("zero-1").train([0])
    save_checkpoint(path, run.model, run.optimizer, extra="old")
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    async_save_checkpoint(path, run.model, run.optimizer, extra="new").result()


def leaks_nothing(path):
    def counts():
        load_checkpoint(path, run.model, run.optimizer)  # which waits for the thread
        descriptors = len(os.listdir("/proc/self/fd"))
        return threading.active_count(), descriptors, len(dist.distributed_c10d._world.pg_map), addresses()

    def addresses():
        return {copy.data_ptr() for copy in staging._kept[run.model][1]}

    run = net_run("zero-1").train([0])
    async_save_checkpoint(path, run.model, run.optimizer)
    gc.collect()
    before = counts()
    for _ in range(5):
        async_save_checkpoint(path, run.model, run.optimizer)
    assert counts() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saves_leak_nothing(ranks, tmp_path):
    ranks(2, leaks_nothing, tmp_path)


def test_a_rank_that_dies_fails_the_others_futures_and_leaves_the_old_checkpoint(ranks, tmp_path):
    died = "CheckpointError.*Another rank died"
    with pytest.raises(RankFailure, match=rf"(?s){died}.*rank 1 died.*rank 2 raised.*{died}"):
        ranks(3, dies_in_the_background, tmp_path, grace=30)
    assert loaded(tmp_path)[0] == "old"


def test_the_snapshot_is_freed_with_the_model_and_made_for_any_mode(tmp_path):
    model = nn.Linear(2, 2)
    with torch.inference_mode():
        async_save_checkpoint(tmp_path, model, None)
    async_save_checkpoint(tmp_path, model, None)
    load_checkpoint(tmp_path, model, None)
    copies = [weakref.ref(copy) for copy in staging._kept[model][1]]
    del model
    gc.collect()
    assert [copy() for copy in copies] == [None, None]


ENDS_AT_ONCE = """
import sys, threading, torch, torch.distributed as dist
from gradkit.step import async_save_checkpoint
from gradkit.step.checkpoint.contents import Contents

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
hashed = Contents.hashed
Contents.hashed = lambda contents: threading.main_thread().join() or hashed(contents)
async_save_checkpoint(f"{folder}/run", torch.nn.ParameterDict({"w": torch.ones(3)}), None, extra=rank + 5)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_save_outlasts_the_process_group_and_the_script(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        processes = []
        for number in "01":
            command = [sys.executable, "-c", ENDS_AT_ONCE, tmp_path, number]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        assert [process.wait(120) for process in processes] == [0, 0]
    model = nn.ParameterDict({"w": torch.zeros(3)})
    assert load_checkpoint(tmp_path / "run", model, None, if_ranks_differed="first") == 5
    assert model["w"].tolist() == [1, 1, 1]


FAILS_UNREAD = """
import atexit, multiprocessing, sys, torch
from gradkit.step import async_save_checkpoint, save_checkpoint
from testing.checkpoints import files_limited_to
from concurrent.futures import wait

def run(folder, then):
    model = torch.nn.Linear(99, 99)
    with files_limited_to(1000):
        wait([saving := async_save_checkpoint(f"{folder}/{then}", model, None)])
    if then == "asks":
        saving.exception()
    if then.startswith("saves"):
        save_checkpoint(f"{folder}/saves again", model, None)

atexit.register(print, "an earlier handler ran")
for then in ("ends", "asks", "saves again", "saves elsewhere"):
    child = multiprocessing.get_context("fork").Process(target=run, args=(sys.argv[1], then))
    child.start()
    child.join()
    print(child.exitcode)
log = open(f"{sys.argv[1]}/log", "w")
log.write("never flushed")
open(f"{sys.argv[1]}/a file", "w").close()
async_save_checkpoint(f"{sys.argv[1]}/a file", torch.nn.Linear(1, 1), None)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_failure_that_nobody_asks_for_fails_the_process(tmp_path):
    ended = subprocess.run([sys.executable, "-c", FAILS_UNREAD, tmp_path], capture_output=True, text=True)
    assert ended.stdout.splitlines() == ["1", "0", "0", "1", "an earlier handler ran"], ended.stderr
    assert ended.returncode == 1
    assert "The exit status is 1, because a save in the background failed" in ended.stderr
    assert (tmp_path / "log").read_text() == "never flushed"
