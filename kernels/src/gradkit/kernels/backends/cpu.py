"""Gathers each kernel's CPU form."""

import torch

from gradkit.kernels.cpu import streams
from gradkit.kernels.ops.elementwise import cpu as elementwise
from gradkit.kernels.ops.masters import cpu as masters
from gradkit.kernels.ops.muon import cpu as muon
from gradkit.kernels.ops.norms import cpu as norms
from gradkit.kernels.ops.rows import cpu as rows
from gradkit.kernels.ops.update import cpu as update
from gradkit.kernels.ops.update.adamw import TracedAdamW


class CpuBackend(TracedAdamW):
    """Numba loops over the tensors' own memory."""

    name = "cpu"
    uses_only_addresses = True  # so a prepared call may pass tensors that are empty, or dense in any order

    accumulate = staticmethod(elementwise.accumulate)
    bind_accumulate = staticmethod(elementwise.bind_accumulate)
    add_cast = staticmethod(elementwise.add_cast)
    scale = staticmethod(elementwise.scale)
    pack_with_squares = staticmethod(elementwise.pack_with_squares)
    copy_past_cache = staticmethod(elementwise.copy_past_cache)
    power_sums = staticmethod(norms.power_sums)
    sum_rows = staticmethod(rows.sum_rows)
    pack_int8 = staticmethod(rows.pack_int8)
    sum_int8 = staticmethod(rows.sum_int8)
    traced_update = staticmethod(update.traced_update)
    join_master = staticmethod(masters.join_master)
    split_master = staticmethod(masters.split_master)
    push_momenta = staticmethod(muon.push_momenta)
    ways_to_move = staticmethod(streams.ways_to_move)  # for benchmarks

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"
