"""One rank's part in a batch: which pieces it copies where, and how long its messages are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradkit.step.rules.muon.holdings import Holding, ranges_of
from gradkit.step.rules.muon.matrices import Ranges, common
from gradkit.step.rules.muon.schedule import Batch, Parameter, Travel


class Piece(NamedTuple):
    number: int  # of its matrix, in the batch
    box: int  # among its holder's boxes of that parameter
    ranges: Ranges

    @property
    def numel(self) -> int:
        return math.prod(map(len, self.ranges))


class Message(NamedTuple):
    """By rank, the pieces that this one sends or receives."""

    pieces: list[list[Piece]]
    stride: int = 0  # from one rank's pieces to the next one's, if they are padded to one length

    @property
    def lengths(self) -> list[int]:
        return [self.stride or sum(piece.numel for piece in own) for own in self.pieces]

    def views(self, memory: Tensor) -> list[Tensor]:
        rows = memory[: sum(self.lengths)].split(self.lengths)
        return [
            flat.view(list(map(len, piece.ranges)))
            for own, row in zip(self.pieces, rows, strict=True)
            for piece, flat in zip(
                own, row[: sum(p.numel for p in own)].split([p.numel for p in own]), strict=True
            )
        ]


class Route(NamedTuple):
    to_owners: Message
    from_holders: Message
    to_holders: Message
    from_owners: Message


def route_of(batch: Batch, parameters: Sequence[Parameter], rank: int) -> Route:
    ranks = len(parameters[0].holdings)
    route = Route._make(Message([[] for _ in range(ranks)]) for _ in range(4))
    for number, (index, matrix, owner) in enumerate(batch.matrices):
        holdings = parameters[index].holdings
        own = _pieces(number, matrix.box, holdings[rank])
        senders = _senders(holdings, owner) if own or owner == rank else set()
        route.to_owners.pieces[owner].extend(own if rank in senders else ())
        route.from_owners.pieces[owner].extend(own)
        for holder in range(ranks) if owner == rank else ():
            theirs = _pieces(number, matrix.box, holdings[holder])
            route.from_holders.pieces[holder].extend(theirs if holder in senders else ())
            route.to_holders.pieces[holder].extend(theirs)
    if batch.travel is not Travel.BACK:
        return route
    longest = max(route.from_owners.lengths)
    return route._replace(
        to_holders=Message([route.to_holders.pieces[rank]], longest),
        from_owners=route.from_owners._replace(stride=longest),
    )


def within(values: Tensor, box: Ranges, piece: Piece) -> Tensor:
    """The piece's elements of a tensor that stands for `box`."""
    return values[
        tuple(slice(r.start - b.start, r.stop - b.start) for r, b in zip(piece.ranges, box, strict=True))
    ]


def _pieces(number: int, box: Ranges, holding: Holding) -> list[Piece]:
    found = (common(own, box) for own in ranges_of(holding))
    return [Piece(number, at, ranges) for at, ranges in enumerate(found) if ranges]


def _senders(holdings: Sequence[Holding], owner: int) -> set[int]:
    """One copy of each region: the owner's own, or else the one that is nearest to it."""
    chosen = {}
    for place in sorted(range(len(holdings)), key=lambda place: -abs(place - owner)):
        chosen[holdings[place].region.runs] = holdings[place].copy
    return {place for place, holding in enumerate(holdings) if chosen[holding.region.runs] == holding.copy}
