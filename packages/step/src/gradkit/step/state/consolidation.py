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
from gradkit.step.rules.rule import Group, Options, members_of, shards_in
from gradkit.step.shards import int8_moments
from gradkit.step.shards.description import CODES, SCALES, Extent, State, coded_moments
from gradkit.step.shards.region import region_of
from gradkit.step.shards.shard import Shard, buffers_among, is_plain
from gradkit.step.torch_private import copied_to


class _Summary(NamedTuple):
    """What a rank says of its state of a parameter, to those with which ZeRO shares that out."""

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
    shards = shards_in(groups)
    for buffers in buffers_among(shard for shard in shards if shard.team):
        buffers.meet_to_save()
    by_team: dict[Team, dict[int, _Summary]] = {}
    for number, (group, options, shard) in enumerate(members_of(groups, param_groups)):
        if shard.team is not None:
            own = state.get(shard.parameter, {})
            entries = group.describe(shard, options, own, shard.shaped_alike(own))
            extents = {name: entries[name].extent for name in own}
            summary = _Summary(shard.start is not None, extents, _is_needed(shard, to))
            by_team.setdefault(shard.team, {})[number] = summary
    summaries = _exchanged(by_team, stages) if by_team else {}
    for number, of_all in summaries.items():  # before any tensor travels
        _check_can_be_joined(shards[number], of_all)
    whole = {}
    for number, shard in enumerate(shards):
        own, elementwise = state.get(shard.parameter, {}), set[str]()
        if shard.team is not None:
            own, elementwise = _joined_shards(shard, shard.team, own, summaries[number])
        if own and _is_needed(shard, to):
            whole[number] = _joined_slices(shard.parameter, own, elementwise, to)
    return whole if to in (None, world_rank()) else None


def gather_on_cpu(team: Team, value: Any, receiver: int | None) -> list[Any]:
    """Copies of every member's tensors on the CPU, for one member or for all."""
    file = io.BytesIO()
    torch.save(copied_to(value, CPU), file)  # plain pickling fails on float8
    files = gather_large_objects(team, file.getvalue(), receiver)
    return [torch.load(io.BytesIO(each), weights_only=False) for each in files]


def _is_needed(shard: Shard, to: int | None) -> bool:
    parameter = shard.parameter
    return to in (None, world_rank()) or (is_dtensor(parameter) and to in _team_of(parameter).members)


def _exchanged(
    by_team: Mapping[Team, Mapping[int, _Summary]], stages: Mapping[str, Any]
) -> dict[int, list[_Summary]]:
    """Every rank's summary of each parameter. It refuses stages whose state differs between the ranks."""
    digests = {key: _digest(state) for key, state in stages.items()}
    summaries, everyones_digests = dict[int, list[_Summary]](), []
    for team, own in by_team.items():
        by_rank = gather_large_objects(team, (digests, list(own.values())))
        everyones_digests += [theirs for theirs, _ in by_rank]
        summaries |= {number: [theirs[at] for _, theirs in by_rank] for at, number in enumerate(own)}
    for key, digest in digests.items():
        if any(theirs[key] != digest for theirs in everyones_digests):
            raise ArgumentError(
                f"The state_dict() of the stage {key} differs between the ranks, and a whole state holds "
                "only one. Declare what it keeps for each element in element_state, or save each rank's "
                "shard_state_dict()."
            )
    return summaries


def _digest(value: object) -> int:
    """Equal wherever the numbers and strings in it are, whatever devices and memory its tensors have."""
    return fingerprint([leaf.tolist() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(value)])


def _check_can_be_joined(shard: Shard, summaries: Sequence[_Summary]) -> None:
    cut = [summary.extents for summary in summaries if summary.is_cut and summary.extents]
    for name in itertools.chain.from_iterable(cut):
        if {extents.get(name) for extents in cut} not in ({Extent.ELEMENT}, {Extent.BLOCK}, {Extent.TENSOR}):
            raise ArgumentError(
                f"Each rank's {name} of {shard.name} belongs to its own shard, so they cannot be joined. "
                "Save each rank's shard_state_dict(), or build the buffers with split='tensors'."
            )


def _joined_shards(shard: Shard, team: Team, own: State, summaries: list[_Summary]) -> tuple[State, set[str]]:
    """The state of the local weight, and which entries have a value for each of its elements."""
    needed = [index for index, summary in enumerate(summaries) if summary.is_needed]
    first = next((summary for summary in summaries if summary.extents), None)
    if first is None or not needed:
        return {}, set()
    local = {name: local_tensor(value) if is_dtensor(value) else value for name, value in own.items()}
    held = [each for each in gather_on_cpu(team, local, needed[0] if len(needed) == 1 else None) if each]
    if not held:
        return {}, set()
    joined = held[0]
    for name, extent in first.extents.items():
        if first.is_cut and extent in (Extent.ELEMENT, Extent.BLOCK):  # ZeRO cuts between blocks
            flat = torch.cat([each[name] for each in held])
            joined[name] = shard.whole_from(flat) if extent is Extent.ELEMENT else flat
    return joined, {name for name, extent in first.extents.items() if extent is Extent.ELEMENT}


def _joined_slices(parameter: Tensor, own: State, elementwise: set[str], to: int | None) -> State:
    """The state of the whole parameter on the CPU, from that of the local weight."""
    moments = coded_moments(own) if is_dtensor(parameter) else []
    scales = {m + SCALES: int8_moments.for_each_element(own[m + CODES], own[m + SCALES]) for m in moments}
    own, whole = own | scales, {}
    for name in sorted(own, key=str):  # in the same order on all ranks
        like = parameter if name in elementwise or name in scales else own[name]
        whole[name] = _whole(own[name], like, to)
    for name in moments:  # blocks of the slices are often blocks of the whole too
        if (vector := int8_moments.for_each_block(whole[name + CODES], whole[name + SCALES])) is not None:
            whole[name + SCALES] = vector
    return whole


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
