"""What ranks do together at set-up: fail together, check that they agree, and share weights and buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import (
    Team,
    fingerprint,
    gather_integers,
    gather_objects,
    layout_of,
    local_tensor,
    warn_caller,
    world_rank,
)
from gradkit.grad_buffers.members import Member, Members, Turn, is_cut_along, turns_of
from gradkit.grad_buffers.settings import Settings

BROADCAST_BYTES = 16 << 20

_Facts = list[tuple[str, str]]  # a name, and what must be the same about it


@contextmanager
def all_or_none(reducing: Team, sharing: Sequence[Turn]) -> Iterator[None]:
    """If the block raises on one rank, it raises on all that would otherwise wait for that one."""
    error: Exception | None = None
    try:
        yield
    except Exception as caught:
        error = caught
    report = error and (isinstance(error, ArgumentError), f"rank {world_rank()}: {error}")
    for team in (reducing, *(team for _, team in sharing)):  # each passes on what it has heard
        if any(failed for (failed,) in gather_integers(team, [report is not None])):
            report = next(filter(None, gather_objects(team, report)))
    if error is not None:
        raise error
    if report:
        raise (ArgumentError if report[0] else StateError)(f"Building the buffers failed on {report[1]}")


def sharing_teams(members: Members, reducing: Team) -> dict[Turn, list[Member]]:
    """Who shares partial or tied parameters with this rank, in an order that cannot deadlock.

    A parameter with several sums takes them in the same order on all ranks, or some would add a finished sum
    to an unfinished one.
    """
    turns: dict[Turn, list[Member]] = {turn: [] for turn in turns_of(members.parameters, reducing)}
    for member in members.trainable:
        for number, shared in enumerate(member.shared_sums):
            turns[number, shared.team].append(member)
    return turns


def check_ranks_agree(members: Members, settings: Settings) -> None:
    common = [(name, repr(value)) for name, value in settings.shared_by_all_ranks().items()]
    common.append(("the device", members.device.type))
    facts = common + [_facts_of(member) for member in members.trainable]
    untrained = members.frozen if settings.broadcast else {}
    if settings.broadcast or settings.broadcast_buffers:
        untrained = _replicas({**untrained, **members.module_buffers()}, settings.reducing_team)
    facts += [(name, f"untrained {t.dtype} {tuple(t.shape)}") for name, t in untrained.items()]
    differences = [_difference(settings.reducing_team, facts)]
    # It goes on after a difference, since the next team's other ranks have not seen that.
    for (_, team), sharing in sharing_teams(members, settings.reducing_team).items():
        place = [("its place among the shards", str(settings.shard_team.index))]
        differences.append(_difference(team, common + place + [_facts_of(member) for member in sharing]))
    for difference in filter(None, differences):
        raise ArgumentError(f"Ranks disagree: {difference}. Build the same model and buffers on each.")


def warn_about_statistics(members: Members, settings: Settings) -> None:
    """DDP keeps running statistics equal by default, so a model that comes from it may rely on that."""
    modules = [module for _, module in members.modules]
    is_under_ddp = any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in modules)
    if settings.broadcast_buffers is not None or settings.reducing_team.size == 1 or is_under_ddp:
        return
    for prefix, module in members.modules:
        if getattr(module, "track_running_stats", False) and not isinstance(module, torch.nn.SyncBatchNorm):
            warn_caller(
                f"{prefix.rstrip('.') or 'The model'} keeps running statistics, which will differ between "
                "the ranks. Pass broadcast_buffers=True to keep them equal, as DistributedDataParallel "
                "does, or False to leave them."
            )
            return


@torch.no_grad()
def broadcast_weights(members: Members, settings: Settings) -> None:
    """Gives every rank the weights of the first rank that holds a copy of them."""
    weights = [local_tensor(member.parameter) for member in members.trainable]
    untrained = _replicas({**members.frozen, **members.module_buffers()}, settings.reducing_team)
    _broadcast(settings.reducing_team, [*weights, *untrained.values()])
    for (_, team), sharing in sharing_teams(members, settings.reducing_team).items():
        _broadcast(team, [local_tensor(member.parameter) for member in sharing])


@torch.no_grad()
def broadcast_module_buffers(
    members: Members, settings: Settings, are_equal: Callable[[object], bool]
) -> None:
    team = settings.reducing_team
    tensors = _replicas(members.module_buffers(), team)
    facts = [(name, f"{tensor.dtype} {tuple(tensor.shape)}") for name, tensor in tensors.items()]
    if not are_equal([fact for _, fact in facts]):
        raise StateError(
            f"The ranks' module buffers cannot be broadcast: {_difference(team, facts)}. Keep their shapes "
            "equal, or pass broadcast_buffers=False."
        )
    _broadcast(team, list(tensors.values()))


def _replicas(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    return {
        name: local_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor.layout is torch.strided and not is_cut_along(layout_of(tensor), team)
    }


def _facts_of(member: Member) -> tuple[str, str]:
    order = "" if member.order == tuple(range(len(member.shape))) else f" in memory order {member.order}"
    cuts, sums = [cut.team.size for cut in member.layout.cuts], [s.team.size for s in member.shared_sums]
    layout = f", sharded {cuts} ways and summed over {sums} ranks" if cuts or sums else ""
    return member.name, f"{member.dtype} {tuple(member.shape)}{order}{layout}{', whole' * member.whole}"


def _difference(team: Team, facts: _Facts) -> str | None:
    marks = [mark for (mark,) in gather_integers(team, [fingerprint([fact for _, fact in facts])])]
    odd = next((index for index, mark in enumerate(marks) if mark != marks[0]), None)
    if odd is None:
        return None
    gathered = gather_objects(team, facts if team.index in (0, odd) else [])
    pairs = zip_longest(gathered[0], gathered[odd], fillvalue=("no further parameter", "missing"))
    (name, fact), (other_name, other_fact) = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    first, other = team.ranks[0], team.ranks[odd]
    return f"on rank {first}, {name} is {fact}, but on rank {other}, {other_name} is {other_fact}"


def _broadcast(team: Team, tensors: Sequence[Tensor]) -> None:
    if team.size == 1:
        return
    for batch in _batches(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(team.carrier(batch[0].device))
        dist.broadcast(flat.view(torch.uint8), group=team.group, group_src=0)
        if team.index:
            for tensor, values in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                if 0 not in tensor.stride() or tensor.numel() == 1:  # an expanded one cannot be written to
                    with torch.inference_mode() if tensor.is_inference() else nullcontext():
                        tensor.copy_(values.view(tensor.shape))


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in filter(Tensor.numel, tensors):
        kind = (tensor.dtype, tensor.device.type)
        batch, nbytes = filling.pop(kind, ([], 0))
        batch.append(tensor)
        if nbytes + tensor.nbytes >= BROADCAST_BYTES:
            yield batch
        else:
            filling[kind] = batch, nbytes + tensor.nbytes
    yield from (batch for batch, _ in filling.values())
