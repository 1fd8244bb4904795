"""Which ranks hold a parameter, and the region of each. Every rank works that out for all, once.

Regions differ from rank to rank, so a list of them would grow with ranks times parameters. Instead the ranks
tell each other how each parameter is cut, with numbers for their teams. That is the same on most ranks, and
equal values travel once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import (
    Team,
    gather_objects,
    is_dtensor,
    layout_of,
    local_tensor,
    memory_order,
    spanned_by,
)
from gradkit.step.shards.region import Region, Sharding, region_of, regions_of
from gradkit.step.shards.shard import Shard

EXPERT_AXIS = "ep"


class Holdings(NamedTuple):
    """What the ranks of a team hold of one parameter. Regions and replicas go by places in the team."""

    name: str
    regions: tuple[Region, ...]
    replicas: Sequence[int]  # the first rank of those that together have that local tensor once
    is_cut_anywhere: bool  # by ZeRO, so that a rank has a whole matrix only by chance
    is_tied: bool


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
                # Also for another rank's weight, so that all ranks come to their teams in one order.
                by_team.setdefault(Team.alone(), []).extend([] if shard.is_elsewhere else [shard])
                continue
            teams.append(shard.buffers.reducing_team)
        by_team.setdefault(spanned(tuple(teams)), []).append(shard)
    return {team: members for team, members in by_team.items() if members}


def everyones_holdings(team: Team, shards: Sequence[Shard], agreed: object) -> list[Holdings]:
    """For each parameter. The ranks must also have the same `agreed`."""
    numbers: dict[Sequence[int], int] = {}  # of this rank's teams. Ranks in parallel teams give the same.
    gathered = gather_objects(team, (agreed, [_to_tell(shard, numbers) for shard in shards]))
    teams = dict(zip(team.ranks, gather_objects(team, list(map(_compact, numbers))), strict=True))
    agreements, told = zip(*gathered, strict=True)
    _check_alike(team, list(map(len, told)), "numbers of parameters")
    _check_alike(team, agreements, "options, or devices with another fastest matmul_dtype")
    places = {rank: [each.index(rank) for each in theirs] for rank, theirs in teams.items()}
    distinct = {id(theirs): theirs for theirs in told}.values()
    holdings, by_kind = [], dict[object, list[Region]]()  # layers repeat
    for index, shard in enumerate(shards):
        shardings, orders, zeros = zip(*(theirs[index] for theirs in told), strict=True)
        kind = tuple(theirs[index][0] for theirs in distinct)
        if kind not in by_kind:
            by_kind[kind] = _local_regions(shard.name, team, shardings, teams)
        regions, replicas = [], []
        for rank, region, order, zero in zip(team.ranks, by_kind[kind], orders, zeros, strict=True):
            span, replica = None, rank
            if zero is not None:
                number, spread = zero
                owned, replica = spread.owned(places[rank][number]), teams[rank][number][0]
                span = None if len(owned) == spread.numel else owned
            regions.append(region._replace(order=order, span=span))
            replicas.append(replica)
        is_tied = layout_of(shard.parameter).tied is not None
        holdings.append(Holdings(shard.name, tuple(regions), replicas, shard.is_cut_by_buffers, is_tied))
    return holdings


def _to_tell(shard: Shard, numbers: dict[Sequence[int], int]) -> tuple[Any, ...]:
    """A parameter's sharding, its order in memory, and ZeRO's team with how that shares it out."""
    region_of(shard.name, shard.parameter)  # refuses a DTensor whose placements do not give its local shape
    sharding, zero = Sharding.of(shard.parameter), None
    shape, teams, cuts = sharding.only([cut is not None for cut in sharding.cuts])  # experts stay apart
    numbered = tuple(numbers.setdefault(ranks, len(numbers)) for ranks in teams)
    if shard.team and shard.place:
        zero = numbers.setdefault(shard.team.ranks, len(numbers)), shard.place.spread
    return (shape, numbered, cuts), memory_order(local_tensor(shard.parameter)), zero


def _compact(ranks: Sequence[int]) -> Sequence[int]:
    """Evenly spaced ranks travel as a range."""
    even = range(ranks[0], ranks[-1] + 1, abs(ranks[1] - ranks[0]) if len(ranks) > 1 else 1)
    return even if tuple(even) == ranks else ranks


def _local_regions(
    name: str, team: Team, told: Sequence[Any], teams: dict[int, list[Sequence[int]]]
) -> list[Region]:
    """Each rank's, before ZeRO. `teams` has the teams that a rank's numbers stand for."""
    shardings = {
        rank: Sharding(shape, tuple(teams[rank][number] for number in numbered), cuts)
        for rank, (shape, numbered, cuts) in zip(team.ranks, told, strict=True)
    }
    _check_alike(team, [len(sharding.shape) for sharding in shardings.values()], "shapes")
    regions = regions_of(name, team.ranks, shardings.__getitem__)
    _check_alike(team, [region.shape for region in regions], "shapes")
    return regions


def _check_alike(team: Team, values: Sequence[object], what: str) -> None:
    if any(value != values[0] for value in values):
        raise ArgumentError(
            f"{team} share out the matrices of a Muon group, but have different {what}. Build the group "
            "alike on all of them."
        )
