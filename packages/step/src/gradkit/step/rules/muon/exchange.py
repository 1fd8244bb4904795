"""Running the batches of one team: while one is multiplied, the next arrives and the last goes home.

A piece is a view of what one rank holds of one matrix: in that rank's directions, or in the owner's matrix.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.internal import Box, Finished, Pending, Team, all_gather_single, open_channel, world_cache
from gradkit.step.rules.muon.holdings import Holdings
from gradkit.step.rules.muon.options import Ranges
from gradkit.step.rules.muon.schedule import Batch, Collective, ranges_of
from gradkit.step.torch_private import copy_each_

Directions = dict[int, Tensor]  # by parameter, shaped as its shard is
_Pieces = list[list[Tensor]]  # by the rank that they go to or come from

_NOTHING_PENDING = Finished(None)


class _Transfer:
    """One way of one batch: it packs pieces, runs its collective if it has one, and unpacks pieces."""

    def __init__(self, collective: Collective, sent: _Pieces, received: _Pieces) -> None:
        self.collective, self._sent, self._received = collective, sent, received
        self.sent_lengths = [sum(piece.numel() for piece in own) for own in sent]
        self.received_lengths = [sum(piece.numel() for piece in own) for own in received]
        if collective is Collective.ALL_GATHER:  # which wants the same length from every rank
            self.sent_lengths = [max(self.received_lengths)]
            self.received_lengths = self.sent_lengths * len(received)
        self._launch: Callable[[], Pending[Any]] = lambda: _NOTHING_PENDING

    def bind(self, outbox: Tensor, inbox: Tensor, team: Team) -> None:
        """Gives it the memory to pack into and to unpack from. With no collective, that must be the same."""
        sent, received = self.sent_lengths, self.received_lengths
        outbox, inbox = outbox[: sum(sent)], inbox[: sum(received)]
        self._sources, self._packed = _laid_out(self._sent, sent, outbox)
        self._targets, self._arrived = _laid_out(self._received, received, inbox)
        if self.collective is not Collective.NONE:
            channel = _channel_of(team, inbox.device)
            job: Any = partial(dist.all_to_all_single, inbox, outbox, received, sent, channel.group_of(team))
            if self.collective is Collective.ALL_GATHER:
                job = partial(all_gather_single, inbox, outbox, channel.group_of(team))
            self._launch = partial(channel.communicate, job, [inbox, outbox])

    def start(self) -> None:
        copy_each_(self._packed, self._sources)
        self._pending = self._launch()

    def finish(self) -> None:
        pending, self._pending = self._pending, _NOTHING_PENDING
        pending.wait()
        copy_each_(self._targets, self._arrived)


class _RoundTrip(NamedTuple):
    """This rank's part in one batch."""

    directions: Directions
    there: _Transfer
    stacks: list[Tensor]  # of the matrices that this rank owns, by shape
    back: _Transfer


class Exchange:
    """All ranks of the team must build it. Its memory is that of a few batches, and is kept."""

    @torch.inference_mode(False)  # its memory outlives the step
    def __init__(
        self, team: Team, holdings: Mapping[int, Holdings], batches: Sequence[Batch], like: Tensor
    ) -> None:
        """`like` has the dtype and the device of the products."""

        def room(lengths: Iterator[int]) -> Tensor:
            return like.new_zeros(max(lengths, default=0))

        rank = team.index
        shards = room(sum(holdings[at].regions[rank].numel for at in each.parameters) for each in batches)
        matrices = room(sum(m.rows * m.columns for _, m, by in b.matrices if by == rank) for b in batches)
        self._trips = trips = [_round_trip(batch, holdings, rank, shards, matrices) for batch in batches]
        # A holder's memory is in use from the batch before to the batch after. An owner's is free sooner.
        # An owner sends at least as much as it gets, and so a holder gets at least as much as it sends.
        backs = [trip.back for trip in trips if trip.back.collective is not Collective.NONE]
        holders = [room(sum(trip.back.received_lengths) for trip in trips) for _ in trips[:3]]
        owners = [room(sum(back.sent_lengths) for back in backs) for _ in trips[:2]]
        for number, (_, there, _, back) in enumerate(trips):
            holder, owner = holders[number % 3], owners[number % 2]
            there.bind(holder, holder if there.collective is Collective.NONE else owner, team)
            back.bind(holder if back.collective is Collective.NONE else owner, holder, team)

    def run(
        self,
        push: Callable[[Directions], None],
        orthogonalise: Callable[[Tensor], None],
        descend: Callable[[Directions], None],
    ) -> None:
        trips = [None, None, *self._trips, None, None]
        for last, current, following in zip(trips, trips[1:], trips[2:], strict=False):
            if following:
                push(following.directions)
                following.there.start()
            if current:
                current.there.finish()
                for stack in current.stacks:
                    orthogonalise(stack)
                current.back.start()
            if last:
                last.back.finish()
                descend(last.directions)


def _round_trip(
    batch: Batch, holdings: Mapping[int, Holdings], rank: int, shards: Tensor, matrices: Tensor
) -> _RoundTrip:
    """`shards` is the memory for this rank's directions, and `matrices` for those that it owns."""
    directions, boxes, used = {}, {}, 0
    for index in batch.parameters:
        region = holdings[index].regions[rank]
        directions[index] = region.view(shards[used : used + region.numel])
        boxes[index] = region.boxes(directions[index])
        used += region.numel
    stacks, owned = _stacks(batch, rank, matrices)
    ranks = range(len(holdings[batch.parameters[0]].regions))
    lists: list[_Pieces] = [[[] for _ in ranks] for _ in range(4)]
    to_owners, from_holders, to_holders, from_owners = lists
    for number, (index, matrix, owner) in enumerate(batch.matrices):
        own = _pieces(boxes[index], [matrix.box])
        senders = _senders(holdings[index], owner) if own or owner == rank else set()
        to_owners[owner] += own if rank in senders else []
        from_owners[owner] += own
        if owner == rank:
            for holder, region in enumerate(holdings[index].regions):
                theirs = _pieces([owned[number]], ranges_of(region))
                from_holders[holder] += theirs if holder in senders else []
                to_holders[holder] += theirs
    outward = batch.collective
    if batch.collective is Collective.ALL_GATHER:  # an owner has its matrices, and all get the same pieces
        outward, to_holders = Collective.NONE, [to_holders[rank]]
    there = _Transfer(outward, to_owners, from_holders)
    return _RoundTrip(directions, there, stacks, _Transfer(batch.collective, to_holders, from_owners))


def _stacks(batch: Batch, rank: int, memory: Tensor) -> tuple[list[Tensor], dict[int, Box]]:
    """Also returns each matrix that the rank owns, by its number in the batch."""
    by_shape: dict[tuple[int, int], dict[int, Ranges]] = {}
    for number, (_, (box, rows, columns), owner) in enumerate(batch.matrices):
        if owner == rank:
            by_shape.setdefault((rows, columns), {})[number] = box
    stacks, owned, used = [], {}, 0
    for (rows, columns), alike in sorted(by_shape.items()):
        stacks.append(memory[used : used + len(alike) * rows * columns].view(-1, rows, columns))
        for (number, box), matrix in zip(alike.items(), stacks[-1], strict=True):
            owned[number] = Box(tuple(each.start for each in box), matrix.view(list(map(len, box))))
        used += stacks[-1].numel()
    return stacks, owned


def _pieces(boxes: Sequence[Box], wanted: Sequence[Ranges]) -> list[Tensor]:
    """Views of the boxes' values, where they overlap the wanted ones."""
    pieces = []
    for offsets, values in boxes:
        for ranges in wanted:
            dims = zip(ranges, offsets, values.shape, strict=True)
            taken = [slice(max(each.start - at, 0), min(each.stop - at, size)) for each, at, size in dims]
            if all(each.start < each.stop for each in taken):
                pieces.append(values[tuple(taken)])
    return pieces


def _senders(holdings: Holdings, owner: int) -> set[int]:
    """One copy of each local tensor: the owner's own, or else the one that is nearest to it."""
    runs, replicas = [region.runs for region in holdings.regions], holdings.replicas
    farthest_first = sorted(range(len(runs)), key=lambda place: -abs(place - owner))
    chosen = {runs[place]: replicas[place] for place in farthest_first}
    return {place for place in farthest_first if chosen[runs[place]] == replicas[place]}


def _laid_out(pieces: _Pieces, lengths: Sequence[int], memory: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """All the pieces, and for each a view of the memory, in which every rank's take its length."""
    views = []
    for own, start in zip(pieces, accumulate(lengths, initial=0), strict=False):
        for piece in own:
            views.append(memory[start : start + piece.numel()].view(piece.shape))
            start += piece.numel()
    return [piece for own in pieces for piece in own], views


def _channel_of(team: Team, device: torch.device) -> Any:
    """All groups share one, since they run in turn, and NCCL keeps gigabytes for each all-to-all."""
    key, cache = ("muon", team.ranks, device, team.backend(device)), world_cache()
    if key not in cache:
        cache[key] = team, open_channel(team, device, owner=team)
    return cache[key][1]
