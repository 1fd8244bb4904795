"""Merging every rank's contribution, in one collective."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import Participants, gather_objects, gather_values

DOUBLE = (torch.float64, torch.complex128)


class Sums(NamedTuple):
    """The power sums of some norms of one order."""

    values: Tensor
    p: float

    def norms(self) -> Tensor:
        return kernels.norm_from_power_sums(self.values, self.p)


def merge_with_dtype(local: Sums, participants: Participants, double: bool) -> tuple[Sums, torch.dtype]:
    """The global sums, and the dtype of their norms: fp64 if this rank's input is (`double`), else fp32.

    On the CPU, where reading costs no wait, another rank's fp64 input counts too.
    """
    values = local.values
    for team in participants.teams if len(values) else ():
        rows = gather_values(team, pad(values, (0, 1), value=float(double)))
        values = kernels.merge_power_sums(rows[..., :2], local.p)
        if rows.is_cpu and type(rows) is Tensor:
            double = any(rows[:, 0, 2].tolist())
    return Sums(values, local.p), torch.float64 if double else torch.float32


def agreed_names(
    present: Iterable[str], declared: Iterable[str] | None, participants: Participants
) -> list[str]:
    """The names of all ranks. Declaring them saves the exchange that finds them out."""
    if declared is not None:
        names = listed_names(declared)
        check_declared(present, names)
        return names
    names = list(present)
    for team in participants.teams:
        names = list(dict.fromkeys(name for theirs in gather_objects(team, names) for name in theirs))
    return names


def listed_names(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise ArgumentError(f"`names` takes several names. Pass [{names!r}].")
    return [name for name in dict.fromkeys(names) if name is not None]


def check_declared(present: Iterable[str], declared: Iterable[str]) -> None:
    if unknown := set(present).difference(declared):
        raise ArgumentError(f"{sorted(unknown, key=str)} is not among `names`. Add it there, on every rank.")


def wire_order(names: Iterable[str]) -> list[str]:
    """The order in which norms travel, whatever order each rank declared them in."""
    return sorted(names, key=repr)
