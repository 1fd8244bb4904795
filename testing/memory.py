"""How much memory this process's tensors take."""

import gc

import torch


def live_bytes():
    """The bytes under all dense tensors that Python can reach, with overlapping storages counted once."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.layout is torch.strided and not t.is_meta]
    total = reach = 0
    for start, nbytes in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total, reach = total + max(0, start + nbytes - max(start, reach)), max(reach, start + nbytes)
    return total
