"""Which ranks hold a parameter, and which elements each has. Each works that out for all, once."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import (
    Box,
    Team,
    gather_objects,
    is_dtensor,
    layout_of,
    local_tensor,
    memory_order,
    spanned_by,
    view_in_order,
)
from gradkit.grad_buffers.internal import Spread
from gradkit.step.rules.muon.matrices import Ranges
from gradkit.step.rules.muon.sharding import Axes, Axis, Sharding, regions_of
from gradkit.step.shards.region import Region, local_shape, region_of
from gradkit.step.shards.shard import Shard

EXPERT_AXIS = "ep"


class Holding(NamedTuple):
    """One rank's elements of a parameter."""

    region: Region
    order: tuple[int, ...]  # of the local weight's dimensions in memory
    start: int | None  # of ZeRO's flat run, or None for all of the region
    numel: int
    copy: int  # the first rank of those that together have the region once

    def boxes(self, flat: Tensor) -> tuple[Tensor, list[Box]]:
        """`numel` values, shaped as the shard is, and their boxes."""
        shape = local_shape(self.region)
        if self.start is None:
            return (shard := view_in_order(flat, shape, self.order)), self.region.boxes(shard)
        like = view_in_order(torch.empty(torch.Size(shape).numel(), device="meta"), shape, self.order)
        return flat, self.region.boxes(flat, like, self.start)


@functools.lru_cache(maxsize=4096)
def ranges_of(holding: Holding) -> list[Ranges]:
    _, boxes = holding.boxes(torch.empty(holding.numel, device="meta"))
    return [
        tuple(range(at, at + size) for at, size in zip(offsets, values.shape, strict=True))
        for offsets, values in boxes
    ]


def check_cuts(name: str, parameter: Tensor) -> None:
    layout = layout_of(parameter)
    experts = [mesh.team(EXPERT_AXIS) for mesh in layout.meshes if EXPERT_AXIS in mesh.axis_names]
    if any(cut.dim is None and cut.team not in experts for cut in layout.cuts):
        raise ArgumentError(
            f"Muon cannot join the slices of {name}, since its layout names no dimension. Name it, as in "
            f"sharded={{'tp': 0}}. If each rank has whole experts of its own, call that axis {EXPERT_AXIS!r}."
        )


def teams_of(shards: Sequence[Shard]) -> dict[Team, list[Shard]]:
    """The parameters by the ranks that hold a piece or a known copy of them. All of those must call it."""
    by_team: dict[Team, list[Shard]] = {}
    spanned = functools.cache(spanned_by)
    for shard in shards:
        layout = layout_of(shard.parameter)
        teams = [cut.team for cut in layout.cuts if cut.dim is not None]
        teams += [layout.meshes[0].team()] if is_dtensor(shard.parameter) else []
        if shard.buffers and shard.place:
            is_owned = shard.place.whole and shard.team == shard.buffers.reducing_team
            if is_owned and all(team.size == 1 for team in teams):
                by_team.setdefault(Team.alone(), []).extend([] if shard.is_elsewhere else [shard])
                continue
            teams.append(shard.buffers.reducing_team)
        by_team.setdefault(spanned(tuple(teams)), []).append(shard)
    return by_team


class _Told(NamedTuple):
    """What a rank tells of one parameter. It leaves out which rank that is, so few different ones travel."""

    sharding: Sharding
    order: tuple[int, ...]
    zero: tuple[int, Spread] | None  # the number of ZeRO's axis, and how it cuts


def everyones_holdings(team: Team, shards: Sequence[Shard], agreed: object) -> list[tuple[Holding, ...]]:
    """For each parameter, each member's. They must also have the same `agreed`."""
    own_axes = Axes()
    told = gather_objects(team, (agreed, [_told_of(shard, own_axes) for shard in shards]))
    axes = gather_objects(team, own_axes.listed)
    _check_alike(team, [len(theirs) for _, theirs in told], "numbers of parameters")
    _check_alike(
        team, [theirs for theirs, _ in told], "options, or devices with another fastest matmul_dtype"
    )
    distinct = {id(theirs): theirs for _, theirs in told}.values()
    holdings, regions = [], dict[tuple[Sharding, ...], list[Region]]()  # layers repeat
    for index, shard in enumerate(shards):
        each = [theirs[index] for _, theirs in told]
        if (kind := tuple(theirs[index].sharding for theirs in distinct)) not in regions:
            _check_alike(team, [len(one.shape) for one in kind], "shapes")
            by_rank = {team.ranks[at]: (one.sharding, axes[at]) for at, one in enumerate(each)}
            regions[kind] = regions_of(shard.name, by_rank)
            _check_alike(team, [region.shape for region in regions[kind]], "shapes")
        holdings.append(tuple(map(_holding, team.ranks, regions[kind], each, axes)))
    return holdings


def _told_of(shard: Shard, axes: Axes) -> _Told:
    region_of(shard.name, shard.parameter)  # refuses a DTensor whose placements do not give its local shape
    zero = (axes.number(shard.team), shard.place.spread) if shard.team and shard.place else None
    return _Told(Sharding.of(shard.parameter, axes), memory_order(local_tensor(shard.parameter)), zero)


def _holding(rank: int, region: Region, told: _Told, axes: Sequence[Axis]) -> Holding:
    if told.zero is None:
        return Holding(region, told.order, None, math.prod(local_shape(region)), rank)
    (ranks, place), spread = axes[told.zero[0]], told.zero[1]
    owned = spread.owned(place)
    return Holding(
        region, told.order, None if len(owned) == spread.numel else owned.start, len(owned), ranks[0]
    )


def _check_alike(team: Team, values: Sequence[object], what: str) -> None:
    if any(value != values[0] for value in values):
        raise ArgumentError(
            f"{team} share out the matrices of a Muon group, but have different {what}. Build the group "
            "alike on all of them."
        )
