"""Which elements of a logical tensor a rank holds."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import (
    Box,
    boxes_of,
    is_dtensor,
    layout_of,
    local_tensor,
    sharded_dimension,
    view_in_order,
)

Run = tuple[int, int]  # the first index, and how many


class Region(NamedTuple):
    """Where a rank's local tensor lies in the logical one, and how much of it ZeRO leaves to the rank."""

    shape: tuple[int, ...]  # of the logical tensor
    runs: tuple[tuple[Run, ...], ...]  # for each dimension, the logical indices that the local tensor holds
    slice: str = ""  # "1 of 2" if no dimension is named. The slice then stands for the logical tensor.
    order: tuple[int, ...] = ()  # of the local tensor's dimensions in memory, where that matters
    span: range | None = None  # the elements that the rank has, counted in that order, or None for all

    @classmethod
    def whole(cls, shape: Sequence[int], slice: str = "") -> "Region":
        return cls(tuple(shape), tuple(((0, size),) for size in shape), slice)

    def cut(self, order: Sequence[int], start: int | None, numel: int) -> "Region":
        """What ZeRO leaves of it: `numel` elements from `start` in that memory order, or for None all."""
        return self._replace(order=tuple(order), span=None if start is None else range(start, start + numel))

    @property
    def numel(self) -> int:
        return math.prod(local_shape(self)) if self.span is None else len(self.span)

    def view(self, flat: Tensor) -> Tensor:
        """A vector of `numel` values, shaped as the rank's shard is."""
        return view_in_order(flat, local_shape(self), self.order) if self.span is None else flat

    def boxes(self, shard: Tensor, like: Tensor | None = None, start: int | None = None) -> list[Box]:
        """Views of `shard`, with logical offsets. It is the local tensor, or a flat run of one `like` it."""
        if self.span is not None:
            local = self._replace(span=None)
            like, start = local.view(torch.empty(local.numel, device="meta")), self.span.start
        local_boxes = boxes_of(shard.detach(), shard if like is None else like, start)
        return [placed for box in local_boxes for placed in self._placed(box)]

    def _placed(self, box: Box) -> Iterator[Box]:
        stretches = map(_stretches, self.runs, box.offsets, box.values.shape)
        for corner in itertools.product(*stretches):
            yield Box(tuple(offset for offset, _ in corner), box.values[tuple(taken for _, taken in corner)])


class PlainShard(NamedTuple):
    """What the other ranks must know of a tensor that `set_layout` declares sharded."""

    shape: tuple[int, ...]
    cuts: tuple[tuple[tuple[int, ...], int | None], ...]  # ranks and dimension, the outermost first


def plain_shards(tensors: Mapping[str, Tensor]) -> dict[str, PlainShard]:
    return {
        name: PlainShard(tuple(tensor.shape), tuple((cut.team.ranks, cut.dim) for cut in cuts))
        for name, tensor in tensors.items()
        if not is_dtensor(tensor) and (cuts := layout_of(tensor).cuts)
    }


def plain_region(name: str, rank: int, shards: Sequence[Mapping[str, PlainShard]]) -> Region:
    """The region of a sharded plain tensor, given the `plain_shards` of every rank."""

    def cuts_on(rank: int) -> list[tuple[tuple[int, ...], int | None]]:
        # Experts that have different names on different ranks are each a whole tensor.
        return [cut for cut in shards[rank][name].cuts if sum(name in shards[peer] for peer in cut[0]) > 1]

    def extent(rank: int, dim: int, level: int) -> int:
        """The length that a rank's cuts of `dim` divide, from `level` inwards."""
        teams = [team for team, cut_dim in cuts_on(rank) if cut_dim == dim]
        if level >= len(teams):
            return shards[rank][name].shape[dim]
        return sum(extent(peer, dim, level + 1) for peer in teams[level])

    local_shape, cuts = shards[rank][name].shape, cuts_on(rank)
    if any(dim is None or any(name not in shards[peer] for peer in team) for team, dim in cuts):
        return Region.whole(local_shape, ", ".join(f"{team.index(rank)} of {len(team)}" for team, _ in cuts))
    offsets = [
        sum(
            extent(peer, dim, level + 1)
            for level, team in enumerate(team for team, cut_dim in cuts if cut_dim == dim)
            for peer in team[: team.index(rank)]
        )
        for dim in range(len(local_shape))
    ]
    shape = tuple(extent(rank, dim, 0) for dim in range(len(local_shape)))
    return Region(shape, tuple((run,) for run in zip(offsets, local_shape, strict=True)))


def region_of(name: str, tensor: Tensor) -> Region:
    """The region of a DTensor, or of a plain tensor that is whole."""
    if not is_dtensor(tensor):
        return Region.whole(tensor.shape)
    region = placed_region(name, tensor.shape, tensor.device_mesh, tensor.placements)
    if local_shape(region) != tuple(local_tensor(tensor).shape):
        raise CheckpointError(
            f"The local shard of {name} is {tuple(local_tensor(tensor).shape)}, but its placements "
            f"{tensor.placements} imply {local_shape(region)}. Shard it as distribute_tensor does."
        )
    return region


def placed_region(name: str, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Region:
    held: dict[int, Tensor] = {}
    for axis, placement in enumerate(placements):
        if (dim := sharded_dimension(placement)) is not None:
            dim, stripes = dim % len(shape), getattr(placement, "split_factor", 1)
            indices = held.get(dim, torch.arange(shape[dim], device="cpu"))
            place = mesh.get_local_rank(axis), mesh.size(axis)
            held[dim] = torch.cat([_chunk(_chunk(indices, n, stripes), *place) for n in range(stripes)])
        elif not placement.is_replicate():
            raise CheckpointError(
                f"{name} is placed as {placement!r}. Redistribute it to Shard or Replicate."
            )
    runs = (_runs(held[dim]) if dim in held else ((0, size),) for dim, size in enumerate(shape))
    return Region(tuple(shape), tuple(runs))


def local_shape(region: Region) -> tuple[int, ...]:
    return tuple(sum(length for _, length in runs) for runs in region.runs)


def _chunk(indices: Tensor, number: int, count: int) -> Tensor:
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _runs(indices: Tensor) -> tuple[Run, ...]:
    breaks = ((indices.diff() != 1).nonzero().flatten() + 1).tolist()
    return tuple((int(run[0]), len(run)) for run in indices.tensor_split(breaks) if len(run))


def _stretches(runs: Sequence[Run], first: int, count: int) -> list[tuple[int, slice]]:
    """For `count` local indices from `first`: where each stretch begins logically, and which it takes."""
    stretches, position = [], 0
    for offset, length in runs:
        low, high = max(first, position), min(first + count, position + length)
        if low < high:
            stretches.append((offset + low - position, slice(low - first, high - first)))
        position += length
    return stretches
