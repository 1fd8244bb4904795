"""Shared staging memory, which may be reused only once the peers have read it."""

import threading
from dataclasses import dataclass

from torch import Tensor

from gradkit.core.ranks.team import CPU
from gradkit.core.transport.links.segments import OwnSegment
from gradkit.core.transport.memory import Pool


@dataclass(eq=False)
class Region:
    offset: int
    memory: Tensor
    is_lent: bool = True
    is_idle: bool = False  # since the last trim
    shown_in: int = 0  # the latest signal that pointed the peers to it


class SharedPool(Pool):
    """Lends regions, or private memory once it has none. The caller and the lane both borrow.

    A peer's lane runs its jobs in turn, so each of its signals also says that it is done with earlier ones.
    """

    def __init__(self, segment: OwnSegment) -> None:
        super().__init__(CPU)
        self._segment, self._lock = segment, threading.Lock()
        self._regions: dict[int, Region] = {}  # by address
        # The latest signal that is known to have come back. It follows the borrowers' calls and not the
        # lane's progress, so that the number of regions does not depend on timing.
        self._answered = 1
        self.failure: OSError | None = None

    def take(self, nbytes: int) -> Tensor:
        region = self.take_region(nbytes)
        return super().take(nbytes) if region is None else region.memory

    def take_region(self, nbytes: int) -> Region | None:
        with self._lock:
            if self.failure is not None:
                return None
            free = sorted(self._free_regions(), key=lambda region: (len(region.memory), -region.shown_in))
            region = next((region for region in free if len(region.memory) >= nbytes), None)
            if region is None:
                self._release(free[-1:])  # replaced by a larger one, so that their number does not grow
                try:
                    region = Region(*self._segment.reserve(nbytes))
                except OSError as error:
                    self.failure = error
                    return None
                self._regions[region.memory.data_ptr()] = region
            region.is_lent, region.is_idle = True, False
            return region

    def give(self, tensor: Tensor) -> None:
        """Once the signal in which it was last shown has come back."""
        if (region := self.region_at(tensor)) is None:
            super().give(tensor)
        else:
            with self._lock:
                region.is_lent, self._answered = False, max(self._answered, region.shown_in)

    def region_at(self, tensor: Tensor) -> Region | None:
        """The one at whose start the tensor lies."""
        return self._regions.get(tensor.data_ptr())

    def trim(self) -> None:
        super().trim()
        with self._lock:
            self._release([region for region in self._free_regions() if region.is_idle])
            for region in self._regions.values():
                region.is_idle = True

    def _free_regions(self) -> list[Region]:
        return [r for r in self._regions.values() if not r.is_lent and r.shown_in < self._answered]

    def _release(self, regions: list[Region]) -> None:
        for region in regions:
            self._segment.release(self._regions.pop(region.memory.data_ptr()).memory)
