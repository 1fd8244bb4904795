"""What this process holds in memory."""

import atexit
import gc

import torch

atexit.register(gc.unfreeze)  # or Triton reports leaks


def freeze_heap() -> None:
    """Hides all that lives now from later collections and searches, which torch's objects make slow."""
    gc.collect()
    gc.freeze()


def live_bytes(without: torch.dtype | None = None) -> int:
    """The bytes under all dense tensors since `freeze_heap`, with overlapping storages counted once."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    tensors = [tensor for tensor in tensors if tensor.dtype != without]
    storages = [t.untyped_storage() for t in tensors if t.layout is torch.strided and not t.is_meta]
    total = reach = 0
    for start, nbytes in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total, reach = total + max(0, start + nbytes - max(start, reach)), max(reach, start + nbytes)
    return total
