"""Real gloo ranks that stay alive from one test to the next."""

import contextlib
import faulthandler
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from testing.memory import freeze_heap

T = TypeVar("T")

Join = Callable[[int, int, str], None]  # starts the process group, given the rank, the size and a store's URL
Replies = dict[int, tuple[bool, Any]]  # by rank: whether it returned, and its result or what happened instead

# After one rank has failed, the others are probably waiting for it and get this long to finish.
GRACE_SECONDS = 2
# Each gloo group has a thread that wakes 100 times a second. A thousand of them keep two cores busy.
MOST_GROUPS = 100
# What forked ranks start with, as far as it is installed. It is read once, when a process starts its first.
PRELOAD = ["torch", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "numba", "pytest"]


class RankFailure(AssertionError):
    """A rank raised, died or hung. The message holds every rank's traceback."""


def join_gloo(rank: int, size: int, store: str) -> None:
    dist.init_process_group("gloo", store, timedelta(minutes=10), world_size=size, rank=rank)


class RankPools:
    """Calls `function(*args, **kwargs)` on `size` ranks, and returns their results in rank order.

    The function must be defined at the top level of its module. Arguments and results are pickled. Ranks that
    use CUDA need `start_method="spawn"`, since it does not survive a fork.
    """

    def __init__(self, join: Join = join_gloo, start_method: str = "forkserver") -> None:
        self._join, self._start_method = join, start_method
        self._pools: dict[int, _Pool] = {}

    def __call__(
        self,
        size: int,
        function: Callable[..., T],
        *args: Any,
        timeout: float = 120,
        grace: float = GRACE_SECONDS,
        **kwargs: Any,
    ) -> list[T]:
        if size not in self._pools:
            self._pools[size] = _Pool(size, self._join, self._start_method)
        try:
            return self._pools[size].run(function, args, kwargs, timeout, grace)
        except BaseException:
            self.discard(size)  # its collectives may be out of step
            raise

    def discard(self, size: int) -> None:
        """Ends the ranks of one pool, for a test that has damaged them or needs fresh ones."""
        if size in self._pools:
            self._pools.pop(size).close()

    def discard_crowded(self) -> None:
        """Ends the pool with the most process groups, if all together have piled up too many."""
        if sum(pool.groups for pool in self._pools.values()) > MOST_GROUPS:
            self.discard(max(self._pools, key=lambda size: self._pools[size].groups))

    def close(self) -> None:
        for size in list(self._pools):
            self.discard(size)


class _Pool:
    def __init__(self, size: int, join: Join, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        context.set_forkserver_preload(PRELOAD)
        self._folder = tempfile.TemporaryDirectory(prefix="gradkit-ranks-")
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.Process] = []
        self.groups = 0  # summed over the ranks
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, join, self._folder.name, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(
        self, function: Callable[..., T], args: Any, kwargs: Any, timeout: float, grace: float
    ) -> list[T]:
        source = sys.modules[function.__module__].__file__
        call = pickle.dumps((function.__name__, args, kwargs))
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # a rank that has died is named below
                pipe.send((function.__module__, source, call))
        replies = self._collect(time.monotonic() + timeout, grace)
        ranks = range(len(self._pipes))
        if len(replies) == len(ranks) and all(succeeded for succeeded, _ in replies.values()):
            results, groups = zip(*(pickle.loads(replies[rank][1]) for rank in ranks), strict=True)
            self.groups = sum(groups)
            return list(results)
        raise RankFailure("\n".join(f"--- rank {rank} {self._outcome(rank, replies)}" for rank in ranks))

    def _collect(self, deadline: float, grace: float) -> Replies:
        replies: Replies = {}
        waiting = list(self._pipes)
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                waiting.remove(pipe)
                try:
                    reply = pipe.recv()
                except (EOFError, ConnectionError):
                    reply = (False, None)
                replies[self._pipes.index(pipe)] = reply
                if not reply[0]:
                    deadline = min(deadline, time.monotonic() + grace)
        return replies

    def _outcome(self, rank: int, replies: Replies) -> str:
        process, stacks = self._processes[rank], Path(self._folder.name, f"stacks-{rank}")
        if rank in replies:
            succeeded, detail = replies[rank]
            if detail is not None:
                return "returned" if succeeded else detail
        elif not stacks.exists():
            return "did not start"
        else:
            assert process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR1)
        process.join(0.3)  # for the stacks to be written, or the status to arrive
        written = stacks.read_text() if stacks.exists() else ""
        if process.exitcode is None and rank not in replies:
            return f"hangs at:\n{written}"
        return f"died with status {process.exitcode}\n{written}"

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank: int, size: int, join: Join, folder: str, pipe: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    with open(Path(folder, f"stacks-{rank}"), "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        faulthandler.enable(stacks)
        join(rank, size, f"file://{folder}/store")
        while True:
            module_name, source, call = pipe.recv()
            try:
                module = _load(module_name, source)
                name, args, kwargs = pickle.loads(call)
                result = getattr(module, name)(*args, **kwargs)
                pipe.send((True, pickle.dumps((result, len(dist.distributed_c10d._world.pg_map)))))
            except BaseException:  # pytest's own failures are not Exceptions
                pipe.send((False, f"raised:\n{traceback.format_exc()}"))


def _load(name: str, source: str) -> ModuleType:
    # pytest names test modules after paths such as grad-buffers/, which no import statement can reach.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, source)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        freeze_heap()
    return sys.modules[name]
