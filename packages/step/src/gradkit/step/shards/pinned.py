"""Host memory that a GPU can copy to and from while the host goes on."""

import mmap
import os
import sys
from typing import Any

import torch
from torch import Tensor

from gradkit.core import StateError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


class Slab(mmap.mmap):
    """Pinned memory of the size that is asked for, which goes back to the system with its last tensor.

    torch's own rounds each block up to a power of two, and keeps it until the process ends.
    """

    device: torch.device | None = None  # once it is pinned: one that is in use
    last_copy: Any = None  # an event. When that is over, so are all copies to and from this memory

    def tensor(self, offset: int, like: Tensor) -> Tensor:
        """With the dtype, shape and strides of a dense tensor that is not empty, and a storage of its own."""
        flat = torch.frombuffer(self, dtype=like.dtype, count=like.numel(), offset=offset)
        return flat.as_strided(like.shape, like.stride()).detach()

    def bytes(self, offset: int, count: int) -> Tensor:
        return torch.frombuffer(self, dtype=torch.uint8, count=count, offset=offset)

    def pin(self, device: torch.device) -> None:
        self._address, self._process = self.bytes(0, 1).data_ptr(), os.getpid()
        if device.type == "cuda":
            with torch.cuda.device(device):
                error = torch.cuda.cudart().cudaHostRegister(self._address, len(self), _PORTABLE)
            if int(error):
                raise StateError(
                    f"CUDA could not pin {len(self) / 2**30:.2f} GiB of host memory: "
                    f"{torch.cuda.CudaError(error)}. Free some, or raise this process's limit."
                )
        self.device = device

    def wait(self) -> None:
        """Until the host may touch the memory."""
        # A fork inherits the pages, but not CUDA.
        if (event := self.last_copy) is not None and self._process == os.getpid():
            event.synchronize()
            if self.last_copy is event:
                self.last_copy = None

    def __del__(self) -> None:
        if self.device is None or self._process != os.getpid() or sys.is_finalizing():
            return
        self.wait()
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(self._address)
