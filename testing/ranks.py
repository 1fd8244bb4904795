"""Real gloo ranks that stay alive from one test to the next."""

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
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# After one rank has failed, the others are probably waiting for it and get this long to finish.
GRACE_SECONDS = 2
# Each gloo group has a thread that wakes 100 times a second. A thousand of them keep two cores busy.
MOST_GROUPS = 100


class RankFailure(AssertionError):
    """A rank raised, died or hung. The message holds every rank's traceback."""


class RankPools:
    """Calls `function(*args, **kwargs)` on `size` ranks, and returns their results in rank order.

    The function must be defined at the top level of its module. Arguments and results are pickled.
    """

    def __init__(self):
        self._pools = {}

    def __call__(self, size, function, *args, timeout=120, grace=GRACE_SECONDS, **kwargs):
        if size not in self._pools:
            self._pools[size] = _Pool(size)
        try:
            return self._pools[size].run(function, args, kwargs, timeout, grace)
        except BaseException:
            self.discard(size)  # its collectives may be out of step
            raise

    def discard(self, size):
        """Ends the ranks of one pool, for a test that has damaged them or needs fresh ones."""
        if size in self._pools:
            self._pools.pop(size).close()

    def discard_crowded(self):
        """Ends the pool with the most process groups, if all together have piled up too many."""
        if sum(pool.groups for pool in self._pools.values()) > MOST_GROUPS:
            self.discard(max(self._pools, key=lambda size: self._pools[size].groups))

    def close(self):
        for size in list(self._pools):
            self.discard(size)


class _Pool:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor", "pytest"])
        self._folder = tempfile.TemporaryDirectory(prefix="gradkit-ranks-")
        self._pipes, self._processes = [], []
        self.groups = 0  # summed over the ranks
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, self._folder.name, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, args, kwargs, timeout, grace):
        source = sys.modules[function.__module__].__file__
        call = pickle.dumps((function.__name__, args, kwargs))
        for pipe in self._pipes:
            pipe.send((function.__module__, source, call))
        replies = self._collect(time.monotonic() + timeout, grace)
        ranks = range(len(self._pipes))
        if len(replies) == len(ranks) and all(succeeded for succeeded, _ in replies.values()):
            results, groups = zip(*(pickle.loads(replies[rank][1]) for rank in ranks), strict=True)
            self.groups = sum(groups)
            return list(results)
        raise RankFailure("\n".join(f"--- rank {rank} {self._outcome(rank, replies)}" for rank in ranks))

    def _collect(self, deadline, grace):
        replies, waiting = {}, list(self._pipes)
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    reply = pipe.recv()
                except (EOFError, ConnectionError):
                    reply = (False, "died")
                replies[self._pipes.index(pipe)] = reply
                if not reply[0]:
                    deadline = min(deadline, time.monotonic() + grace)
        return replies

    def _outcome(self, rank, replies):
        if rank in replies:
            succeeded, detail = replies[rank]
            return "returned" if succeeded else detail
        stacks = Path(self._folder.name, f"stacks-{rank}")
        if not stacks.exists():
            return "did not start"
        os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.3)
        return f"hangs at:\n{stacks.read_text()}"

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    with open(Path(folder, f"stacks-{rank}"), "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(minutes=10), world_size=size, rank=rank
        )
        while True:
            module_name, source, call = pipe.recv()
            try:
                module = _load(module_name, source)
                name, args, kwargs = pickle.loads(call)
                result = getattr(module, name)(*args, **kwargs)
                pipe.send((True, pickle.dumps((result, len(dist.distributed_c10d._world.pg_map)))))
            except BaseException:  # pytest's own failures are not Exceptions
                pipe.send((False, f"raised:\n{traceback.format_exc()}"))


def _load(name, source):
    # pytest names test modules after paths such as grad-buffers/, which no import statement can reach.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, source)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
