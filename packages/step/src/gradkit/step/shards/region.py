"""Which elements of a logical tensor a rank holds."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import (
    Box,
    as_mesh,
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

    def boxes(self, shard: Tensor) -> list[Box]:
        """Views of the rank's shard, with their offsets in the logical tensor."""
        like, start = shard, None
        if self.span is not None:
            local = self._replace(span=None)
            like, start = local.view(torch.empty(local.numel, device="meta")), self.span.start
        return [placed for box in boxes_of(shard.detach(), like, start) for placed in self._placed(box)]

    def _placed(self, box: Box) -> Iterator[Box]:
        stretches = map(_stretches, self.runs, box.offsets, box.values.shape)
        for corner in itertools.product(*stretches):
            yield Box(tuple(offset for offset, _ in corner), box.values[tuple(taken for _, taken in corner)])


class Sharding(NamedTuple):
    """How a tensor is cut. From those of all ranks, `regions_of` works out the region of any."""

    shape: tuple[int, ...]  # a DTensor's logical one, or a plain tensor's own
    teams: tuple[Sequence[int], ...]  # the ranks along each cut, the outermost first
    cuts: tuple[Any, ...]  # for each, a DTensor's placement, or a plain tensor's dimension if it is named

    @classmethod
    def of(cls, tensor: Tensor) -> "Sharding":
        if is_dtensor(tensor):
            mesh = as_mesh(tensor.device_mesh)
            teams = tuple(mesh.team(axis).ranks for axis in mesh.axis_names)
            return cls(tuple(tensor.shape), teams, tuple(tensor.placements))
        cuts = layout_of(tensor).cuts
        return cls(tuple(tensor.shape), tuple(cut.team.ranks for cut in cuts), tuple(cut.dim for cut in cuts))

    def only(self, chosen: Sequence[bool]) -> "Sharding":
        """Without the other cuts."""
        teams, cuts = itertools.compress(self.teams, chosen), itertools.compress(self.cuts, chosen)
        return Sharding(self.shape, tuple(teams), tuple(cuts))


def regions_of(name: str, ranks: Iterable[int], sharding_on: Callable[[int], Sharding]) -> list[Region]:
    """The region of each of these ranks. A plain tensor's cuts must all name their dimensions."""

    def teams_along(rank: int, dim: int) -> list[Sequence[int]]:
        _, teams, cuts = sharding_on(rank)
        return [team for team, cut in zip(teams, cuts, strict=True) if cut == dim]

    @functools.cache
    def bounds(team: Sequence[int], dim: int, level: int) -> list[int]:
        """Plain slices may have any lengths, so each begins where those before it end."""
        return list(itertools.accumulate((extent(peer, dim, level + 1) for peer in team), initial=0))

    def extent(rank: int, dim: int, level: int) -> int:
        """The length that a rank's cuts of `dim` divide, from `level` inwards."""
        inner = teams_along(rank, dim)[level:]
        return bounds(inner[0], dim, level)[-1] if inner else sharding_on(rank).shape[dim]

    def offset(rank: int, dim: int) -> int:
        levels = enumerate(teams_along(rank, dim))
        return sum(bounds(team, dim, level)[team.index(rank)] for level, team in levels)

    def region(rank: int) -> Region:
        shape, teams, cuts = sharding_on(rank)
        if not all(isinstance(cut, int) for cut in cuts):
            return _region_at(name, shape, [(team.index(rank), len(team)) for team in teams], cuts)
        runs = tuple(((offset(rank, dim), length),) for dim, length in enumerate(shape))
        return Region(tuple(extent(rank, dim, 0) for dim in range(len(shape))), runs)

    return [region(rank) for rank in ranks]


def plain_shards(tensors: Mapping[str, Tensor]) -> dict[str, Sharding]:
    """What the other ranks must know of the tensors that `set_layout` declares sharded."""
    plain = {name: tensor for name, tensor in tensors.items() if not is_dtensor(tensor)}
    return {name: Sharding.of(tensor) for name, tensor in plain.items() if layout_of(tensor).cuts}


def plain_region(name: str, rank: int, shards: Sequence[Mapping[str, Sharding]]) -> Region:
    """The region of a sharded plain tensor, given the `plain_shards` of every rank."""

    @functools.cache
    def sharding_on(rank: int) -> Sharding:
        # Experts that have different names on different ranks are each a whole tensor.
        own = shards[rank][name]
        return own.only([sum(name in shards[peer] for peer in team) > 1 for team in own.teams])

    shape, teams, dims = sharding_on(rank)
    if None in dims or any(name not in shards[peer] for team in teams for peer in team):
        return Region.whole(shape, ", ".join(f"{team.index(rank)} of {len(team)}" for team in teams))
    return regions_of(name, [rank], sharding_on)[0]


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
    """This rank's region of a DTensor that need not exist yet."""
    places = [(mesh.get_local_rank(axis), mesh.size(axis)) for axis in range(mesh.ndim)]
    return _region_at(name, shape, places, placements)


def local_shape(region: Region) -> tuple[int, ...]:
    return tuple(sum(length for _, length in runs) for runs in region.runs)


def _region_at(
    name: str, shape: Sequence[int], places: Sequence[tuple[int, int]], placements: Sequence[Any]
) -> Region:
    """`places` has a rank's index along each axis of the mesh, and the size of that axis."""
    held: dict[int, Tensor] = {}
    for place, placement in zip(places, placements, strict=True):
        if (dim := sharded_dimension(placement)) is not None:
            dim, stripes = dim % len(shape), getattr(placement, "split_factor", 1)
            indices = held.get(dim, torch.arange(shape[dim], device="cpu"))
            held[dim] = torch.cat([_chunk(_chunk(indices, n, stripes), *place) for n in range(stripes)])
        elif not placement.is_replicate():
            raise CheckpointError(
                f"{name} is placed as {placement!r}. Redistribute it to Shard or Replicate."
            )
    runs = (_runs(held[dim]) if dim in held else ((0, size),) for dim, size in enumerate(shape))
    return Region(tuple(shape), tuple(runs))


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
