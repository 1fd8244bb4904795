"""Running the batches of one team: while one is multiplied, the next arrives and the last goes home."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.internal import Finished, Pending, Team, all_gather_single, open_channel, world_cache
from gradkit.step.rules.muon.holdings import ranges_of
from gradkit.step.rules.muon.routes import Message, Route, route_of, within
from gradkit.step.rules.muon.schedule import Batch, Parameter, Travel
from gradkit.step.torch_private import copy_each_

Directions = dict[int, Tensor]  # by parameter, shaped as its shard is
_Copies = tuple[list[Tensor], list[Tensor]]  # targets and sources
_Job = tuple[Callable[[], object], list[Tensor]]


class _Leg(NamedTuple):
    pack: _Copies
    job: _Job | None
    unpack: _Copies


class _Bound(NamedTuple):
    directions: Directions
    stacks: list[Tensor]  # of the matrices that this rank owns, by shape
    there: _Leg
    back: _Leg


class Exchange:
    """All ranks of the team must build it. Its memory is that of a few batches, and is kept."""

    @torch.inference_mode(False)  # its memory outlives the step
    def __init__(
        self, team: Team, parameters: Sequence[Parameter], batches: Sequence[Batch], like: Tensor
    ) -> None:
        """`like` has the dtype and the device of the products."""
        self._parameters, self._rank = parameters, team.index
        travels = any(batch.travel is not Travel.NONE for batch in batches)
        if travels:
            self._channel = _channel_of(team, like.device)
            self._group = self._channel.group_of(team)
        routes = [route_of(batch, parameters, team.index) for batch in batches]

        def room(*messages: Callable[[Route], Message]) -> Tensor:
            return like.new_zeros(
                max((sum(m(route).lengths) for m in messages for route in routes), default=0)
            )

        held, owned = (lambda route: route.from_owners), (lambda route: route.from_holders)
        self._shards, self._matrices = room(held), room(owned)
        # A holder's memory is in use from the batch before to the batch after. An owner's is free sooner.
        holders = [room(held) for _ in batches[:3]]
        owners = [room(owned, lambda route: route.to_holders) if travels else like for _ in batches[:2]]
        self._bound = [
            self._bind(batch, route, holders[number % 3], owners[number % 2])
            for number, (batch, route) in enumerate(zip(batches, routes, strict=True))
        ]

    def run(
        self,
        push: Callable[[Directions], None],
        orthogonalise: Callable[[Tensor], None],
        descend: Callable[[Directions], None],
    ) -> None:
        bound = self._bound
        arriving: dict[int, Pending[Any]] = {}
        returning: dict[int, Pending[Any]] = {}
        for number in range(-1, len(bound) + 1):
            if number + 1 < len(bound):
                push(bound[number + 1].directions)
                arriving[number + 1] = self._start(bound[number + 1].there)
            if number in arriving:
                arriving.pop(number).wait()
                copy_each_(*bound[number].there.unpack)
                for stack in bound[number].stacks:
                    orthogonalise(stack)
                returning[number] = self._start(bound[number].back)
            if number - 1 in returning:
                returning.pop(number - 1).wait()
                copy_each_(*bound[number - 1].back.unpack)
                descend(bound[number - 1].directions)

    def _start(self, leg: _Leg) -> Pending[Any]:
        copy_each_(*leg.pack)
        return Finished(None) if leg.job is None else self._channel.communicate(*leg.job)

    def _bind(self, batch: Batch, route: Route, holder: Tensor, owner: Tensor) -> _Bound:
        directions, boxes, used = {}, {}, 0
        for index in batch.parameters:
            holding = self._parameters[index].holdings[self._rank]
            directions[index], own = holding.boxes(self._shards[used : used + holding.numel])
            boxes[index] = list(zip((box.values for box in own), ranges_of(holding), strict=True))
            used += holding.numel
        stacks, matrices = self._stacks(batch)

        def in_shards(message: Message) -> list[Tensor]:
            pieces = (piece for own in message.pieces for piece in own)
            return [within(*boxes[batch.matrices[p.number].parameter][p.box], p) for p in pieces]

        def in_matrices(message: Message) -> list[Tensor]:
            pieces = (piece for own in message.pieces for piece in own)
            return [within(matrices[p.number], batch.matrices[p.number].matrix.box, p) for p in pieces]

        to_owners, from_holders, to_holders, from_owners = route
        goes, returns = batch.travel is Travel.THERE_AND_BACK, batch.travel is not Travel.NONE
        there = _Leg(
            (to_owners.views(holder), in_shards(to_owners)),
            self._job(owner, from_holders, holder, to_owners) if goes else None,
            (in_matrices(from_holders), from_holders.views(owner if goes else holder)),
        )
        back = _Leg(
            (to_holders.views(owner if returns else holder), in_matrices(to_holders)),
            self._job(holder, from_owners, owner, to_holders) if returns else None,
            (in_shards(from_owners), from_owners.views(holder)),
        )
        return _Bound(directions, stacks, there, back)

    def _stacks(self, batch: Batch) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Also returns each owned matrix, by its number, in the shape of its box."""
        own = sorted((m.matrix[1:], n) for n, m in enumerate(batch.matrices) if m.owner == self._rank)
        stacks, matrices, used = [], {}, 0
        for (rows, columns), alike in groupby(own, lambda each: each[0]):
            numbers = [number for _, number in alike]
            stacks.append(self._matrices[used : used + len(numbers) * rows * columns].view(-1, rows, columns))
            for number, matrix in zip(numbers, stacks[-1], strict=True):
                matrices[number] = matrix.view(list(map(len, batch.matrices[number].matrix.box)))
            used += stacks[-1].numel()
        return stacks, matrices

    def _job(self, inbox: Tensor, received: Message, outbox: Tensor, sent: Message) -> _Job:
        inbox, outbox = inbox[: sum(received.lengths)], outbox[: sum(sent.lengths)]
        if received.stride:
            return partial(all_gather_single, inbox, outbox, self._group), [inbox, outbox]
        job = partial(dist.all_to_all_single, inbox, outbox, received.lengths, sent.lengths, self._group)
        return job, [inbox, outbox]


def _channel_of(team: Team, device: torch.device) -> Any:
    """All groups share one, since they run in turn, and NCCL keeps gigabytes for each all-to-all."""
    key, cache = ("muon", team.ranks, device, team.backend(device)), world_cache()
    if key not in cache:
        cache[key] = team, open_channel(team, device, owner=team)
    return cache[key][1]
