"""The link through shared memory, for CPU ranks of one node. gloo only says where the rows lie."""

import functools
import os
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradkit.core.errors import warn_caller
from gradkit.core.ranks.scheduling import batch_scheduled_threads
from gradkit.core.ranks.team import world_cache
from gradkit.core.transport.links import segments
from gradkit.core.transport.links.peer import PeerLink
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.memory import Outbox
from gradkit.core.transport.message import Bounds, row_of
from gradkit.kernels.internal import ArgumentError, copy_bytes_

SWITCH = "GRADKIT_SHARED_MEMORY"

_SIGNAL = struct.Struct("3q")
_Signal = tuple[int, int, int]
_FAILED, _SWITCHED_OFF, _MISSPELT = (-1, 0, 0), (-2, 0, 0), (-3, 0, 0)
_Place = tuple[int, int]  # a peer, and the offset of one of its areas


class SharedLink(PeerLink):
    """A rank sums its peers' rows where they packed them. Where any rank cannot, all use the sockets."""

    @staticmethod
    def suits(route: Route) -> bool:
        return PeerLink.suits(route) and len(route.nodes) == 1 and segments.IS_POSSIBLE

    def __init__(self, route: Route) -> None:
        self._ranks = route.team.ranks
        self._warned = world_cache().setdefault("warned of sockets", [])  # shared, so that it warns once
        self._signals = [bytearray(_SIGNAL.size) for _ in route.team.ranks]  # this rank's, then the peers'
        self._signal_tensors = [torch.frombuffer(signal, dtype=torch.uint8) for signal in self._signals]
        self._pool: segments.SharedPool | None = None
        self._room: Tensor | None = None
        self._count = 0  # of signals
        with batch_scheduled_threads():
            super().__init__(route)

    def room(self, nbytes: int) -> Tensor:
        if self._pool is None:
            return super().room(nbytes)
        if self._room is not None:
            self._pool.give(self._room)
        self._room = self._pool.take(nbytes)
        return self._room[:nbytes]

    def exchange(self, payload: Tensor, bounds: Bounds, window: slice | None) -> tuple[Tensor, Tensor | None]:
        def fill(memory: Tensor) -> None:
            for peer in self._peers:
                row_of(memory, bounds, peer, window).copy_(row_of(payload, bounds, peer, window))

        signals = self._show(payload, len(payload), fill, 0)
        if signals is None:
            return super().exchange(payload, bounds, window)
        places = tuple(enumerate(offset for offset, _, _ in signals))
        rows = self._mapped(places, min(size for _, size, _ in signals))
        rows = rows[:, bounds[self.rank] : bounds[self.rank + 1]]
        return rows if window is None else rows[:, window], row_of(payload, bounds, self.rank, window)

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        through_sockets, own = super().prepare_gather(payload, bounds), row_of(payload, bounds, self.rank)
        rows = [row_of(payload, bounds, peer) for peer in self._peers]

        def gather() -> None:
            signals = self._show(
                payload, len(own), lambda memory: copy_bytes_(memory[: len(own)], own), bounds[self.rank]
            )
            if signals is None:
                return through_sockets()
            for peer, (row, (offset, size, start)) in enumerate(zip(rows, signals, strict=True)):
                copy_bytes_(row, self._mapped(((peer, offset),), size)[0, start : start + len(row)])

        return gather

    def _show(
        self, payload: Tensor, nbytes: int, fill: Callable[[Tensor], object], start: int
    ) -> list[_Signal] | None:
        """Tells the peers the offset and size of an area with this rank's rows, and where those `start`.

        That is the payload's own, or else `nbytes` that `fill` writes. Returns what the peers told.
        """
        pool = self._pool
        if pool is None:
            return None
        area = pool.area_at(payload)
        copy = pool.take_area(nbytes) if area is None else None
        if copy is not None:
            fill(copy.memory)
            area, start = copy, 0
        ours, self._count = _FAILED, self._count + 1
        if area is not None:
            ours, area.shown_in = (area.offset, len(area.memory), start), self._count
        signals = self._signal(ours)
        if copy is not None:
            pool.give(copy.memory)
        if _FAILED in (ours, *signals):
            self._pool, pool.is_exhausted = None, True
            self._warn("could not get more shared memory", ours, signals)
            return None
        return signals

    def _connect(self, route: Route) -> None:
        self._share_memory()
        if self._pool is None:  # signals are quicker on one group
            super()._connect(route)

    def _share_memory(self) -> None:
        setting = os.environ.get(SWITCH) or "1"
        try:
            pool = segments.SharedPool() if setting == "1" else None
        except OSError:
            pool = None
        ours = pool.address if pool else {"0": _SWITCHED_OFF, "1": _FAILED}.get(setting, _MISSPELT)
        addresses = self._signal(ours)
        if _MISSPELT in (ours, *addresses):
            raise ArgumentError(f"Set {SWITCH} to 0 for sockets, or to 1. Some rank has another value.")
        if _SWITCHED_OFF in (ours, *addresses):
            return
        try:
            theirs = [segments.Segment.of_peer(*address) for address in addresses]
        except OSError:
            ours = _FAILED
        signals = self._signal(ours)  # also keeps this rank's segment open until all have opened it
        if pool is None or _FAILED in (ours, *signals):
            self._warn("cannot open the others' memory, though they seem to share a node", ours, signals)
            return

        @functools.lru_cache(maxsize=8 * self.size)
        def mapped(places: Sequence[_Place], size: int) -> Tensor:
            return segments.side_by_side([(theirs[peer], offset) for peer, offset in places], size)

        self._mapped, self._pool = mapped, pool
        self.outbox = Outbox(self.outbox.device, self._pool, held_back=1)

    def _signal(self, ours: _Signal) -> list[_Signal]:
        _SIGNAL.pack_into(self._signals[0], 0, *ours)
        self._swap(self._signal_tensors[:1] * len(self._peers), self._signal_tensors[1:])
        return list(map(_SIGNAL.unpack, self._signals[1:]))

    def _warn(self, failure: str, ours: _Signal, signals: list[_Signal]) -> None:
        if not self._warned:
            self._warned.append(True)
            by_place = zip((self.rank, *self._peers), (ours, *signals), strict=True)
            place = min(place for place, signal in by_place if signal == _FAILED)
            warn_caller(
                f"Rank {self._ranks[place]} {failure}, so these ranks use sockets, which are slower. "
                f"Set {SWITCH}=0 to do so without this warning."
            )
