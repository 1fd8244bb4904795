"""What this process holds in memory."""

import atexit
import contextlib
import gc
import os
from pathlib import Path

import torch

atexit.register(gc.unfreeze)  # or Triton reports leaks


def freeze_heap() -> None:
    """Hides all that lives now from later collections and searches, which torch's objects make slow."""
    gc.collect()
    gc.freeze()


def live_bytes(without: torch.dtype | None = None) -> int:
    """The bytes under all dense tensors since `freeze_heap`, with overlapping storages counted once.

    Shared memory is left to `open_segments`, since a link keeps many views of the same pages.
    """
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    tensors = [tensor for tensor in tensors if tensor.dtype != without]
    storages = [t.untyped_storage() for t in tensors if t.layout is torch.strided and not t.is_meta]
    shared = shared_mappings()
    storages = [storage for storage in storages if not any(storage.data_ptr() in each for each in shared)]
    total = reach = 0
    for start, nbytes in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total, reach = total + max(0, start + nbytes - max(start, reach)), max(reach, start + nbytes)
    return total


def shared_mappings() -> list[range]:
    """The addresses at which this process sees its own segments and its peers'."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:gradkit" in line]
    return [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]


def open_segments() -> list[os.stat_result]:
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [entry.stat()] if "memfd:gradkit" in os.readlink(entry) else []
    return found
