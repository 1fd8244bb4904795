"""Lanes run jobs in the background, strictly in the order given.

A job is straight-line code with blocking collectives. Since it ends before the next begins, every phase of
every bucket leaves in one order on all ranks, which callbacks on a back end's worker threads cannot promise.
"""

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from gradkit.kernels.errors import StateError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Pending(Protocol[T_co]):
    """A job that may still be running."""

    def wait(self) -> T_co:
        """The job's result, or its exception. On an accelerator the current stream waits, not the host."""

    def ends_within(self, seconds: float) -> bool:
        """Whether the job is over. A CPU job gets that long; a device is never waited for."""

    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        """A torch future that gives `value` after the job, as DDP wants from a hook."""


class Lane(Protocol):
    def submit(self, job: Callable[[], T]) -> Pending[T]: ...


def lane_for(device: torch.device) -> Lane:
    if device.type == "meta":
        return InlineLane()
    return _ThreadLane() if device.type == "cpu" else _StreamLane(device)


class _HostJob(Generic[T]):
    def __init__(self) -> None:
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def wait(self) -> T:
        return self.future.result()

    def ends_within(self, seconds: float) -> bool:
        return self.future.done() or bool(concurrent.futures.wait([self.future], seconds).done)

    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        def unwrap(_: object) -> Tensor:
            self.wait()  # DDP sees an exception only when a callback raises it, not from set_exception
            return value

        ended: torch.futures.Future[None] = torch.futures.Future()
        self.future.add_done_callback(lambda _: ended.set_result(None))
        return ended.then(unwrap)


class InlineLane:
    """Runs each job at once, where there is nothing to overlap."""

    def submit(self, job: Callable[[], T]) -> Pending[T]:
        pending: _HostJob[T] = _HostJob()
        with torch.no_grad():
            pending.future.set_result(job())
        return pending


class _ThreadLane:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, lets Ctrl-C end a process that waits for a lost peer.
        threading.Thread(target=_work, args=(self._jobs,), name="gradkit-transport", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], T]) -> Pending[T]:
        pending: _HostJob[T] = _HostJob()
        self._jobs.put((job, pending.future))
        return pending


@torch.no_grad()
def _work(jobs: "queue.SimpleQueue[Any]") -> None:
    failure: str | None = None
    while (item := jobs.get()) is not None:
        job, future = item
        try:
            if failure is not None:
                raise StateError(
                    f"An earlier collective failed, so the ranks are out of step. Restart. ({failure})"
                )
            future.set_result(job())
        except Exception as error:
            failure = failure or f"{type(error).__name__}: {error}"
            future.set_exception(error)
        del item, job, future  # or the last job's tensors would live until the next


class _StreamLane:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module: Any = torch.get_device_module(device)
        self.stream = self.module.Stream(device, priority=-1)

    def submit(self, job: Callable[[], T]) -> Pending[T]:
        self.stream.wait_stream(self.module.current_stream(self.device))
        with self.module.stream(self.stream), torch.no_grad():
            return _DeviceJob(self, job(), self.stream.record_event())


class _DeviceJob(Generic[T]):
    def __init__(self, lane: _StreamLane, result: T, event: Any) -> None:
        self._lane, self._result, self._event = lane, result, event

    def wait(self) -> T:
        self._lane.module.current_stream(self._lane.device).wait_event(self._event)
        return self._result

    def ends_within(self, seconds: float) -> bool:
        return bool(self._event.query())

    def as_future(self, value: Tensor) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Tensor] = torch.futures.Future(devices=[self._lane.device])
        with self._lane.module.stream(self._lane.stream):
            future.set_result(value)  # records an event on the lane, for which the future's consumer waits
        return future
