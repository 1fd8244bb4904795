"""Gathers each kernel's Triton form."""

import torch

from gradkit.kernels.ops.adamw import triton as adamw
from gradkit.kernels.ops.elementwise import triton as elementwise
from gradkit.kernels.ops.masters import triton as masters
from gradkit.kernels.ops.muon import triton as muon
from gradkit.kernels.ops.norms import triton as norms
from gradkit.kernels.ops.rows import triton as rows
from gradkit.kernels.triton.launch import INTERPRETED
from gradkit.kernels.triton.toolchain import why_it_cannot_build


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
    lean_adamw = adamw = staticmethod(adamw.adamw)
    join_master = staticmethod(masters.join_master)
    split_master = staticmethod(masters.split_master)
    push_momenta = staticmethod(muon.push_momenta)
    descend = staticmethod(muon.descend)

    def why_it_cannot_build(self, device: torch.device) -> str | None:
        return why_it_cannot_build(device)

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" or (INTERPRETED and device.type == "cpu")
