"""Placing parameters in buckets and shards: a pure function of their sizes."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from gradkit.core.internal import ROW_ALIGNMENT, Bounds, even_bounds


class Footprint(NamedTuple):
    """All that the placement needs to know of a member."""

    numel: int
    whole: bool = False  # goes to one rank, rather than being cut between elements
    dtype: Hashable = None  # weights of one bucket are gathered together
    # Each family is placed as if it were alone, so ranks that have the same family but differ in the rest, as
    # two pipeline stages with a tied embedding do, still place it alike.
    family: Hashable = None
    # What it counts for in choosing owners. All slices of a DTensor need the same owner, even uneven ones.
    load: int | None = None


class Spread(NamedTuple):
    """How the rows share out one member, in four numbers however many ranks there are."""

    numel: int
    first: int  # the rank that has its first element
    head: int  # how far that rank's row reaches from there
    row: int  # the length of each further row that the member reaches

    def owned(self, rank: int) -> range:
        end = self.head + (rank - self.first) * self.row
        start, stop = max(end - self.row, 0), min(end, self.numel)
        return range(start, stop) if start < stop else range(0)


@dataclass(frozen=True)
class BucketPlan:
    """A flat buffer. Member `i` takes `numels[i]` elements from `offsets[i]`, and rank `r` owns row `r`."""

    members: tuple[int, ...]  # indices into the footprints
    offsets: tuple[int, ...]
    numels: tuple[int, ...]
    bounds: Bounds

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    def spread(self, position: int) -> Spread:
        """Rows are equally long, or else no member leaves its own."""
        offset, bounds = self.offsets[position], self.bounds
        first = min(bisect_right(bounds, offset), len(bounds) - 1) - 1
        end = bounds[first + 1]
        return Spread(self.numels[position], first, end - offset, end - bounds[first])

    def gaps(self) -> list[range]:
        """The padding after each member."""
        ends = (*self.offsets[1:], self.numel)
        return [
            range(offset + numel, end)
            for offset, numel, end in zip(self.offsets, self.numels, ends, strict=True)
        ]


def plan_buckets(
    footprints: Sequence[Footprint], ranks: int, capacity: int, block: int = 1
) -> list[BucketPlan]:
    """Buckets of about `capacity` elements, in the order that a backward pass usually fills them.

    Members and rows start between the wire's blocks, so a small gradient never shares one with a large one.
    """
    alignment = math.lcm(block, ROW_ALIGNMENT)
    padded = [_round_up(each.numel, alignment) for each in footprints]
    owners = _choose_owners(footprints, [_round_up(f.load or f.numel, alignment) for f in footprints], ranks)
    plans = []
    for members in sorted(_fill_buckets(footprints, padded, capacity), key=min, reverse=True):
        bounds: Bounds
        if footprints[members[0]].whole:
            members.sort(key=owners.__getitem__)
            rows = [0] * ranks
            for member in members:
                rows[owners[member]] += padded[member]
            bounds = (0, *accumulate(rows))
        else:
            numel = _round_up(sum(padded[member] for member in members), alignment * ranks)
            bounds = even_bounds(numel // ranks, ranks)
        offsets = (0, *accumulate(padded[member] for member in members[:-1]))
        plans.append(BucketPlan(tuple(members), offsets, tuple(footprints[m].numel for m in members), bounds))
    return plans


def default_bucket_bytes(device_type: str, ranks: int) -> int:
    # On two CPU ranks, each bucket costs about 3 ms of Python and wake-ups, which is more than smaller ones
    # gain from the cache. A GPU bucket must be long enough to fill the links, and so must each row of it.
    return max((32 if device_type == "cpu" else 64) << 20, ranks * (128 << 10))


def _fill_buckets(footprints: Sequence[Footprint], padded: list[int], capacity: int) -> Iterator[list[int]]:
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in reversed(range(len(footprints))):
        kind = (footprints[index].whole, footprints[index].dtype, footprints[index].family)
        members, numel = filling.get(kind, ([], 0))
        # A few norms and biases ride with the next matrix: alone they would cost a bucket's latency.
        if numel > capacity // 64 and numel + padded[index] > capacity:
            yield members
            members, numel = [], 0
        members.append(index)
        filling[kind] = members, numel + padded[index]
    yield from (members for members, _ in filling.values())


def _choose_owners(footprints: Sequence[Footprint], padded: Sequence[int], ranks: int) -> dict[int, int]:
    """Gives the largest remaining tensor to the rank that has least of its family."""
    loads: dict[Hashable, list[tuple[int, int]]] = {}
    owners = {}
    for index in sorted((i for i, each in enumerate(footprints) if each.whole), key=lambda i: -padded[i]):
        family = footprints[index].family
        if family not in loads:
            loads[family] = [(0, rank) for rank in range(ranks)]
        load, owners[index] = loads[family][0]
        heapq.heapreplace(loads[family], (load + padded[index], owners[index]))
    return owners


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
