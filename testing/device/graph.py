"""A simulated CUDA graph: the same operations on the same addresses, with none of the Python around them."""

import weakref

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from testing.device.faults import DeviceFault, place


class _Address:
    """Where a tensor lay. It keeps nothing alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._view, self._place = (tensor.storage_offset(), tensor.shape, tensor.stride()), place()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise DeviceFault(f"A replay uses memory that has been freed: {self._place}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class Graph:
    def __init__(self, device):
        self._device, self._operations = device, []
        self._pool = []  # what the capture allocated belongs to the graph

    def record(self, func, args, kwargs, given, results):
        known = {tensor.untyped_storage().data_ptr() for tensor in given}
        new = [t.untyped_storage().data_ptr() not in known for t in results]
        self._pool += [t.untyped_storage() for t, is_new in zip(results, new, strict=True) if is_new]
        self._pool += [tensor.untyped_storage() for tensor in tree_leaves(args) if _is_empty(tensor)]
        targets = [_Address(t) if is_new else None for t, is_new in zip(results, new, strict=True)]
        self._operations.append((func, tree_map_only(torch.Tensor, _Address, (args, kwargs)), targets))

    @torch.no_grad()
    def replay(self):
        with self._device.paused():
            for func, arguments, targets in self._operations:
                args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
                leaves = tree_leaves(func(*args, **kwargs))
                if func.namespace == "c10d":
                    dist.Work.unbox(leaves[-1]).wait()
                results = [each for each in leaves if isinstance(each, torch.Tensor) and each.numel()]
                for target, result in zip(targets, results, strict=True):
                    if target is not None:
                        target.tensor().copy_(result)


def _is_empty(value):
    return isinstance(value, torch.Tensor) and not value.numel()
