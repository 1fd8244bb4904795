"""Memory that processes of one user on one Linux node share.

It lies in files that have no name, which the kernel frees with their last user, however that one ends. Nor
does the size of /dev/shm limit them. Another process opens one through its owner's entry in /proc.
"""

import ctypes
import functools
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

IS_POSSIBLE = hasattr(os, "memfd_create")

_MAP_FIXED = 0x10  # Python's mmap cannot choose an address
_TOKEN_BYTES = 7


class Address(NamedTuple):
    """Of a segment. The token tells it from whatever another node or container has at that place."""

    process: int
    descriptor: int
    token: int


class Segment:
    """One process's file, as its owner or a peer has it open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of_peer(cls, address: Address) -> "Segment":
        path = f"/proc/{address.process}/fd/{address.descriptor}"
        if not os.readlink(path).startswith(f"/memfd:{_name(address.token)} "):
            raise FileNotFoundError(f"{path} belongs to something else")
        return cls(os.open(path, os.O_RDWR | os.O_CLOEXEC))


class OwnSegment(Segment):
    def __init__(self) -> None:
        token = secrets.randbits(8 * _TOKEN_BYTES)
        super().__init__(os.memfd_create(_name(token)))
        os.fchmod(self.descriptor, 0o600)
        self.address, self._end = Address(os.getpid(), self.descriptor, token), 0

    def reserve(self, nbytes: int) -> tuple[int, Tensor]:
        """The offset and the bytes of new memory. No offset comes twice, so peers may keep what they map."""
        offset, size = self._end, -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        # Touching a page that the kernel cannot provide would be a SIGBUS. This raises instead.
        os.posix_fallocate(self.descriptor, offset, size)
        self._end += size
        return offset, side_by_side([(self, offset)], size)[0]

    def release(self, memory: Tensor) -> None:
        """Frees what `reserve` gave, also for peers that have mapped it. It then reads as zeros."""
        _libc().madvise(memory.data_ptr(), len(memory), mmap.MADV_REMOVE)


def side_by_side(places: Sequence[tuple[Segment, int]], size: int) -> Tensor:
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


def _name(token: int) -> str:
    return f"gradkit-{token:x}"


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, integer, integer, integer, ctypes.c_long], pointer
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, integer]
    return libc
