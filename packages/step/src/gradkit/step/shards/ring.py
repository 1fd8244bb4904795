"""The device memory through which offloaded state passes, and the order of its copies.

It has three slots: while the current stream updates one, a second stream fills the next, and a third empties
the last. Only streams wait for each other, so the host runs ahead, and that is what makes them overlap.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core.internal import streams_of
from gradkit.step.shards.pinned import Slab

SLOTS = 3
# By PCIe 5's bandwidth a slot takes over 1 ms to fill, which is a few times the Python that goes with it.
LARGEST_SLOT_BYTES = 64 << 20
SMALLEST_SLOT_BYTES = 64 << 10

_GRAIN = 512  # that of torch's allocator


def staging_bytes(state_bytes: int) -> int:
    """The device memory that an optimizer keeps for streaming this much state."""
    slot = -(-state_bytes // (SLOTS * _GRAIN)) * _GRAIN
    return SLOTS * min(max(slot, SMALLEST_SLOT_BYTES), LARGEST_SLOT_BYTES)


class Copy(NamedTuple):
    slab: Slab
    offset: int  # in the slab
    at: int  # in the slot
    nbytes: int


class Ring:
    """One device's. A step's uses of it lie between `begin` and `end`."""

    def __init__(self, device: torch.device) -> None:
        streams = streams_of(device)
        assert streams is not None
        self._device, self._streams = device, streams
        self._up, self._down = streams.create(), streams.create()
        self._slots: Sequence[Tensor] = ()
        self._turns: deque[tuple[Tensor, Any]] = deque()  # each slot, and the event after which it is free
        self.slot_bytes = 0

    @torch.inference_mode(False)  # the memory outlives the step
    def begin(self, state_bytes: int) -> None:
        if (wanted := staging_bytes(state_bytes)) > SLOTS * self.slot_bytes:
            self._slots, self.slot_bytes = (), 0  # frees the old memory first
            self._slots = torch.empty(wanted, dtype=torch.uint8, device=self._device).chunk(SLOTS)
            self.slot_bytes = wanted // SLOTS
        # Each step starts at the first slot, so prepared kernel calls find their addresses again.
        self._turns = deque((slot, None) for slot in self._slots)
        self._up.wait_stream(self._streams.current())

    def end(self) -> None:
        """From here on, the current stream is behind every copy, as it is behind a resident update."""
        self._turns.clear()
        self._streams.current().wait_stream(self._down)

    @contextmanager
    def holding(self, copies: Sequence[Copy]) -> Iterator[Tensor]:
        """A slot that has those bytes for the current stream. Afterwards they go back."""
        (slot, is_free), current = self._turns.popleft(), self._streams.current()
        pairs = [(c.slab.bytes(c.offset, c.nbytes), slot[c.at : c.at + c.nbytes]) for c in copies]
        if is_free is not None:
            self._up.wait_event(is_free)
        with self._streams.use(self._up):
            for on_host, on_device in pairs:
                on_device.copy_(on_host, non_blocking=True)
        current.wait_stream(self._up)
        try:
            yield slot
        finally:  # whatever has raised, weights may have been written, and their state must follow
            self._down.wait_stream(current)
            with self._streams.use(self._down):
                for on_host, on_device in pairs:
                    on_host.copy_(on_device, non_blocking=True)
            is_free = self._down.record_event()
            self._turns.append((slot, is_free))
            for copy in copies:
                copy.slab.last_copy = is_free
