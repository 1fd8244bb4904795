"""The link through shared memory, for CPU ranks of one node. Signals only say where the rows lie."""

import functools
import os
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradkit.core.errors import warn_caller
from gradkit.core.ranks.neighbours import IS_POSSIBLE, SWITCH, MarkedFile, Neighbours
from gradkit.core.ranks.scheduling import batch_scheduled_threads
from gradkit.core.ranks.team import CPU, world_cache
from gradkit.core.transport.links import segments
from gradkit.core.transport.links.peer import PeerLink
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.memory import Outbox
from gradkit.core.transport.message import Bounds, row_of
from gradkit.kernels.internal import ArgumentError, copy_bytes_

_SIGNAL = struct.Struct("3q")
_Signal = tuple[int, ...]
_FAILED, _SWITCHED_OFF, _MISSPELT = (-1, 0, 0), (-2, 0, 0), (-3, 0, 0)
_DONE = (0, 0, 0)
_Place = tuple[int, int]  # a rank, and the offset of one of its areas


class SharedLink(PeerLink):
    """A rank sums its peers' rows where they packed them. Where any rank cannot, all use the sockets."""

    @staticmethod
    def suits(route: Route) -> bool:
        return PeerLink.suits(route) and len(route.nodes) == 1 and IS_POSSIBLE

    def __init__(self, route: Route) -> None:
        self._ranks = route.team.ranks
        self._warned = world_cache().setdefault("warned of sockets", [])  # shared, so that it warns once
        self._pool: segments.SharedPool | None = None
        self._room: Tensor | None = None
        self._count = 0  # of signals
        with batch_scheduled_threads():
            super().__init__(route)

    @property
    def reads_in_place(self) -> bool:
        return self._pool is not None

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
        rows = self._areas(signals, self._peers)[:, bounds[self.rank] : bounds[self.rank + 1]]
        return rows if window is None else rows[:, window], row_of(payload, bounds, self.rank, window)

    def share(self, payload: Tensor) -> Tensor:
        signals = self._show(payload, len(payload), lambda memory: memory[: len(payload)].copy_(payload), 0)
        if signals is None:
            return super().share(payload)
        return self._areas(signals, range(self.size))[:, : len(payload)]

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        through_sockets, own = super().prepare_gather(payload, bounds), row_of(payload, bounds, self.rank)
        rows = [row_of(payload, bounds, peer) for peer in self._peers]

        def gather() -> None:
            signals = self._show(
                payload, len(own), lambda memory: copy_bytes_(memory[: len(own)], own), bounds[self.rank]
            )
            if signals is None:
                return through_sockets()
            for peer, row in zip(self._peers, rows, strict=True):
                offset, size, start = signals[peer]
                copy_bytes_(row, self._mapped(((peer, offset),), size)[0, start : start + len(row)])

        return gather

    def end_job(self) -> None:
        if self._pool is not None:
            self._count += 1
            self._signal(_DONE)
            self._pool.answered = self._count

    def _areas(self, signals: list[_Signal], ranks: Sequence[int]) -> Tensor:
        """Those that these ranks have shown, a row each."""
        places = tuple((rank, signals[rank][0]) for rank in ranks)
        return self._mapped(places, min(signals[rank][1] for rank in ranks))

    def _show(
        self, payload: Tensor, nbytes: int, fill: Callable[[Tensor], object], start: int
    ) -> list[_Signal] | None:
        """Tells the peers the offset and size of an area with this rank's rows, and where those `start`.

        That is the payload's own, or else `nbytes` that `fill` writes. Returns what each rank told.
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
        signals, pool.answered = self._signal(ours), self._count
        if copy is not None:
            pool.give(copy.memory)
        if _FAILED in signals:
            self._pool, pool.is_exhausted = None, True
            self._warn("could not get more shared memory", signals)
            return None
        return signals

    def _connect(self, route: Route) -> None:
        self._share_memory(route)
        if self._pool is None:  # signals are quicker on one group
            super()._connect(route)

    def _share_memory(self, route: Route) -> None:
        setting = os.environ.get(SWITCH) or "1"
        try:
            pool = segments.SharedPool() if setting == "1" else None
        except OSError:
            pool = None
        ours = pool.file.address if pool else {"0": _SWITCHED_OFF, "1": _FAILED}.get(setting, _MISSPELT)
        addresses = self._signal(ours)
        if _MISSPELT in addresses:
            raise ArgumentError(f"Set {SWITCH} to 0 for sockets, or to 1. Some rank has another value.")
        if _SWITCHED_OFF in addresses:
            return
        try:
            files: dict[int, segments.Segment | MarkedFile] = {
                peer: segments.Segment(*addresses[peer]) for peer in self._peers
            }
        except OSError:
            ours = _FAILED
        signals = self._signal(ours)  # also keeps this rank's segment open until all have opened it
        if pool is None or _FAILED in signals:
            self._warn("cannot open the others' memory, though they seem to share a node", signals)
            return

        files[self.rank] = pool.file

        @functools.lru_cache(maxsize=8 * self.size)
        def mapped(places: Sequence[_Place], size: int) -> Tensor:
            return segments.side_by_side([(files[rank], offset) for rank, offset in places], size)

        self._mapped, self._pool = mapped, pool
        self.outbox = Outbox(self.outbox.device, self._pool)
        self.neighbours = Neighbours.connect(route.team, self._gather_integers)

    def _signal(self, ours: _Signal) -> list[_Signal]:
        if self.neighbours is None:
            return list(map(tuple, self._gather_integers(ours)))
        return list(map(_SIGNAL.unpack, self.neighbours.post(_SIGNAL.pack(*ours)).wait()))

    def _gather_integers(self, ours: Sequence[int]) -> list[list[int]]:
        rows = torch.tensor([ours] * self.size, device=CPU)
        self._swap([rows[self.rank]] * len(self._peers), [rows[peer] for peer in self._peers])
        return rows.tolist()

    def _warn(self, failure: str, signals: list[_Signal]) -> None:
        if not self._warned:
            self._warned.append(True)
            place = signals.index(_FAILED)
            warn_caller(
                f"Rank {self._ranks[place]} {failure}, so these ranks use sockets, which are slower. "
                f"Set {SWITCH}=0 to do so without this warning."
            )
