"""Gives values to the operations on sparse CUDA tensors that tables need, by way of the host.

torch's own read back what their kernels wrote, and here those write nothing.
"""

import warnings

import torch
from torch.utils._pytree import tree_map_only

_NAMES = (
    "_coalesce add.Tensor add_.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor sparse_mask _to_dense"
)
_libraries = []  # whose kernels last as long as they do


def give_values() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of kernels that are replaced
        for name in _NAMES.split():
            library.impl(name, _on_host(name), "SparseCUDA")


def _on_host(name):
    packet, _, overload = name.partition(".")
    operation = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(first, *args, **kwargs):
        result = operation(first.cpu(), *tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
        return first.copy_(result.to(first.device)) if packet.endswith("_") else result.to(first.device)

    return kernel
