"""Memory that processes of one user on one Linux node share.

It lies in files that have no name, which the kernel frees with their last user, however that one ends. Nor
does the size of /dev/shm limit them. Another process opens one through its owner's entry in /proc.
"""

import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradkit.core.ranks.neighbours import MarkedFile
from gradkit.core.ranks.team import CPU
from gradkit.core.transport.memory import Pool

_MAP_FIXED = 0x10  # Python's mmap cannot choose an address
# How many areas a step needs depends on its timing, and making one takes longer than a reduction.
_IDLE_TRIMS = 8


class Segment:
    """A peer's file, opened by its address."""

    def __init__(self, *address: int) -> None:
        self.descriptor = os.open(MarkedFile.path_of(*address), os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


@dataclass(eq=False)
class Area:
    """A part of this rank's segment."""

    offset: int
    memory: Tensor
    is_lent: bool = True
    idle_trims: int = 0  # since it was last lent
    shown_in: int = 0  # the latest signal that pointed the peers to it


class SharedPool(Pool):
    """Lends areas of a new segment, or private memory once it is exhausted. Caller and lane both borrow.

    An area may be reused only once the peers have read it. A peer's lane runs its jobs in turn, so each of
    its signals also says that it is done with earlier ones.
    """

    def __init__(self) -> None:
        super().__init__(CPU)
        self.file, self._end = MarkedFile(), 0
        self._areas: dict[int, Area] = {}  # by their data pointers
        self.answered = 1  # the latest signal that has come back
        self._lock, self.is_exhausted = threading.Lock(), False

    def take(self, nbytes: int) -> Tensor:
        area = self.take_area(nbytes)
        return super().take(nbytes) if area is None else area.memory

    def take_area(self, nbytes: int) -> Area | None:
        with self._lock:
            if self.is_exhausted:
                return None
            free = sorted(
                self._free_areas(), key=lambda area: (len(area.memory), area.idle_trims, -area.shown_in)
            )
            if area := next((area for area in free if len(area.memory) >= nbytes), None):
                area.is_lent, area.idle_trims = True, 0
                return area
            self._release(free[-1:])  # replaced by a larger one, so that their number does not grow
            try:
                return self._reserve(nbytes)
            except OSError:
                self.is_exhausted = True
                return None

    def give(self, tensor: Tensor) -> None:
        if (area := self.area_at(tensor)) is None:
            super().give(tensor)
        else:
            area.is_lent = False

    def area_at(self, tensor: Tensor) -> Area | None:
        """The one at whose start the tensor lies."""
        return self._areas.get(tensor.data_ptr())

    def trim(self) -> None:
        super().trim()
        with self._lock:
            self._release([area for area in self._free_areas() if area.idle_trims >= _IDLE_TRIMS])
            for area in self._areas.values():
                area.idle_trims += 1

    def _free_areas(self) -> list[Area]:
        return [area for area in self._areas.values() if not area.is_lent and area.shown_in < self.answered]

    def _reserve(self, nbytes: int) -> Area:
        """No offset comes twice, so peers may keep what they map."""
        offset, size = self._end, -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        # Touching a page that the kernel cannot provide would be a SIGBUS. This raises instead.
        os.posix_fallocate(self.file.descriptor, offset, size)
        self._end += size
        memory = side_by_side([(self.file, offset)], size)[0]
        self._areas[memory.data_ptr()] = area = Area(offset, memory)
        return area

    def _release(self, areas: list[Area]) -> None:
        """Frees their memory, also for peers that have mapped it. It then reads as zeros."""
        for area in areas:
            del self._areas[area.memory.data_ptr()]
            _libc().madvise(area.memory.data_ptr(), len(area.memory), mmap.MADV_REMOVE)


def side_by_side(places: Sequence[tuple[Segment | MarkedFile, int]], size: int) -> Tensor:
    """A matrix whose rows are `size` bytes from these offsets of these segments."""
    total = len(places) * size
    start = _map(None, total, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    memory = (ctypes.c_ubyte * total).from_address(start)
    weakref.finalize(memory, _libc().munmap, start, total).atexit = False
    for row, (segment, offset) in enumerate(places):
        _map(start + row * size, size, mmap.MAP_SHARED | _MAP_FIXED, segment.descriptor, offset)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8).view(len(places), size)


def _map(address: int | None, size: int, flags: int, descriptor: int, offset: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE if descriptor >= 0 else 0
    start: int = _libc().mmap(address, size, access, flags, descriptor, offset)
    if start == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return start


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, integer, integer, integer, ctypes.c_long], pointer
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, integer]
    return libc
