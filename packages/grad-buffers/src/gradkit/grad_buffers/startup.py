"""What ranks do together once, at set-up: check that they agree, and share the first weights."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import Team, fingerprint, gather_integers, gather_objects, layout_of, local_tensor
from gradkit.grad_buffers.members import Member, Members, Turn, is_cut_along
from gradkit.grad_buffers.settings import Settings

BROADCAST_BYTES = 16 << 20

_Facts = list[tuple[str, str]]  # a name, and what must be the same about it


def sharing_teams(members: Members) -> dict[Turn, list[Member]]:
    """Who shares partial or tied parameters with this rank, in an order that cannot deadlock.

    A parameter with several sums takes them in the same order on all ranks, or some would add a finished sum
    to an unfinished one.
    """
    turns: dict[Turn, list[Member]] = {}
    for member in members.trainable:
        for number, shared in enumerate(member.shared_sums):
            turns.setdefault((number, shared.team), []).append(member)
    return dict(sorted(turns.items(), key=lambda item: (item[0][0], item[0][1].ranks)))


def check_ranks_agree(members: Members, settings: Settings) -> None:
    common = [(name, repr(value)) for name, value in settings.shared_by_all_ranks().items()]
    facts = common + [_facts_of(member) for member in members.trainable]
    if settings.broadcast:
        untrained = _untrained_replicas(members, settings.reducing_team)
        facts += [(name, f"untrained {t.dtype} {tuple(t.shape)}") for name, t in untrained.items()]
    _check_same(settings.reducing_team, facts)
    for (_, team), sharing in sharing_teams(members).items():
        place = [("its place among the shards", str(settings.shard_team.index))]
        _check_same(team, common + place + [_facts_of(member) for member in sharing])


@torch.no_grad()
def broadcast_weights(members: Members, settings: Settings) -> None:
    """Gives every rank the weights of the first rank that holds a copy of them."""
    weights = [local_tensor(member.parameter) for member in members.trainable]
    untrained = _untrained_replicas(members, settings.reducing_team)
    _broadcast(settings.reducing_team, [*weights, *untrained.values()])
    for (_, team), sharing in sharing_teams(members).items():
        _broadcast(team, [local_tensor(member.parameter) for member in sharing])


@torch.no_grad()
def share_module_buffers(model: torch.nn.Module, team: Team) -> None:
    """Gives all ranks the first one's running statistics, as DDP does before the next forward."""
    _broadcast(team, [buffer for buffer in model.buffers() if buffer.layout is torch.strided])


def _untrained_replicas(members: Members, team: Team) -> dict[str, Tensor]:
    return {
        name: local_tensor(tensor)
        for name, tensor in members.untrained_state().items()
        if tensor.layout is torch.strided and not is_cut_along(layout_of(tensor), team)
    }


def _facts_of(member: Member) -> tuple[str, str]:
    order = "" if member.order == tuple(range(len(member.shape))) else f" in memory order {member.order}"
    cuts, sums = [cut.team.size for cut in member.layout.cuts], [s.team.size for s in member.shared_sums]
    layout = f", sharded {cuts} ways and summed over {sums} ranks" if cuts or sums else ""
    return member.name, f"{member.dtype} {tuple(member.shape)}{order}{layout}{', whole' * member.whole}"


def _check_same(team: Team, facts: _Facts) -> None:
    marks = [mark for (mark,) in gather_integers(team, [fingerprint([fact for _, fact in facts])])]
    odd = next((index for index, mark in enumerate(marks) if mark != marks[0]), None)
    if odd is None:
        return
    gathered = gather_objects(team, facts if team.index in (0, odd) else [])
    pairs = zip_longest(gathered[0], gathered[odd], fillvalue=("no further parameter", "missing"))
    (name, fact), (other_name, other_fact) = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    raise ArgumentError(
        f"Ranks disagree: on rank {team.ranks[0]}, {name} is {fact}, but on rank {team.ranks[odd]}, "
        f"{other_name} is {other_fact}. Build the same model and buffers on each."
    )


def _broadcast(team: Team, tensors: Sequence[Tensor]) -> None:
    if team.size == 1:
        return
    for batch in _batches(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(team.carrier(batch[0].device))
        dist.broadcast(flat.view(torch.uint8), group=team.group, group_src=0)
        if team.index:
            for tensor, values in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                if 0 not in tensor.stride() or tensor.numel() == 1:  # an expanded one cannot be written to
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
