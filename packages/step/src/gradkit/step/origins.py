"""Where each shard's random bits start. Replicas must agree on that unasked, whatever else they hold."""

from collections import Counter
from collections.abc import Sequence

from gradkit.core.internal import fingerprint, is_dtensor, layout_of
from gradkit.step.shard import Shard
from gradkit.step.state.regions import region_of


def assign_origins(shards: Sequence[Shard]) -> None:
    """A parameter is known by its shape, and by how many of that shape come before it.

    Ranks may hold different numbers of experts, so slices count apart. A tied weight is in another place
    on each pipeline stage, so it has no number.
    """
    seen: Counter[object] = Counter()
    for shard in in_agreed_order(shards):
        parameter = shard.parameter
        kind = tuple(parameter.shape), () if is_dtensor(parameter) else tuple(shard.slice_coordinates)
        is_tied = layout_of(parameter).tied is not None
        seen[kind] += not is_tied
        first = fingerprint((kind, 0 if is_tied else seen[kind])) + (shard.start or 0)
        shard.origin = (first + _first_element(shard)) % 2**32


def in_agreed_order(shards: Sequence[Shard]) -> list[Shard]:
    """That of their buffers, which have checked that it is the same on all ranks, or else their own."""
    buffers = list(dict.fromkeys(shard.buffers for shard in shards))
    return sorted(shards, key=lambda s: (buffers.index(s.buffers), s.place.number if s.place else 0))


def _first_element(shard: Shard) -> int:
    """Of a DTensor's slice, counted row by row in the whole."""
    place = 0
    if is_dtensor(parameter := shard.parameter) and shard.slice_coordinates:
        for size, runs in zip(parameter.shape, region_of(shard.name, parameter).runs, strict=True):
            place = place * size + (runs[0][0] if runs else 0)
    return place
