"""From lists of tensors or parameters to their global norms, in one collective."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, NonFiniteNormError
from gradkit.core.internal import (
    MeshLike,
    Participants,
    Pipeline,
    PlainGradients,
    Team,
    V,
    Values,
    check_each,
    check_floating,
    column_of,
    gather_values,
    layouts_of,
    merge_objects,
    stores_of,
    sum_copies,
)
from gradkit.norms.local import check_measurable, checked_order, local_power_sums

TOTAL = "total"
DOUBLE = (torch.float64, torch.complex128)


class Sums(NamedTuple):
    """The power sums of some norms of one order."""

    values: Tensor
    p: float

    def norms(self) -> Tensor:
        return kernels.norm_from_power_sums(self.values, self.p)


@dataclass(frozen=True)
class Measurement(Generic[V]):
    """Global norms by name, and the local gradients that they were taken of."""

    exact: dict[str, Tensor]  # fp64
    dtype: torch.dtype  # what callers are given
    gradients: dict[str, Sequence[V]]

    def norms(self) -> dict[str, Tensor]:
        return {name: norm.to(self.dtype) for name, norm in self.exact.items()}


def measure(
    groups: Mapping[str, Sequence[Tensor]],
    find: Callable[[Sequence[Tensor]], Sequence[V]],
    norm_type: float | str,
    names: Iterable[str] | None,
    mesh: MeshLike | None,
    pipeline: Pipeline | None,
    error_if_nonfinite: bool = False,
) -> Measurement[V]:
    """The norm of each group, where `find` gives what to measure for each of its distinct tensors."""
    p = checked_order(norm_type)
    # Bad arguments raise before `find`, which may finish a reduction.
    participants = None if mesh is None else Participants.find((), mesh, pipeline)
    if names is not None:
        names = listed_names(names)
        check_declared(groups, names)
    owners = _owners(groups)
    found = find(owners)
    double = not check_floating(found).isdisjoint(DOUBLE)
    layouts = layouts_of(found)
    participants = participants or Participants.find(layouts, mesh, pipeline)
    participants.shares(found)
    names = agreed_names(groups, names, participants)

    summed: Sequence[V] = found
    if any(layout.partial for layout in layouts):
        summed = sum_copies(found, find_missing=p == -math.inf)  # no other norm tells zeros from nothing
    order, by_name = sending_order(names), _by_name(groups, summed)
    device = _device(found) or participants.home()
    stores = [] if isinstance(found, PlainGradients) else stores_of(owners)
    try:
        local = local_power_sums([by_name.get(name, []) for name in order], p, participants, device, stores)
    except ArgumentError:
        check_each(found, check_measurable)
        raise
    sums, dtype = merge_with_dtype(Sums(local, p), participants, double)
    exact = dict(zip(order, sums.norms().unbind(), strict=True))
    originals = by_name if summed is found else _by_name(groups, found)
    measured = Measurement({name: exact[name] for name in names}, dtype, originals)
    if error_if_nonfinite:
        _check_finite(measured.norms(), p)
    return measured


def _check_finite(norms: dict[str, Tensor], p: float) -> None:
    if names := [name for name, norm in norms.items() if not norm.isfinite()]:
        subject = "total norm" if names == [TOTAL] else f"norm of {names}"
        # Training scripts match these messages. The first sentence is torch's, word for word.
        raise NonFiniteNormError(
            f"The total norm of order {p} for gradients from `parameters` is non-finite, so it cannot be "
            f"clipped. The {subject} is non-finite. Skip this step, or pass error_if_nonfinite=False to go "
            "on regardless."
        )


def _owners(groups: Mapping[str, Sequence[Tensor]]) -> Sequence[Tensor]:
    """Each tensor once. Partial ones are summed by position, so the order of the groups must not matter."""
    if len(groups) == 1:
        return next(iter(groups.values()))
    return list({id(tensor): tensor for name in sending_order(groups) for tensor in groups[name]}.values())


def _by_name(groups: Mapping[str, Sequence[Tensor]], gradients: Sequence[V]) -> dict[str, Sequence[V]]:
    if len(groups) == 1:
        return dict.fromkeys(groups, gradients)
    by_owner = {id(gradient.owner): gradient for gradient in gradients}
    return {name: [by_owner[id(tensor)] for tensor in group] for name, group in groups.items()}


def _device(gradients: Sequence[Values]) -> torch.device | None:
    if column := column_of(gradients):
        return column.devices[0]
    first_owner = gradients[0].owner.device if gradients else None
    return next((gradient.local.device for gradient in gradients if gradient.local is not None), first_owner)


def merge_across_ranks(
    local: Sequence[Sums],
    participants: Participants,
    extras: Sequence[Tensor] = (),
    gather: Callable[[Team, Tensor], Tensor] = gather_values,
) -> tuple[list[Sums], list[list[Tensor]]]:
    """The global sums, from one collective for each team of the participants.

    `extras` are fp64 vectors that travel along. For each, it returns every team's values, a row a rank. They
    go with every team, since a pipeline stage that holds nothing knows only the last.
    """
    merged, gathered = list(local), [list[Tensor]() for _ in extras]
    for team in participants.teams:
        sent = [*(sums.values.flatten() for sums in merged), *extras]
        arrived = gather(team, torch.cat(sent) if len(sent) > 1 else sent[0])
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
    """The names of all ranks. Those that are `declared`, and already checked, save the exchange."""
    if declared is not None:
        return list(declared)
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


def sending_order(names: Iterable[str]) -> list[str]:
    """The order in which norms travel, whatever order each rank declared them in."""
    return sorted(names, key=repr)
