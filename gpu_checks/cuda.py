"""What the checks do only on a GPU. Each function says what it does on a CPU instead."""

import contextlib
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator

import torch

from gpu_checks.trial import Trial
from gradkit.tools.bench.torch_private import keep_gpu_busy

_HOST_WAITED = "called a synchronizing CUDA operation"
_LAG_SECONDS = 0.02
_BLOCK_SECONDS = 2.0  # far longer than a turn of every process that shares the GPU


def finish(device: torch.device) -> None:
    """Waits for all streams. A CPU has none."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def lag(device: torch.device) -> None:
    """Holds up the current stream, so that a side stream which does not wait for it reads stale memory."""
    if device.type == "cuda":
        keep_gpu_busy(_LAG_SECONDS)


@contextlib.contextmanager
def blocker(device: torch.device) -> Iterator[Callable[[], object]]:
    """A job that keeps a lane busy: a stream for a while, and a CPU's thread until the block ends."""
    released = threading.Event()
    try:
        yield (lambda: keep_gpu_busy(_BLOCK_SECONDS)) if device.type == "cuda" else released.wait
    finally:
        released.set()


def finish_current_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def no_host_waits(trial: Trial, *, when: bool = True) -> Iterator[None]:
    """Records each line at which torch sees the host wait for the GPU. On a CPU, nothing."""
    if trial.device.type != "cuda" or not when:
        yield
        return
    places = set()

    def note(message: Warning | str, *_: object, **__: object) -> None:
        if _HOST_WAITED in str(message):
            places.add("".join(traceback.format_stack(limit=8)[:-2]))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _HOST_WAITED)
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")  # an error would hide whether the result is right
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    trial.holds("\n".join(["the host does not wait in a warm step", *sorted(places)]), not places)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Where torch wants the steps before a capture to run. On a CPU, nothing."""
    finish(device)
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        yield
    finish(device)


def captured(device: torch.device, work: Callable[[], None]) -> Callable[[], None]:
    """The replay of a CUDA graph of `work`, which has not run yet. On a CPU, `work` itself."""
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
