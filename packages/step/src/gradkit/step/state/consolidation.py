"""Joining the shards of the state, on one rank or on all. No rank receives what it does not need."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import (
    CPU,
    Box,
    Team,
    as_mesh,
    copy_overlap,
    fingerprint,
    gather_large_objects,
    is_dtensor,
    leaves_of,
    local_tensor,
    whole_tensor,
    world_rank,
)
from gradkit.step.rules.rule import Group, Options, members_of
from gradkit.step.shards import int8_moments as blocks
from gradkit.step.shards.description import CODES, SCALES, Extent, State, coded_moments
from gradkit.step.shards.region import region_of
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.torch_private import copied_to


class _Holding(NamedTuple):
    """What a rank tells those with which ZeRO shares out a parameter."""

    is_cut: bool
    extents: dict[str, Extent]
    is_needed: bool  # whether the result takes this rank's local weight


@torch.no_grad()
def consolidated_state(
    groups: Sequence[Group],
    param_groups: Sequence[Options],
    state: Mapping[Any, State],
    stages: Mapping[str, Any],
    to: int | None,
) -> dict[int, State] | None:
    """The state on the CPU, keyed as torch's state dict is. None on the ranks that do not keep it."""
    shards = [shard for group in groups for shard in group.shards]
    holdings = dict[Team, dict[int, _Holding]]()
    for number, (group, options, shard) in enumerate(members_of(groups, param_groups)):
        if shard.team is not None:
            live = state.get(shard.parameter, {})
            entries = group.describe(shard, options, live, shard.shaped_alike(live))
            extents = {name: entries[name].extent for name in live}
            holding = _Holding(shard.start is not None, extents, _is_needed(shard, to))
            holdings.setdefault(shard.team, {})[number] = holding
    by_number = _agreed(holdings, shards, stages)
    whole = {}
    for number, shard in enumerate(shards):
        own, cut_as_weight = state.get(shard.parameter, {}), set[str]()
        if shard.team is not None:
            own, cut_as_weight = _joined(shard, shard.team, own, by_number[number])
        if own and _is_needed(shard, to):
            sliced = coded_moments(own) if is_dtensor(shard.parameter) else []
            own = own | {
                name + SCALES: blocks.for_each_element(own[name + CODES], own[name + SCALES])
                for name in sliced
            }
            cut_as_weight |= {name + SCALES for name in sliced}
            whole[number] = {
                name: _whole(value, shard.parameter if name in cut_as_weight else value, to)
                for name, value in sorted(own.items(), key=lambda item: str(item[0]))  # as on other ranks
            }
            for name in sliced:  # blocks of the slices are often blocks of the whole too
                kept = blocks.for_each_block(whole[number][name + CODES], whole[number][name + SCALES])
                if kept is not None:
                    whole[number][name + SCALES] = kept
    return whole if to in (None, world_rank()) else None


def in_row_order(state: Mapping[int, State]) -> dict[int, State]:
    """torch's `broadcast_from_rank0` scrambles a tensor that lies in memory in any other."""
    return {
        number: {name: value.contiguous() if is_plain(value) else value for name, value in own.items()}
        for number, own in state.items()
    }


def _is_needed(shard: Shard, to: int | None) -> bool:
    parameter = shard.parameter
    return to in (None, world_rank()) or (is_dtensor(parameter) and to in _team_of(parameter).members)


def _agreed(
    holdings: Mapping[Team, Mapping[int, _Holding]], shards: Sequence[Shard], stages: Mapping[str, Any]
) -> dict[int, list[_Holding]]:
    """Every rank's holding of each parameter. What cannot be joined is refused before a tensor travels."""
    by_number: dict[int, list[_Holding]] = {}
    digests = {key: _digest(state) for key, state in stages.items()} if holdings else {}
    told = [gather_large_objects(team, (digests, list(own.values()))) for team, own in holdings.items()]
    for own, by_rank in zip(holdings.values(), told, strict=True):
        by_number |= {number: [theirs[at] for _, theirs in by_rank] for at, number in enumerate(own)}
    if odd := [
        key for key in digests for by_rank in told for theirs, _ in by_rank if theirs[key] != digests[key]
    ]:
        raise ArgumentError(
            f"The state_dict() of the stage {odd[0]} differs between the ranks, and a whole state holds only "
            "one. Declare what it keeps for each element in element_state, or save each rank's state_dict()."
        )
    for number, of_all in by_number.items():
        cut = [holding.extents for holding in of_all if holding.is_cut and holding.extents]
        for name in itertools.chain.from_iterable(cut):
            found = {extents.get(name) for extents in cut}
            if found not in ({Extent.ELEMENT}, {Extent.BLOCK}, {Extent.TENSOR}):
                raise ArgumentError(
                    f"Each rank's {name} of {shards[number].name} belongs to its own shard, so they cannot "
                    "be joined. Save each rank's state_dict(), or build the buffers with split='tensors'."
                )
    return by_number


def _digest(value: object) -> int:
    """Equal wherever the numbers and strings in it are, whatever devices and memory its tensors have."""
    return fingerprint([leaf.tolist() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(value)])


def _joined(shard: Shard, team: Team, own: State, holdings: Sequence[_Holding]) -> tuple[State, set[str]]:
    """The state of the local weight, and which entries have a value for each of its elements."""
    needed = [index for index, holding in enumerate(holdings) if holding.is_needed]
    first = next((holding for holding in holdings if holding.extents), None)
    if first is None or not needed:
        return {}, set()
    local = {name: local_tensor(value) if is_dtensor(value) else value for name, value in own.items()}
    held = [each for each in gather_on_cpu(team, local, needed[0] if len(needed) == 1 else None) if each]
    elementwise = {name for name, extent in first.extents.items() if extent is Extent.ELEMENT}
    joined = held[0] if held else {}
    for name, extent in first.extents.items() if first.is_cut and held else ():
        if extent in (Extent.ELEMENT, Extent.BLOCK):  # ZeRO cuts between blocks
            flat = torch.cat([each[name] for each in held])
            joined[name] = shard.whole_from(flat) if name in elementwise else flat
    return joined, elementwise


def _whole(value: Any, like: Any, to: int | None) -> Any:
    """A copy on the CPU. If `like` is a DTensor, the value is cut as that is, and its pieces are joined."""
    if not is_dtensor(like):
        return copied_to(value, CPU)
    if not is_plain(value) or any(placement.is_partial() for placement in like.placements):
        return copied_to(whole_tensor(value), CPU)
    team, boxes = _team_of(like), region_of("The state", like).boxes(local_tensor(value))
    by_rank = gather_on_cpu(team, [tuple(box) for box in boxes], None if to is None else team.ranks.index(to))
    whole = torch.empty(like.shape if by_rank else 0, dtype=value.dtype, device=CPU)
    for offsets, values in itertools.chain.from_iterable(by_rank):
        copy_overlap(Box((0,) * whole.dim(), whole), Box(offsets, values))
    return whole


def _team_of(dtensor: Any) -> Team:
    return as_mesh(dtensor.device_mesh).team()


def gather_on_cpu(team: Team, value: Any, receiver: int | None) -> list[Any]:
    """Copies of every member's tensors on the CPU, for one member or for all."""
    torch.save(copied_to(value, CPU), file := io.BytesIO())  # plain pickling fails on float8
    files = gather_large_objects(team, file.getvalue(), receiver)
    return [torch.load(io.BytesIO(each), weights_only=False) for each in files]
