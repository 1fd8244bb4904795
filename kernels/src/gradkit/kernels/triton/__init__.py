"""The kernels in Triton, for GPUs.

A program handles one *tile* of one tensor, which it finds in a table of addresses (`tables.py`), so one
launch serves any number of tensors. Kernels are compiled for dtypes and modes alone (`launch.py`). Each tile
picks its own path: 128-bit accesses if it is whole and aligned, and masked ones otherwise (`tiles.py`).
"""

import torch

from gradkit.kernels.triton import adamw, elementwise, norms, rows
from gradkit.kernels.triton.launch import INTERPRETED

__all__ = ["TritonBackend"]


class TritonBackend:
    """Launches on the current stream of the tensors' device, and never waits for it."""

    name = "triton"
    uses_only_addresses = True  # so a prepared call may pass tensors that are empty, or dense in any order

    accumulate = staticmethod(elementwise.accumulate)
    add_cast = staticmethod(elementwise.add_cast)
    scale = staticmethod(elementwise.scale)
    power_sums = staticmethod(norms.power_sums)
    sum_rows = staticmethod(rows.sum_rows)
    pack_int8 = staticmethod(rows.pack_int8)
    sum_int8 = staticmethod(rows.sum_rows)
    adamw = staticmethod(adamw.adamw)

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" or (INTERPRETED and device.type == "cpu")
