"""What the ranks that hold copies of a weight must agree on, each working it out alone."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from gradkit.core.internal import Participants, Team, fingerprint, is_dtensor, layout_of, local_tensor
from gradkit.step.shards.region import region_of
from gradkit.step.shards.shard import Shard, is_plain


def assign_random_offsets(shards: Sequence[Shard]) -> None:
    """Replicas must round alike unasked, whatever else they hold.

    A parameter is known by its shape, and by how many of that shape come before it.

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
        shard.random_offset = (first + _first_element(shard)) % 2**32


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


def weights_by_replica(
    shards: Sequence[Shard], participants: Participants
) -> dict[str, list[tuple[str, Tensor]]]:
    """The weights under labels, which are the same on the ranks that hold copies.

    A tied weight is listed twice: for its pipeline stage's replicas, and for the ranks that it ties.
    """
    place = participants.pipeline.index if participants.pipeline else 0
    ways_to_cut: dict[tuple[Team, ...], int] = {}  # replicas have other teams, in the same order
    labelled: dict[str, list[tuple[str, Tensor]]] = {}
    for shard in in_agreed_order(shards):
        if not is_plain(shard.parameter):
            continue
        layout, coordinates = layout_of(shard.parameter), shard.slice_coordinates
        way = ways_to_cut.setdefault(tuple(cut.team for cut in layout.cuts), len(ways_to_cut))
        labels = [f"pipeline stage {place}" + (f", cut {way}, slice {coordinates}" if coordinates else "")]
        if layout.tied is not None:
            labels.append(f"tied on {sorted(layout.tied.ranks)}, shape {list(shard.parameter.shape)}")
        for label in labels:
            labelled.setdefault(label, []).append((shard.name, local_tensor(shard.parameter).detach()))
    return labelled
