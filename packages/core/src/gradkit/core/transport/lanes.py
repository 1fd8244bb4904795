"""Lanes run jobs in the background, strictly in the order given.

A job is straight-line code with blocking collectives. Since it ends before the next begins, every phase of
every bucket leaves in one order on all ranks, which callbacks on a back end's worker threads cannot promise.
"""

import atexit
import concurrent.futures
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from gradkit.core.ranks.neighbours import Neighbours
from gradkit.core.streams import Streams, streams_of
from gradkit.kernels.internal import StateError, is_capturing, never_traced

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# How long a process that is ending lets its jobs finish. Their peers may be gone.
EXIT_SECONDS = 2.0
# How long a caller that would run a job itself waits for the other ranks, before the thread takes over.
PATIENCE_SECONDS = 0.02


class Pending(Protocol[T_co]):
    """A job that may still be running."""

    def wait(self) -> T_co:
        """The job's result, or its exception. On an accelerator the current stream waits, not the host."""

    def ends_within(self, seconds: float) -> bool:
        """Whether the job is over. A CPU job gets that long; a device is never waited for."""

    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        """A torch future that gives `value` after the job, as DDP wants from a hook."""


def lane_for(device: torch.device) -> "InlineLane | ThreadLane | _StreamLane":
    if streams := streams_of(device):
        return _StreamLane(streams)
    return InlineLane() if device.type == "meta" else ThreadLane()


class Finished(Generic[T]):
    """A job that ran at once."""

    def __init__(self, result: T) -> None:
        self._result = result

    @never_traced
    def wait(self) -> T:
        return self._result

    @never_traced
    def ends_within(self, seconds: float) -> bool:
        return True

    @never_traced
    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Tensor] = torch.futures.Future()
        future.set_result(value)
        return future


class _HostJob(concurrent.futures.Future[T]):
    @never_traced
    def wait(self) -> T:
        return self.result()

    @never_traced
    def ends_within(self, seconds: float) -> bool:
        return self.done() or bool(concurrent.futures.wait([self], seconds).done)

    @never_traced
    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        def unwrap(_: object) -> Tensor:
            self.wait()  # DDP sees an exception only when a callback raises it, not from set_exception
            return value

        ended: torch.futures.Future[None] = torch.futures.Future()
        self.add_done_callback(lambda _: ended.set_result(None))
        return ended.then(unwrap)


class InlineLane:
    """Runs each job at once, where there is nothing to overlap."""

    def submit(self, job: Callable[[], T], tensors: Sequence[Tensor] = ()) -> Pending[T]:
        with torch.no_grad():
            return Finished(job())


_workers: "weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[Any]]" = weakref.WeakKeyDictionary()


class ThreadLane:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._runner = _Runner()
        # A daemon, unlike an executor's thread, lets Ctrl-C end a process that waits for a lost peer.
        self._thread = threading.Thread(
            target=_work, args=(self._jobs, self._runner), name="gradkit-transport", daemon=True
        )
        self._thread.start()
        _workers[self._thread] = self._jobs
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], T], tensors: Sequence[Tensor] = ()) -> Pending[T]:
        self._check_alive()
        pending: _HostJob[T] = _HostJob()
        self._runner.submitted += 1
        self._jobs.put((job, pending))
        return pending

    def submit_among(self, neighbours: Neighbours, job: Callable[[], T], may_run_here: bool) -> Pending[T]:
        """For a job that starts with a meeting. Once all have come to that, it waits for no rank's own code.

        So the caller can then run it, which spares the threads handing it and the GIL back and forth.
        """
        self._check_alive()
        runner = self._runner
        if not may_run_here or runner.submitted != runner.ended or runner.failure:
            return self.submit(lambda: (neighbours.post().wait(), job())[1])
        meeting = neighbours.post()

        def after_meeting() -> T:
            meeting.wait()
            return job()

        if not runner.run(lambda: meeting.ends_within(PATIENCE_SECONDS)):
            return self.submit(after_meeting)
        try:
            with torch.inference_mode(False):
                return Finished(runner.run(after_meeting))
        except Exception as error:
            failed: _HostJob[T] = _HostJob()
            failed.set_exception(error)
            return failed

    def _check_alive(self) -> None:
        if not self._thread.is_alive():
            raise StateError("The transport has stopped, because this process is exiting or is a fork.")


class _Runner:
    """What a lane's thread shares with its callers."""

    def __init__(self) -> None:
        self.submitted = self.ended = 0  # jobs of the thread
        self.failure: str | None = None

    def run(self, job: Callable[[], T]) -> T:
        if self.failure is not None:
            raise StateError(
                f"An earlier collective failed, so the ranks are out of step. Restart. ({self.failure})"
            )
        try:
            with torch.no_grad():
                return job()
        except BaseException as error:  # Ctrl-C too, if the caller runs it
            self.failure = f"{type(error).__name__}: {error}"
            raise


def _work(jobs: "queue.SimpleQueue[Any]", runner: _Runner) -> None:
    while (item := jobs.get()) is not None:
        job, future = item
        try:
            result = runner.run(job)
        except Exception as error:
            future.set_exception(error)
        else:
            del item, job  # first, so that a caller who wakes and drops the transport frees its channel
            runner.ended += 1
            future.set_result(result)
            del future, result


@atexit.register
def _stop_workers() -> None:
    """Python kills a daemon thread where it next takes the GIL. Inside torch, that aborts the process."""
    deadline = time.monotonic() + EXIT_SECONDS
    for thread, jobs in list(_workers.items()):
        jobs.put(None)
        thread.join(max(0.0, deadline - time.monotonic()))


class _StreamLane:
    def __init__(self, streams: Streams) -> None:
        self.streams, self.stream = streams, streams.create()
        self._running: deque[_DeviceJob[Any]] = deque()  # keeps their tensors, even if no one waits

    def submit(self, job: Callable[[], T], tensors: Sequence[Tensor] = ()) -> Pending[T]:
        while self._running and (not self._running[0].tensors or self._running[0].ends_within(0)):
            self._running.popleft()
        caller = self.streams.current()
        self.stream.wait_stream(caller)
        with self.streams.use(self.stream), torch.no_grad():
            pending = _DeviceJob(self, job(), caller, tensors)
        self._running.append(pending)
        return pending


class _DeviceJob(Generic[T]):
    """A CUDA graph's events mean nothing outside it, and it may not wait for or query any other.

    torch has the device finish before a capture, and a capture must end with all its jobs waited for.
    """

    def __init__(self, lane: _StreamLane, result: T, caller: Any, tensors: Sequence[Tensor]) -> None:
        self._lane, self._result, self._caller = lane, result, caller
        self._event, self._is_captured = lane.stream.record_event(), is_capturing()
        # Or the allocator could give their memory to the caller's stream while the lane still uses it.
        self.tensors = tensors

    @never_traced
    def wait(self) -> T:
        stream = self._lane.streams.current()
        if self._is_captured != is_capturing():
            self.tensors = ()
            return self._result
        stream.wait_event(self._event)
        if stream == self._caller:
            self.tensors = ()
        return self._result

    @never_traced
    def ends_within(self, seconds: float) -> bool:
        if is_capturing():
            return not self._is_captured
        ended = self._is_captured or bool(self._event.query())
        if ended:
            self.tensors = ()
        return ended

    @never_traced
    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        future = self._lane.streams.future()
        with self._lane.streams.use(self._lane.stream):
            future.set_result(value)
        return future
