"""The two-level algorithm: reduce inside each host, then across hosts, and gather in reverse.

A flat exchange puts each rank's whole message on the network. Here a host sends only its sum, which is as
little as a ring sends. Rank `l` of a host sums its host's rows for all ranks that are `l`-th on theirs.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core.team import Team
from gradkit.core.transport.bounds import Bounds, even_bounds, in_bytes, row_lengths, row_of
from gradkit.core.transport.direct import Direct, Message, Target
from gradkit.core.transport.links import Link
from gradkit.core.transport.memory import Scratch
from gradkit.core.transport.wires import payload_bytes


class _Levels(NamedTuple):
    rows: Bounds  # all rows, regrouped
    inside: Bounds  # one run of rows for each rank of a host
    across: Bounds  # this rank's run, one row for each host


class TwoLevel:
    def __init__(
        self,
        team: Team,
        hosts: Sequence[Sequence[int]],
        connect: Callable[[Team], Link],
        scratch: Scratch,
        device: torch.device,
    ) -> None:
        home = next(host for host in hosts if team.index in host)
        self._rank, self._seat, self._host = team.index, home.index(team.index), hosts.index(home)
        self._hosts, self._seats, self._scratch = len(hosts), len(home), scratch
        self._inside = Direct(connect(Team(team.ranks[place] for place in home)))
        self._across = Direct(connect(Team(team.ranks[host[self._seat]] for host in hosts)))
        self._order = [host[seat] for seat in range(len(home)) for host in hosts]
        self._undo = sorted(range(team.size), key=self._order.__getitem__)
        self._order_index, self._undo_index = torch.tensor([self._order, self._undo], device=device)

    def reduce_scatter(self, message: Message, target: Target) -> Tensor:
        wire, residuals, levels = message.wire, message.residuals, self._levels(message.bounds)
        regrouped = self._scratch.take("regrouped", len(message.payload))
        _permute_rows(
            regrouped, message.payload, in_bytes(message.bounds, wire), self._order, self._order_index
        )
        host_sum = self._scratch.take("host sum", levels.across[-1], target.sum_dtype)
        self._inside.reduce_scatter(Message(regrouped, levels.inside, wire, residuals), Target(host_sum))
        payload = regrouped[: payload_bytes(wire, len(host_sum))]
        if len(host_sum):
            wire.pack(payload, host_sum, 1.0, residuals.at("across hosts", wire, host_sum))
        return self._across.reduce_scatter(Message(payload, levels.across, wire, residuals), target)

    def gather(self, payload: Tensor, bounds: Bounds) -> None:
        levels = self._levels(bounds)
        regrouped = self._scratch.take("regrouped", len(payload))
        run = row_of(regrouped, levels.inside, self._seat)
        row_of(run, levels.across, self._host).copy_(row_of(payload, bounds, self._rank))
        self._across.gather(run, levels.across)
        self._inside.gather(regrouped, levels.inside)
        _permute_rows(payload, regrouped, levels.rows, self._undo, self._undo_index)

    def _levels(self, bounds: Bounds) -> _Levels:
        if isinstance(bounds, range):
            inside = even_bounds(bounds.step * self._hosts, self._seats)
            return _Levels(bounds, inside, even_bounds(bounds.step, self._hosts))
        lengths = row_lengths(bounds)
        rows = [0, *accumulate(lengths[rank] for rank in self._order)]
        run = rows[self._seat * self._hosts : (self._seat + 1) * self._hosts + 1]
        return _Levels(rows, rows[:: self._hosts], [bound - run[0] for bound in run])


def _permute_rows(out: Tensor, payload: Tensor, bounds: Bounds, order: list[int], index: Tensor) -> None:
    if not len(payload):
        return  # a bucket of empty parameters
    if not isinstance(bounds, range):
        torch.cat([row_of(payload, bounds, row) for row in order if bounds[row] < bounds[row + 1]], out=out)
        return
    aligned = all(n % 8 == 0 for n in (bounds.step, out.storage_offset(), payload.storage_offset()))
    word = torch.int64 if aligned else torch.uint8  # a GPU copies one element a thread
    torch.index_select(
        payload.view(word).view(len(order), -1), 0, index, out=out.view(word).view(len(order), -1)
    )
