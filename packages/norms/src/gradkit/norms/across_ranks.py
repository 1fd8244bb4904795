"""Merging every rank's contribution, in one collective."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import Participants, gather_values, merge_objects

DOUBLE = (torch.float64, torch.complex128)


class Sums(NamedTuple):
    """The power sums of some norms of one order."""

    values: Tensor
    p: float

    def norms(self) -> Tensor:
        return kernels.norm_from_power_sums(self.values, self.p)


def merge_across_ranks(
    local: Sequence[Sums], participants: Participants, extras: Sequence[Tensor] = ()
) -> tuple[list[Sums], list[list[Tensor]]]:
    """The global sums, from one collective for each team of the participants.

    `extras` are fp64 vectors that travel along. For each, it returns every team's values, a row a rank. They
    go with every team, since a pipeline stage that holds nothing knows only the last.
    """
    merged, gathered = list(local), [list[Tensor]() for _ in extras]
    for team in participants.teams:
        sent = [*(sums.values.flatten() for sums in merged), *extras]
        arrived = gather_values(team, torch.cat(sent) if len(sent) > 1 else sent[0])
        columns = arrived.split(list(map(len, sent)), dim=1)
        for by_team, rows in zip(gathered, columns[len(merged) :], strict=True):
            by_team.append(rows)
        merged = [
            Sums(kernels.merge_power_sums(rows.unflatten(1, values.shape), p), p)
            for (values, p), rows in zip(merged, columns, strict=False)
        ]
    return merged, gathered


def merge_with_dtype(local: Sums, participants: Participants, double: bool) -> tuple[Sums, torch.dtype]:
    """The global sums, and the dtype of their norms: fp64 if this rank's input is (`double`), else fp32.

    On the CPU, where reading costs no wait, another rank's fp64 input counts too.
    """
    if participants.teams and len(local.values):
        flag = Sums(local.values.new_full((1, 2), float(double)), math.inf)  # merges to the largest
        (local, flag), _ = merge_across_ranks([local, flag], participants)
        if flag.values.is_cpu and type(flag.values) is Tensor:
            double = bool(flag.values.tolist()[0][0])
    return local, torch.float64 if double else torch.float32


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
        names = merge_objects(team, names, _union)
    return names


def _union(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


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
