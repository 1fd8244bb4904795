"""The CPU memory that holds a snapshot. It is kept: first touching new pages costs more than the copy."""

import mmap
import weakref
from itertools import accumulate, compress

import torch
from torch import Tensor, nn

from gradkit import kernels
from gradkit.core.internal import streams_of
from gradkit.step.shards.pinned import Slab

_Form = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

_KERNEL_BYTES = 16 << 20  # less is not worth compiling a kernel for
_ALIGNMENT = 64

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


def _pinned_like(tensors: list[Tensor]) -> list[Tensor]:
    """What `empty_like` would give on the CPU, for tensors on GPUs that are not empty."""
    if not tensors:
        return []
    *offsets, size = accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0)
    slab = Slab(-1, size, access=mmap.ACCESS_COPY)
    slab.pin(tensors[0].device)
    forms = [torch.empty_like(tensor, device="meta") for tensor in tensors]
    return list(map(slab.tensor, offsets, forms))
