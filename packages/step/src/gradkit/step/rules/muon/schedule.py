"""Who owns each matrix, and which travel together. A pure function, so all ranks get the same answer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from gradkit.step.rules.muon.holdings import Holding, ranges_of
from gradkit.step.rules.muon.matrices import Matrix, common

# A batch ends once each rank owns this many elements of it, on average. That is enough for a product to
# fill the processor, and for an exchange to fill a link.
CPU_OWNED_ELEMENTS, DEVICE_OWNED_ELEMENTS = 1 << 21, 1 << 24
# It also ends once a rank holds so many times as much, as where every rank has a copy.
_HELD_OVER_OWNED = 16


class Travel(IntEnum):
    THERE_AND_BACK = 0
    BACK = 1  # every rank has all of it
    NONE = 2  # each matrix is on its owner alone


class Parameter(NamedTuple):
    matrices: Sequence[Matrix]
    holdings: tuple[Holding, ...]  # by place in the team
    is_cut_anywhere: bool  # by ZeRO, so that a rank has a whole matrix only by chance
    is_tied: bool


class Owned(NamedTuple):
    parameter: int
    matrix: Matrix
    owner: int


class Batch(NamedTuple):
    travel: Travel
    parameters: list[int]
    matrices: list[Owned]


def batches_of(
    parameters: Sequence[Parameter], cost: Callable[[int, int], int], limit: int
) -> Iterator[Batch]:
    """The costliest matrix goes first, to the rank that has least so far of those that may take it."""
    ranks = len(parameters[0].holdings)
    loads, whole_holders = [0] * ranks, functools.cache(_whole_holders)
    candidates = [
        [() if each.is_cut_anywhere else whole_holders(matrix, each.holdings) for matrix in each.matrices]
        for each in parameters
    ]

    def kind(index: int) -> tuple[Travel, int]:
        """Equal shapes are multiplied together. The copies of a tied weight must meet the same arithmetic."""
        counts = set(map(len, candidates[index]))
        travel = Travel.NONE if counts == {1} else Travel.BACK if counts == {ranks} else Travel.THERE_AND_BACK
        elements = sum(holding.numel for holding in parameters[index].holdings)
        if travel is Travel.NONE and elements > _numel(parameters[index].matrices):
            travel = Travel.THERE_AND_BACK  # some rank has a copy of a piece
        return travel, index if parameters[index].is_tied else -1

    def place(index: int) -> tuple[object, ...]:
        first = parameters[index].matrices[0]
        return -kind(index)[0], kind(index)[1], -cost(first.rows, first.columns), first.rows, first.columns

    order = sorted((index for index, each in enumerate(parameters) if each.matrices), key=place)
    for (travel, _), alike in groupby(order, kind):
        batch, total, held = Batch(travel, [], []), 0, 0
        for index in alike:
            for matrix, holders in zip(parameters[index].matrices, candidates[index], strict=True):
                owner = min(holders or range(ranks), key=loads.__getitem__)
                loads[owner] += cost(matrix.rows, matrix.columns)
                batch.matrices.append(Owned(index, matrix, owner))
            batch.parameters.append(index)
            total += _numel(parameters[index].matrices)
            held += max(holding.numel for holding in parameters[index].holdings)
            is_full = total >= ranks * limit and not len(batch.matrices) % ranks
            if is_full or held >= _HELD_OVER_OWNED * limit:
                yield batch
                batch, total, held = Batch(travel, [], []), 0, 0
        if batch.parameters:
            yield batch


def _whole_holders(matrix: Matrix, holdings: Sequence[Holding]) -> tuple[int, ...]:
    return tuple(
        place
        for place, holding in enumerate(holdings)
        if any(common(box, matrix.box) == matrix.box for box in ranges_of(holding))
    )


def _numel(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.rows * matrix.columns for matrix in matrices)
