"""Pinned memory of the size that is asked for, which goes back to the system with its last tensor.

torch's own rounds each block up to a power of two, and keeps it until the process ends.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class _Slab(mmap.mmap):
    pin: "tuple[int, torch.device, int] | None" = None  # the address, a GPU that is in use, and the process

    def __del__(self) -> None:
        # A fork inherits the pages, but not CUDA.
        if self.pin is not None and self.pin[2] == os.getpid() and not sys.is_finalizing():
            with torch.cuda.device(self.pin[1]):
                torch.cuda.cudart().cudaHostUnregister(self.pin[0])


def pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What `empty_like` would give on the CPU, for tensors on GPUs that are not empty."""
    if not tensors:
        return []
    *offsets, size = accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0)
    slab = _Slab(-1, size, access=mmap.ACCESS_COPY)
    copies = [
        torch.frombuffer(slab, dtype=tensor.dtype, count=tensor.numel(), offset=offset).as_strided(
            tensor.shape, torch.empty_like(tensor, device="meta").stride()
        )
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]
    with torch.cuda.device(tensors[0].device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(copies[0].data_ptr(), size, _PORTABLE))
    slab.pin = copies[0].data_ptr(), tensors[0].device, os.getpid()
    return copies
