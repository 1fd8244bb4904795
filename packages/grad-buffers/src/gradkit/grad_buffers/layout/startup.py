"""What ranks do together at set-up: fail together, and check that they agree."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import (
    Team,
    fingerprint,
    gather_integers,
    gather_objects,
    merge_objects,
    world_rank,
)
from gradkit.grad_buffers.layout.members import Member, Members, SharedSum, copies_along
from gradkit.grad_buffers.layout.settings import Settings

_Facts = list[tuple[str, str]]  # a name, and what must be the same about it


@contextmanager
def all_or_none(reducing: Team, sums: Iterable[SharedSum]) -> Iterator[None]:
    """If the block raises on one rank, it raises on all that would otherwise wait for that one."""
    error: Exception | None = None
    try:
        yield
    except Exception as caught:
        error = caught
    report = error and (isinstance(error, ArgumentError), f"rank {world_rank()}: {error}")
    for team in (reducing, *(shared.team for shared in sums)):  # each passes on what it has heard
        if any(failed for (failed,) in gather_integers(team, [report is not None])):
            report = merge_objects(team, report, lambda reports: next(filter(None, reports), None))
    if error is not None:
        raise error
    if report:
        raise (ArgumentError if report[0] else StateError)(f"Building the buffers failed on {report[1]}")


def check_ranks_agree(members: Members, settings: Settings) -> None:
    common = [(name, repr(value)) for name, value in settings.shared_by_all_ranks().items()]
    common.append(("the device", members.device.type))
    facts = common + [_facts_of(member) for member in members]
    untrained = members.frozen if settings.broadcast else {}
    if settings.broadcast_buffers is not False:
        untrained = {**untrained, **members.module_buffers()}
    untrained = copies_along(untrained, settings.reducing_team)
    facts += [(name, f"untrained {t.dtype} {tuple(t.shape)}") for name, t in untrained.items()]
    differences = [first_difference(settings.reducing_team, facts)]
    # It goes on after a difference, since the next team's other ranks have not seen that.
    for (_, team), sharing in members.by_shared_sum.items():
        place = [("its place among the shards", str(settings.shard_team.index))]
        differences.append(first_difference(team, common + place + [_facts_of(member) for member in sharing]))
    for difference in filter(None, differences):
        raise ArgumentError(f"Ranks disagree: {difference}. Build the same model and buffers on each.")


def _facts_of(member: Member) -> tuple[str, str]:
    order = "" if member.order == tuple(range(len(member.shape))) else f" in memory order {member.order}"
    cuts, sums = [cut.team.size for cut in member.layout.cuts], [s.team.size for s in member.shared_sums]
    layout = f", sharded {cuts} ways and summed over {sums} ranks" if cuts or sums else ""
    return member.name, f"{member.dtype} {tuple(member.shape)}{order}{layout}{', whole' * member.whole}"


def first_difference(team: Team, facts: _Facts) -> str | None:
    marks = [mark for (mark,) in gather_integers(team, [fingerprint([fact for _, fact in facts])])]
    odd = next((index for index, mark in enumerate(marks) if mark != marks[0]), None)
    if odd is None:
        return None
    gathered = gather_objects(team, facts if team.index in (0, odd) else [])
    pairs = zip_longest(gathered[0], gathered[odd], fillvalue=("no further parameter", "missing"))
    (name, fact), (other_name, other_fact) = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    first, other = team.ranks[0], team.ranks[odd]
    return f"on rank {first}, {name} is {fact}, but on rank {other}, {other_name} is {other_fact}"
