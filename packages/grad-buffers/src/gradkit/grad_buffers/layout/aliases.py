"""Finding distinct parameters that lie on one memory."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from gradkit.core.internal import local_tensor, memory_order


def sharing_memory(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Pairs that have an element in common for certain. Disjoint views of one storage are not among them."""
    runs = []
    for name, tensor in tensors.items():
        local = local_tensor(tensor)
        is_plain = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
        if is_plain and local.numel() and not local.is_meta and (start := local.data_ptr()):
            # One with gaps, such as some columns of a matrix, may have another's elements in them.
            is_dense = local.permute(memory_order(local)).is_contiguous()
            runs.append((str(local.device), start, start + (local.nbytes if is_dense else 1), name))
    open_runs: list[tuple[str, int, str]] = []
    for device, start, stop, name in sorted(runs):
        open_runs = [run for run in open_runs if run[0] == device and run[1] > start]
        yield from ((other, name) for _, _, other in open_runs)
        open_runs.append((device, stop, name))
