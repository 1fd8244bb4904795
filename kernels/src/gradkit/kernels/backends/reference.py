"""Gathers each kernel's reference."""

from gradkit.kernels.ops.elementwise.reference import ElementwiseReference
from gradkit.kernels.ops.masters.reference import MastersReference
from gradkit.kernels.ops.muon.reference import MuonReference
from gradkit.kernels.ops.norms.reference import NormsReference
from gradkit.kernels.ops.rows.reference import RowsReference
from gradkit.kernels.ops.update.adamw import TracedAdamW
from gradkit.kernels.ops.update.reference import UpdateReference


class ReferenceBackend(
    ElementwiseReference,
    MastersReference,
    MuonReference,
    NormsReference,
    RowsReference,
    UpdateReference,
    TracedAdamW,
):
    """All of `Backend` in plain torch, on slices so small that no temporary is the size of a gradient."""

    name = "reference"
