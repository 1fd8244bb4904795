"""From lists of tensors or parameters to their global norms."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from gradkit.core import ArgumentError, NonFiniteNormError
from gradkit.core.internal import (
    MeshLike,
    Participants,
    Pipeline,
    PlainGradients,
    V,
    Values,
    check_each,
    check_floating,
    column_of,
    layouts_of,
    stores_of,
    sum_copies,
)
from gradkit.norms.across_ranks import (
    DOUBLE,
    Sums,
    agreed_names,
    check_declared,
    listed_names,
    merge_with_dtype,
    wire_order,
)
from gradkit.norms.local import check_measurable, checked_order, local_power_sums

TOTAL = "total"


@dataclass(frozen=True)
class Measurement(Generic[V]):
    """Global norms by name, and the local gradients that they were taken of."""

    exact: dict[str, Tensor]  # fp64
    dtype: torch.dtype  # what callers are given
    gradients: dict[str, Sequence[V]]
    p: float

    def norms(self) -> dict[str, Tensor]:
        return {name: norm.to(self.dtype) for name, norm in self.exact.items()}

    def check_finite(self) -> None:
        if names := [name for name, norm in self.norms().items() if not norm.isfinite()]:
            subject = "total norm" if names == [TOTAL] else f"norm of {names}"
            # Training scripts match these messages. The first sentence is torch's, word for word.
            raise NonFiniteNormError(
                f"The total norm of order {self.p} for gradients from `parameters` is non-finite, so it "
                "cannot be clipped. "
                f"The {subject} is non-finite. Skip this step, or pass "
                "error_if_nonfinite=False to go on regardless."
            )


def measure(
    groups: Mapping[str, Sequence[Tensor]],
    find: Callable[[Sequence[Tensor]], Sequence[V]],
    norm_type: float | str,
    names: Iterable[str] | None,
    mesh: MeshLike | None,
    pipeline: Pipeline | None,
) -> Measurement[V]:
    """The norm of each group, where `find` gives what to measure for each of its distinct tensors."""
    p = checked_order(norm_type)
    # Bad arguments raise before `find`, which may finish a reduction.
    participants = None if mesh is None else Participants.find((), mesh, pipeline)
    if names is not None:
        check_declared(groups, names := listed_names(names))
    found = find(owners := _owners(groups))
    double = not check_floating(found).isdisjoint(DOUBLE)
    layouts = layouts_of(found)
    participants = participants or Participants.find(layouts, mesh, pipeline)
    participants.shares(found)
    names = agreed_names(groups, names, participants)

    summed: Sequence[V] = found
    if any(layout.partial for layout in layouts):
        summed = sum_copies(found, find_missing=p == -math.inf)  # no other norm tells zeros from nothing
    order, by_name = wire_order(names), _by_name(groups, summed)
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
    return Measurement({name: exact[name] for name in names}, dtype, originals, p)


def _owners(groups: Mapping[str, Sequence[Tensor]]) -> Sequence[Tensor]:
    """Each tensor once. Partial ones are summed by position, so the order of the groups must not matter."""
    if len(groups) == 1:
        return next(iter(groups.values()))
    return list({id(tensor): tensor for name in wire_order(groups) for tensor in groups[name]}.values())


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
