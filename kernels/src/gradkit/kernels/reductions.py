"""Norms of many tensors, accumulated in fp64."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradkit.kernels.checks import FLOATS_AND_COMPLEX, tensor_list
from gradkit.kernels.elementwise import stored_parts
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.launches import in_memory_order, stages
from gradkit.kernels.power_sum import empty_power_sums, merge_power_sums
from gradkit.kernels.selection import backend_of


def sum_of_squares(tensors: Tensor | Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-d fp64 tensor.

    >>> sum_of_squares([torch.tensor([3.0]), torch.tensor([4.0], dtype=torch.bfloat16)])
    tensor(25., dtype=torch.float64)
    """
    scale, total = power_sums([tensor_list("tensors", tensors, FLOATS_AND_COMPLEX)], 2.0)[0]
    return total * scale * scale


def power_sums(groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
    """For each group of tensors on one device, the fp64 pair `(scale, total)` that its p-norm comes from.

    `merge_power_sums` combines pairs and `norm_from_power_sums` finishes them.
    """
    if not (p >= 0 or p == -math.inf):
        raise ArgumentError(f"The norm's order must be above 0, or 0, inf or -inf, not {p}.")
    groups = [tensor_list(f"groups[{i}]", group, FLOATS_AND_COMPLEX) for i, group in enumerate(groups)]
    devices = {tensor.device for group in groups for tensor in group} or {torch.device("cpu")}
    if len(devices) > 1:
        raise ArgumentError(f"The tensors are on {sorted(map(str, devices))}. Make one call a device.")
    (device,) = devices

    by_dtype: dict[torch.dtype, dict[int, list[Tensor]]] = {}
    layers = []
    for index, group in enumerate(groups):
        staged = []
        for tensor in filter(Tensor.numel, group):
            if p == 2:
                tensor = stored_parts(tensor)
            if not tensor.is_contiguous():
                (tensor,) = in_memory_order([tensor])
            if tensor.is_contiguous() and not tensor.is_complex():
                by_dtype.setdefault(tensor.dtype, {}).setdefault(index, []).append(tensor)
            else:
                staged += [backend_of(copy).power_sums([[copy]], p) for copy in _real_copies(tensor)]
        if staged:
            layers.append(([index], merge_power_sums(torch.stack(staged), p)))
    for members in by_dtype.values():
        launch = list(members.values())
        layers.append((list(members), backend_of(launch[0][0]).power_sums(launch, p)))
    return _merge_layers(layers, len(groups), p, device)


def _real_copies(tensor: Tensor) -> Iterator[Tensor]:
    for part in stages(tensor.detach()):
        yield (part.to(torch.complex128).abs() if part.is_complex() else part).contiguous()


def _merge_layers(
    layers: list[tuple[list[int], Tensor]], count: int, p: float, device: torch.device
) -> Tensor:
    """Merges results that each cover some of the groups."""
    if len(layers) == 1 and len(layers[0][0]) == count:
        return layers[0][1]
    rows: list[list[Tensor]] = [[] for _ in range(count)]
    for indices, sums in layers:
        for index, row in zip(indices, sums.unbind(), strict=True):
            rows[index].append(row)
    return merge_ragged_power_sums(rows, p, device)


def merge_ragged_power_sums(rows: Sequence[Sequence[Tensor]], p: float, device: torch.device) -> Tensor:
    """One power sum for each list of single power sums, of which there may be any number."""
    depth = max(map(len, rows), default=0)
    if depth == 0:
        return empty_power_sums((len(rows),), p, device)
    empty = empty_power_sums((), p, device)
    padded = [row[level] if level < len(row) else empty for level in range(depth) for row in rows]
    return merge_power_sums(torch.stack(padded).view(depth, len(rows), 2), p)
