"""Which ranks hold copies of each weight, said as labels that each rank works out alone."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.core.internal import Participants, Team, layout_of, local_tensor
from gradkit.step.origins import in_agreed_order
from gradkit.step.shard import Shard, is_plain


def weights_by_replica(
    shards: Sequence[Shard], participants: Participants
) -> dict[str, list[tuple[str, Tensor]]]:
    """A tied weight is listed twice: for its pipeline stage's replicas, and for the ranks that it ties."""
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
