"""Gathers each kernel's reference."""

from gradkit.kernels.adamw.reference import AdamWReference
from gradkit.kernels.elementwise.reference import ElementwiseReference
from gradkit.kernels.masters.reference import MastersReference
from gradkit.kernels.muon.reference import MuonReference
from gradkit.kernels.norms.reference import NormsReference
from gradkit.kernels.rows.reference import RowsReference


class ReferenceBackend(
    AdamWReference, ElementwiseReference, MastersReference, MuonReference, NormsReference, RowsReference
):
    """All of `Backend` in plain torch, on slices so small that no temporary is the size of a gradient."""

    name = "reference"
