"""The CPU memory that holds a snapshot. It is kept: first touching new pages costs more than the copy."""

import mmap
import os
import sys
import weakref
from itertools import accumulate, compress

import torch
from torch import Tensor, nn

from gradkit import kernels
from gradkit.core.internal import streams_of

_Form = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

_KERNEL_BYTES = 16 << 20  # less is not worth compiling a kernel for
_ALIGNMENT = 64
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU

_kept: "weakref.WeakKeyDictionary[nn.Module, tuple[list[_Form], list[Tensor]]]" = weakref.WeakKeyDictionary()


def snapshot_of(tensors: list[Tensor], are_computed: list[bool], owner: nn.Module | None) -> list[Tensor]:
    """Copies on the CPU. They are overwritten by the next ones for that `owner`, and freed with it."""
    copies = _memory_for(tensors, owner)
    # The kernel writes past the cache, which on an EPYC was 1.5 times as fast as `copy_`. It multiplies by 1,
    # which keeps every result of arithmetic, but not every pattern of bits.
    streamed = [
        is_computed and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
        for tensor, is_computed in zip(tensors, are_computed, strict=True)
    ]
    sources = list(compress(tensors, streamed))
    if sum(tensor.nbytes for tensor in sources) >= _KERNEL_BYTES:
        kernels.cast_scale_accumulate_(list(compress(copies, streamed)), sources, overwrite=True)
    else:
        streamed = [False] * len(tensors)
    for copy, tensor, is_streamed in zip(copies, tensors, streamed, strict=True):
        if not is_streamed:
            copy.copy_(tensor, non_blocking=tensor.is_cuda)
    for streams in filter(None, map(streams_of, {tensor.device for tensor in tensors if tensor.is_cuda})):
        streams.current().record_event().synchronize()
    return copies


def _memory_for(tensors: list[Tensor], owner: nn.Module | None) -> list[Tensor]:
    forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
    if owner is not None and owner in _kept:
        if _kept[owner][0] == forms:
            return list(_kept[owner][1])
        del _kept[owner]  # before anything new is allocated
    needs_pinning = [tensor.is_cuda and tensor.numel() > 0 for tensor in tensors]
    pinned = iter(_pinned_like(list(compress(tensors, needs_pinning))))
    copies = [
        next(pinned) if is_pinned else torch.empty_like(tensor, device="cpu")
        for tensor, is_pinned in zip(tensors, needs_pinning, strict=True)
    ]
    if owner is not None:
        _kept[owner] = forms, list(copies)
    return copies


class _Slab(mmap.mmap):
    """Pinned memory of the size that is asked for, which goes back to the system with its last tensor.

    torch's own rounds each block up to a power of two, and keeps it until the process ends.
    """

    pin: "tuple[int, torch.device, int] | None" = None  # the address, a GPU that is in use, and the process

    def __del__(self) -> None:
        # A fork inherits the pages, but not CUDA.
        if self.pin is not None and self.pin[2] == os.getpid() and not sys.is_finalizing():
            with torch.cuda.device(self.pin[1]):
                torch.cuda.cudart().cudaHostUnregister(self.pin[0])


def _pinned_like(tensors: list[Tensor]) -> list[Tensor]:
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
