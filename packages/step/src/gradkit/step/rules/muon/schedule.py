"""Who owns each matrix, and which travel together. A pure function, so all ranks get the same answer."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch

from gradkit.step.rules.muon.holdings import Holdings
from gradkit.step.rules.muon.options import Cutting, Matrix, Ranges
from gradkit.step.shards.region import Region

# A batch ends once each rank owns this many elements of it, on average. That is enough for a product to
# fill the processor, and for an exchange to fill a link.
CPU_OWNED_ELEMENTS, DEVICE_OWNED_ELEMENTS = 1 << 21, 1 << 24
# It also ends once a rank holds so many times as much, as where every rank has a copy.
_HELD_OVER_OWNED = 16


class Collective(IntEnum):
    """The one that a batch needs."""

    NONE = 0  # each matrix is on its owner alone
    ALL_GATHER = 1  # every rank has all of each matrix, so only the results travel
    ALL_TO_ALL = 2  # once to the owners, and once back


class Batch(NamedTuple):
    collective: Collective
    parameters: list[int]
    matrices: list[tuple[int, Matrix, int]]  # each with its parameter and its owner


def batches_of(
    holdings: Mapping[int, Holdings], cutting: Cutting, cost: Callable[[int, int], int], limit: int
) -> Iterator[Batch]:
    """The costliest matrix goes first, to the rank that has least so far of those that may take it."""
    ranks, whole_holders = len(next(iter(holdings.values())).regions), functools.cache(_whole_holders)
    matrices, candidates, numels, kinds = {}, {}, {}, {}
    for index, (name, regions, _, is_cut_anywhere, is_tied) in holdings.items():
        if own := cutting.matrices_of(name, regions[0].shape):
            matrices[index], numels[index] = own, [region.numel for region in regions]
            candidates[index] = [() if is_cut_anywhere else whole_holders(each.box, regions) for each in own]
            has_copies = sum(numels[index]) > _numel(own)
            # The copies of a tied weight must meet the same arithmetic, so it gets a batch of its own.
            kinds[index] = _collective(candidates[index], ranks, has_copies), index if is_tied else -1

    def place(index: int) -> tuple[object, ...]:
        _, rows, columns = matrices[index][0]  # equal shapes are multiplied together
        return kinds[index], -cost(rows, columns), rows, columns

    loads = [0] * ranks
    for (collective, _), alike in groupby(sorted(matrices, key=place), kinds.__getitem__):
        batch, total, held = Batch(collective, [], []), 0, 0
        for index in alike:
            for matrix, holders in zip(matrices[index], candidates[index], strict=True):
                owner = min(holders or range(ranks), key=loads.__getitem__)
                loads[owner] += cost(matrix.rows, matrix.columns)
                batch.matrices.append((index, matrix, owner))
            batch.parameters.append(index)
            total += _numel(matrices[index])
            held += max(numels[index])
            is_full = total >= ranks * limit and not len(batch.matrices) % ranks
            if is_full or held >= _HELD_OVER_OWNED * limit:
                yield batch
                batch, total, held = Batch(collective, [], []), 0, 0
        if batch.parameters:
            yield batch


@functools.lru_cache(maxsize=4096)
def ranges_of(region: Region) -> list[Ranges]:
    """The boxes that cover a region."""
    return [
        tuple(range(at, at + size) for at, size in zip(offsets, values.shape, strict=True))
        for offsets, values in region.boxes(region.view(torch.empty(region.numel, device="meta")))
    ]


def _whole_holders(matrix: Ranges, regions: Sequence[Region]) -> tuple[int, ...]:
    def covers(box: Ranges) -> bool:
        return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(box, matrix, strict=True))

    return tuple(place for place, region in enumerate(regions) if any(map(covers, ranges_of(region))))


def _collective(whole_holders: Sequence[Sequence[int]], ranks: int, has_copies: bool) -> Collective:
    counts = set(map(len, whole_holders))
    if counts == {1} and not has_copies:
        return Collective.NONE
    return Collective.ALL_GATHER if counts == {ranks} else Collective.ALL_TO_ALL


def _numel(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.rows * matrix.columns for matrix in matrices)
