"""Which ranks hold a parameter, and which elements each has. They tell each other once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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
    world_rank,
)
from gradkit.step.rules.muon.matrices import Ranges
from gradkit.step.shard import Shard
from gradkit.step.state.regions import PlainShard, Region, local_shape, plain_region, region_of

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


def everyones_holdings(team: Team, shards: Sequence[Shard], agreed: object) -> list[tuple[Holding, ...]]:
    """For each parameter, each member's. They must also have the same `agreed`."""
    plain = {str(index): _plain_shard(shard) for index, shard in enumerate(shards)}
    by_rank: Any = dict(zip(team.ranks, gather_objects(team, plain), strict=True))
    _check_alike(team, list(map(len, by_rank.values())), "numbers of parameters")
    regions = [
        plain_region(name, world_rank(), by_rank)
        if plain[name].cuts
        else region_of(shard.name, shard.parameter)
        for name, shard in zip(plain, shards, strict=True)
    ]
    told = gather_objects(team, (agreed, list(map(_own_holding, shards, regions))))
    _check_alike(
        team, [theirs for theirs, _ in told], "options, or devices with another fastest matmul_dtype"
    )
    _check_alike(team, [[each.region.shape for each in theirs] for _, theirs in told], "shapes")
    return list(zip(*(theirs for _, theirs in told), strict=True))


def _plain_shard(shard: Shard) -> PlainShard:
    cuts = () if is_dtensor(shard.parameter) else layout_of(shard.parameter).cuts
    named = tuple((cut.team.ranks, cut.dim) for cut in cuts if cut.dim is not None)
    return PlainShard(tuple(shard.parameter.shape), named)


def _own_holding(shard: Shard, region: Region) -> Holding:
    order = memory_order(local_tensor(shard.parameter))
    copy = shard.team.ranks[0] if shard.team else world_rank()
    return Holding(region, order, shard.start, shard.weight.numel(), copy)


def _check_alike(team: Team, values: Sequence[object], what: str) -> None:
    if any(value != values[0] for value in values):
        raise ArgumentError(
            f"{team} share out the matrices of a Muon group, but have different {what}. Build the group "
            "alike on all of them."
        )
