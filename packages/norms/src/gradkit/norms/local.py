"""This rank's contribution to a set of norms, from one pass over its tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import GradientStore, KeptSquares, Participants, Values, column_of
from gradkit.kernels.internal import FLOATS_AND_COMPLEX, merge_ragged_power_sums, tensor_list


class _Batch(NamedTuple):
    """Tensors that can be measured together, because they count alike."""

    groups: tuple[int, ...]
    share: float
    device: torch.device


def local_power_sums(
    groups: Sequence[Sequence[Values]],
    p: float,
    participants: Participants,
    device: torch.device,
    stores: Sequence[GradientStore],
) -> Tensor:
    """A power sum for each group, weighted so that merging over all ranks counts each element once."""
    batches: dict[_Batch, Sequence[Values]] = {}
    for indices, values in _by_membership(groups).items():
        for store in stores:
            values = store.by_bucket(values, p)
        batches |= {_Batch(indices, *key): alike for key, alike in _alike(values, participants).items()}
    rows: list[list[Tensor]] = [[] for _ in groups]
    for key, sums in _measure(batches, p):
        sums = weighted(sums, key.share)
        sums = sums if key.device == device else sums.to(device)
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


def check_measurable(tensor: Tensor) -> None:
    tensor_list("values", dense_values(tensor), FLOATS_AND_COMPLEX)


def checked_order(norm_type: float | str) -> float:
    try:
        p = float(norm_type)
    except (TypeError, ValueError):
        p = math.nan
    if not (p >= 0 or p == -math.inf):
        raise ArgumentError(f"norm_type must be above 0, or 0, inf or -inf, not {norm_type!r}.")
    return p


def _alike(
    values: Sequence[Values], participants: Participants
) -> Mapping[tuple[float, torch.device], Sequence[Values]]:
    """The values by their share and device."""
    shares, column = participants.shares(values), column_of(values)
    devices = column.devices if column else [(v.owner if v.local is None else v.local).device for v in values]
    if len(shares) == 1 and devices.count(devices[0]) == len(devices):
        return {(next(iter(shares.values())), devices[0]): values}
    alike = defaultdict(list)
    for each, device in zip(values, devices, strict=True):
        alike[shares[each.layout], device].append(each)
    return alike


def _by_membership(groups: Sequence[Sequence[Values]]) -> Mapping[tuple[int, ...], Sequence[Values]]:
    """Each gradient once, under the indices of all the groups that it is in."""
    if len(groups) == 1:
        return {(0,): groups[0]}
    memberships: dict[int, tuple[Values, list[int]]] = {}
    for index, group in enumerate(groups):
        for gradient in group:
            memberships.setdefault(id(gradient), (gradient, []))[1].append(index)
    members = defaultdict(list)
    for gradient, indices in memberships.values():
        members[tuple(indices)].append(gradient)
    return members


def _measure(batches: Mapping[_Batch, Sequence[Values]], p: float) -> Iterator[tuple[_Batch, Tensor]]:
    by_device: dict[torch.device, dict[_Batch, list[Tensor]]] = {}
    for key, values in batches.items():
        tensors: list[Tensor] | None = column_of(values)
        if tensors is None:
            if squares := [v.local for v in values if type(v) is KeptSquares and v.local is not None]:
                total = torch.stack(squares).sum()
                yield key, torch.stack([torch.ones_like(total), total])
            tensors = [v.local for v in values if type(v) is not KeptSquares and v.local is not None]
            if {tensor.layout for tensor in tensors} != {torch.strided}:
                tensors = [dense for tensor in tensors for dense in dense_values(tensor)]
        if tensors:
            by_device.setdefault(key.device, {})[key] = tensors
    for members in by_device.values():
        yield from zip(members, kernels.power_sums(list(members.values()), p).unbind(), strict=True)
