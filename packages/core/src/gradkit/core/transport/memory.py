"""Staging memory that is reused from bucket to bucket."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from gradkit.core.streams import streams_of
from gradkit.core.transport.lanes import Pending
from gradkit.kernels.internal import is_capturing

# Enough for one bucket to be packed while another travels, with one to spare for an uneven backward.
BUCKETS_IN_FLIGHT = 3
PATIENCE_SECONDS = 5.0


class _KeptForGraphs:
    """A CUDA graph goes on using the memory that it was captured with, and nothing says when it is gone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[int, Tensor] = {}

    def _lend(self, tensor: Tensor) -> Tensor:
        if is_capturing():
            self._captured[id(tensor)] = tensor
        return tensor


class Scratch(_KeptForGraphs):
    """Named areas for jobs on one lane. Jobs run in turn, so each finds the areas free."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._areas: dict[str, Tensor] = {}

    def take(self, name: str, numel: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        nbytes = numel * dtype.itemsize
        area = self._areas.pop(name, None)
        if area is None or len(area) < nbytes:
            del area  # before the larger one is made
            area = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        self._areas[name] = self._lend(area)
        return area[:nbytes].view(dtype)

    def clear(self) -> None:
        self._areas.clear()
        self._captured.clear()


class Pool(_KeptForGraphs):
    """Byte tensors to borrow. `trim` frees those that no one has borrowed since the last `trim`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._free: list[Tensor] = []
        self._idle: set[int] = set()

    def take(self, nbytes: int) -> Tensor:
        """At least `nbytes` bytes, to be given back whole."""
        self._free.sort(key=len)
        fit = next((index for index, tensor in enumerate(self._free) if len(tensor) >= nbytes), None)
        if fit is None:
            del self._free[-1:]  # replaced by a larger one, so that their number does not grow
            return self._lend(torch.empty(nbytes, dtype=torch.uint8, device=self._device))
        return self._lend(self._free.pop(fit))

    def give(self, tensor: Tensor) -> None:
        self._idle.discard(id(tensor))
        self._free.insert(0, tensor)  # first among its size, so that spare ones stay idle and get trimmed

    def trim(self) -> None:
        self._free = [tensor for tensor in self._free if id(tensor) not in self._idle]
        self._idle = set(map(id, self._free))


class Outbox:
    """Payloads that the caller packs and a lane sends, a few at a time.

    When the lane falls behind, a CPU caller waits for it. But a peer may be holding a bucket back until this
    rank joins one of the model's own collectives, so after a long wait it takes more memory instead. One such
    stall is a straggler. If they recur, ever more steps go without waiting.

    A host runs far ahead of its device, and would find every payload in use. There the caller's stream waits.
    """

    def __init__(self, device: torch.device, pool: Pool | None = None) -> None:
        """From a `pool` of a link's, it reuses a payload as soon as it can, while that is in the cache."""
        self.device, self._pool, self._is_eager = device, pool or Pool(device), pool is not None
        self._has_streams = streams_of(device) is not None
        self._in_flight: deque[tuple[Tensor, Pending[Any]]] = deque()
        self._impatient_steps = 0  # this one included
        self._backoff = 1  # how many the next stall brings

    def take(self, nbytes: int) -> Tensor:
        while self._is_eager and self._in_flight and self._in_flight[0][1].ends_within(0):
            self._pool.give(self._in_flight.popleft()[0])
        while len(self._in_flight) >= BUCKETS_IN_FLIGHT:
            oldest = self._in_flight[0][1]
            if self._has_streams:
                oldest.wait()
            if self._has_streams or oldest.ends_within(0 if self._impatient_steps else PATIENCE_SECONDS):
                self._pool.give(self._in_flight.popleft()[0])
                continue
            if not self._impatient_steps:
                self._impatient_steps, self._backoff = self._backoff, self._backoff * 16
            break
        return self._pool.take(nbytes)

    def sent(self, memory: Tensor, pending: Pending[Any]) -> None:
        self._in_flight.append((memory, pending))

    def reclaim(self) -> None:
        """Waits for all payloads, at the end of a step."""
        while self._in_flight:
            memory, pending = self._in_flight.popleft()
            pending.wait()
            self._pool.give(memory)
        self._pool.trim()
        if self._impatient_steps:
            self._impatient_steps -= 1
        else:
            self._backoff = 1
