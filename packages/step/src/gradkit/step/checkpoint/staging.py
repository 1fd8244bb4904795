"""The CPU memory that holds a snapshot. It is kept: first touching new pages costs more than the copy."""

import weakref
from itertools import compress

import torch
from torch import Tensor, nn

from gradkit import kernels
from gradkit.core.internal import streams_of

_Form = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

_KERNEL_BYTES = 16 << 20  # less is not worth compiling a kernel for

_kept: "weakref.WeakKeyDictionary[nn.Module, dict[_Form, list[Tensor]]]" = weakref.WeakKeyDictionary()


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
    is_worth_it = sum(tensor.nbytes for tensor in sources) >= _KERNEL_BYTES
    if is_worth_it:
        kernels.cast_scale_accumulate_(list(compress(copies, streamed)), sources, overwrite=True)
    for copy, tensor, is_streamed in zip(copies, tensors, streamed, strict=True):
        if not (is_streamed and is_worth_it):
            copy.copy_(tensor, non_blocking=tensor.is_cuda)
    for streams in filter(None, map(streams_of, {tensor.device for tensor in tensors if tensor.is_cuda})):
        streams.current().record_event().synchronize()
    return copies


def _memory_for(tensors: list[Tensor], owner: nn.Module | None) -> list[Tensor]:
    spare = {} if owner is None else _kept.pop(owner, {})
    forms = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
    reused = [spare[form].pop() if spare.get(form) else None for form in forms]
    spare.clear()  # what no longer fits goes before anything new is allocated
    copies = [
        torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda) if copy is None else copy
        for tensor, copy in zip(tensors, reused, strict=True)
    ]
    if owner is not None:
        used = _kept[owner] = dict[_Form, list[Tensor]]()
        for form, copy in zip(forms, copies, strict=True):
            used.setdefault(form, []).append(copy)
    return copies
