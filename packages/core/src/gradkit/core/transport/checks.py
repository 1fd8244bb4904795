"""Arguments are checked before a job starts, since a job that fails leaves the ranks out of step."""

from itertools import pairwise

import torch
from torch import Tensor

from gradkit.core.ranks.agreement import fingerprint, gather_integers
from gradkit.core.ranks.team import Team
from gradkit.core.transport.message import Bounds, Residuals
from gradkit.core.transport.wires import identity_of
from gradkit.core.transport.wires.protocol import Wire
from gradkit.kernels.internal import (
    FLOATS,
    ArgumentError,
    DtypeError,
    check_dense,
    check_mode,
    holds_own_elements,
    is_fake,
)


def check_ranks_agree(team: Team, wire: Wire, algorithm: str | None, nodes: list[list[int]] | None) -> None:
    """Messages of different lengths would hang, or make gloo abort the process."""
    settings = {"wire": identity_of(wire), "algorithm": algorithm, "hosts": nodes}
    everyone = gather_integers(team, [fingerprint(value) for value in settings.values()])
    for name, seen in zip(settings, zip(*everyone, strict=True), strict=True):
        other = next((rank for rank, value in zip(team.ranks, seen, strict=True) if value != seen[0]), None)
        if other is not None:
            raise ArgumentError(
                f"Ranks {team.ranks[0]} and {other} differ in `{name}`. Give all ranks the same."
            )


def check_vector(tensor: Tensor, device: torch.device, travels: bool) -> None:
    if not (
        isinstance(tensor, Tensor) and holds_own_elements(type(tensor)) and tensor.layout is torch.strided
    ):
        kind = tensor.layout if type(tensor) is Tensor else type(tensor).__name__
        raise DtypeError(f"The transport takes plain, dense tensors, not {kind}.")
    if tensor.dim() != 1 or (len(tensor) and tensor.stride(0) != 1) or tensor.device != device:
        raise ArgumentError(
            f"The transport takes contiguous vectors on {device}, not shape {tuple(tensor.shape)} "
            f"with strides {tensor.stride()} on {tensor.device}."
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError("The transport cannot send a lazy conjugate or negation. Clone it first.")
    check_dense("The tensor", tensor)
    check_mode(tensor)
    if travels and is_fake(tensor):
        raise ArgumentError("A fake tensor has no values to send. To count costs, use the meta device.")


def check_reducible(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype not in FLOATS:
        raise DtypeError(f"The transport reduces real floating-point tensors, not {tensor.dtype}.")
    if torch.promote_types(tensor.dtype, dtype) != dtype:
        raise DtypeError(
            f"This transport is for {dtype}, and would round {tensor.dtype}. Create one with that dtype."
        )


def check_residuals(residuals: Residuals | None) -> None:
    if residuals is not None and not isinstance(residuals, Residuals):
        raise ArgumentError(f"residuals must be a Residuals() or None, not {type(residuals).__name__}.")


def check_bounds(bounds: Bounds, length: int, ranks: int) -> None:
    rising = isinstance(bounds, range) or all(
        isinstance(stop, int) and start <= stop for start, stop in pairwise(bounds)
    )
    if len(bounds) != ranks + 1 or bounds[0] != 0 or bounds[-1] != length or not rising:
        raise ArgumentError(
            f"{length} elements do not make {ranks} such rows. Pad them, or pass {ranks + 1} integer bounds "
            f"that rise from 0 to {length}."
        )
