"""How a parameter is sharded, in terms that are the same on most ranks, and what region that gives each.

Regions differ from rank to rank, so a list of them would grow with ranks times parameters.
"""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from gradkit.core.internal import Team, as_mesh, is_dtensor, layout_of
from gradkit.step.shards.region import Region, placed_region


class Axis(NamedTuple):
    """Ranks that share something out, and one rank's place among them."""

    ranks: Sequence[int]
    place: int


class Axes:
    """Numbers this rank's axes as they come up, so that ranks on parallel ones give the same numbers."""

    def __init__(self) -> None:
        self.listed: list[Axis] = []
        self._numbers: dict[tuple[int, ...], int] = {}

    def number(self, team: Team) -> int:
        if (ranks := team.ranks) not in self._numbers:
            even = range(ranks[0], ranks[-1] + 1, abs(ranks[1] - ranks[0]) if team.size > 1 else 1)
            self._numbers[ranks] = len(self.listed)
            self.listed.append(Axis(even if tuple(even) == ranks else ranks, team.index))
        return self._numbers[ranks]


class Sharding(NamedTuple):
    shape: tuple[int, ...]  # a DTensor's logical one, or a plain tensor's own
    axes: tuple[int, ...]  # by their numbers, the outermost first
    cuts: tuple[Any, ...]  # for each, a DTensor's placement, or the dimension of a plain tensor
    is_dtensor: bool

    @classmethod
    def of(cls, parameter: Tensor, axes: Axes) -> "Sharding":
        cuts: list[tuple[Team, Any]]
        if is_dtensor(parameter):
            mesh = as_mesh(parameter.device_mesh)
            cuts = list(zip(map(mesh.team, mesh.axis_names), parameter.placements, strict=True))
        else:
            cuts = [(team, dim) for team, dim in layout_of(parameter).cuts if dim is not None]
        numbers = tuple(axes.number(team) for team, _ in cuts)
        return cls(tuple(parameter.shape), numbers, tuple(cut for _, cut in cuts), is_dtensor(parameter))


def regions_of(name: str, by_rank: Mapping[int, tuple[Sharding, Sequence[Axis]]]) -> list[Region]:
    """Each rank's region of one parameter, from its sharding and its axes."""

    def cutting(rank: int, dim: int) -> list[Axis]:
        sharding, axes = by_rank[rank]
        return [axes[number] for number, cut in zip(sharding.axes, sharding.cuts, strict=True) if cut == dim]

    @functools.cache
    def bounds(ranks: Sequence[int], dim: int, level: int) -> list[int]:
        """Plain slices may have any lengths, so each begins where those before it end."""
        return list(accumulate((extent(rank, dim, level + 1) for rank in ranks), initial=0))

    def extent(rank: int, dim: int, level: int) -> int:
        inner = cutting(rank, dim)[level:]
        return bounds(inner[0].ranks, dim, level)[-1] if inner else by_rank[rank][0].shape[dim]

    def offset(rank: int, dim: int) -> int:
        return sum(bounds(ranks, dim, level)[at] for level, (ranks, at) in enumerate(cutting(rank, dim)))

    def region(rank: int) -> Region:
        (shape, numbers, cuts, is_placed), axes = by_rank[rank]
        if is_placed:
            return placed_region(name, shape, _Coordinates([axes[number] for number in numbers]), cuts)
        runs = tuple(((offset(rank, dim), length),) for dim, length in enumerate(shape))
        return Region(tuple(extent(rank, dim, 0) for dim in range(len(shape))), runs)

    return list(map(region, by_rank))


class _Coordinates(NamedTuple):
    """Answers as another rank's DeviceMesh would."""

    axes: Sequence[Axis]

    def get_local_rank(self, axis: int) -> int:
        return self.axes[axis].place

    def size(self, axis: int) -> int:
        return len(self.axes[axis].ranks)
