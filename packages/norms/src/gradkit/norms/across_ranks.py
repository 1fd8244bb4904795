"""Merging every rank's contribution, in one collective."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit import kernels
from gradkit.core.agreement import gather_objects, gather_values
from gradkit.core.participants import Participants
from gradkit.kernels.errors import ArgumentError

DOUBLE = (torch.float64, torch.complex128)


class Sums(NamedTuple):
    """The power sums of some norms of one order."""

    values: Tensor
    p: float

    def norms(self) -> Tensor:
        return kernels.norm_from_power_sums(self.values, self.p)


def merge_across_ranks(
    parts: Sequence[Sums], participants: Participants, riders: Tensor | None = None
) -> tuple[list[Sums], Tensor | None]:
    """The global sums. `riders` are fp64 values that travel along, and come back with one row a rank.

    Where there are several teams, the riders' rows are those of the first.
    """
    merged, rider_rows = list(parts), None if riders is None else riders[None]
    for level, team in enumerate(participants.teams):
        sent = [part.values.flatten() for part in merged] + ([] if level or riders is None else [riders])
        columns = gather_values(team, torch.cat(sent)).split([len(each) for each in sent], dim=1)
        merged = [
            Sums(kernels.merge_power_sums(rows.unflatten(1, part.values.shape), part.p), part.p)
            for part, rows in zip(merged, columns, strict=False)
        ]
        if len(columns) > len(merged):
            rider_rows = columns[-1]
    return merged, rider_rows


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
