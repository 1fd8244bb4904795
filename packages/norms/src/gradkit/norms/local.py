"""This rank's contribution to a set of norms, from one pass over its tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import Gradient, Participants, store_of, stores_of
from gradkit.kernels.internal import merge_ragged_power_sums


class _Class(NamedTuple):
    """Tensors that can be measured together, because they count alike."""

    groups: tuple[int, ...]
    share: float
    device: torch.device


def local_power_sums(
    groups: Sequence[Sequence[Gradient]], p: float, participants: Participants, device: torch.device
) -> Tensor:
    """A power sum for each group, weighted so that merging over all ranks counts each element once."""
    classes = _classify(groups, participants)
    rows: list[list[Tensor]] = [[] for _ in groups]
    for key, sums in _measure(classes, p):
        sums = weighted(sums, key.share).to(device)
        for group in key.groups:
            rows[group].append(sums)
    if len(rows) == 1 and len(rows[0]) == 1:
        return rows[0][0][None]
    return merge_ragged_power_sums(rows, p, device)


def weighted(sums: Tensor, share: float) -> Tensor:
    if share != 1:
        sums = sums.clone()
        sums[..., 1].mul_(share)
    return sums


def dense_values(tensor: Tensor) -> list[Tensor]:
    """Dense tensors that have the same norms as this one."""
    if tensor.layout is torch.strided:
        return [tensor]
    # Entries with one index are one element, and adding them in 16 bits would round.
    wide = tensor.detach().to_sparse_coo().to(torch.promote_types(tensor.dtype, torch.float32))
    values = wide.coalesce().values()
    return [values] if values.numel() == tensor.numel() else [values, values.new_zeros(1)]


def checked_order(norm_type: float | str) -> float:
    try:
        p = float(norm_type)
    except (TypeError, ValueError):
        p = math.nan
    if not (p >= 0 or p == -math.inf):
        raise ArgumentError(f"norm_type must be above 0, or 0, inf or -inf, not {norm_type!r}.")
    return p


def _classify(
    groups: Sequence[Sequence[Gradient]], participants: Participants
) -> dict[_Class, list[Gradient]]:
    classes: dict[_Class, list[Gradient]] = {}
    for indices, gradients in _by_membership(groups).items():
        shares = participants.shares(gradients)
        devices = [(g.owner if g.local is None else g.local).device for g in gradients]
        if len(shares) == 1 and devices.count(devices[0]) == len(devices):
            classes[_Class(indices, shares[gradients[0].layout], devices[0])] = list(gradients)
            continue
        alike = defaultdict(list)
        for gradient, device in zip(gradients, devices, strict=True):
            alike[shares[gradient.layout], device].append(gradient)
        classes |= {_Class(indices, *key): members for key, members in alike.items()}
    return classes


def _by_membership(groups: Sequence[Sequence[Gradient]]) -> Mapping[tuple[int, ...], Sequence[Gradient]]:
    """Each gradient once, under the indices of all the groups that it is in."""
    if len(groups) == 1:
        return {(0,): groups[0]}
    memberships: dict[int, tuple[Gradient, list[int]]] = {}
    for index, group in enumerate(groups):
        for gradient in group:
            memberships.setdefault(id(gradient), (gradient, []))[1].append(index)
    members = defaultdict(list)
    for gradient, indices in memberships.values():
        members[tuple(indices)].append(gradient)
    return members


def _measure(classes: dict[_Class, list[Gradient]], p: float) -> Iterator[tuple[_Class, Tensor]]:
    by_device: dict[torch.device, dict[_Class, list[Tensor]]] = {}
    for key, gradients in classes.items():
        if p == 2:
            squares, gradients = _take_kept_squares(gradients)
            if squares:
                total = torch.stack(squares).sum()
                yield key, torch.stack([torch.ones_like(total), total])
        tensors = [gradient.local for gradient in gradients if gradient.local is not None]
        if {tensor.layout for tensor in tensors} != {torch.strided}:
            tensors = [dense for tensor in tensors for dense in dense_values(tensor)]
        if tensors:
            by_device.setdefault(key.device, {})[key] = tensors
    for members in by_device.values():
        yield from zip(members, kernels.power_sums(list(members.values()), p).unbind(), strict=True)


def _take_kept_squares(gradients: list[Gradient]) -> tuple[list[Tensor], list[Gradient]]:
    """The sums of squares that reductions left behind, and the gradients that must still be read."""
    squares: list[Tensor] = []
    covered: set[int] = set()
    for store in stores_of([gradient.owner for gradient in gradients]):
        for kept in store.kept_squares([g for g in gradients if store_of(g.owner) is store]):
            squares.append(kept.squares)
            covered.update(map(id, kept.gradients))
    return squares, [g for g in gradients if id(g) not in covered] if covered else gradients
