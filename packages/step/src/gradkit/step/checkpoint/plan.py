"""From all ranks' claims to the entries of the index. A pure function.

torch's planner cannot do this: it takes all that share a name for replicas, and keeps one without comparing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradkit.step.checkpoint.contents import Claim
from gradkit.step.checkpoint.index import Chunk, Version


@dataclass
class _Copy:
    """One rank's local tensor or object, or the state of one that ZeRO shares out."""

    claim: Claim
    ranks: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    def version(self, ranks: tuple[int, ...] | None = None) -> Version:
        region = self.claim.region
        return Version(region.shape, self.claim.dtype, tuple(sorted(self.chunks)), region.slice, ranks)


def merge_claims(claims_by_rank: Sequence[Sequence[Claim]]) -> dict[str, list[Version]]:
    copies: dict[tuple[str, str], dict[tuple[int, ...], _Copy]] = {}
    for rank, claims in enumerate(claims_by_rank):
        for claim in claims:
            owners = claim.holders.team if claim.is_share and claim.holders.team else (rank,)
            copy = copies.setdefault((claim.key, claim.region.slice), {}).setdefault(owners, _Copy(claim))
            copy.ranks.append(rank)
            copy.chunks += claim.chunks
    entries: dict[str, list[Version]] = {}
    for (key, _), by_owners in copies.items():
        held = list(by_owners.values())
        joined = _joined(held)
        entries.setdefault(key, []).extend([joined] if joined else _kept_apart(held) + _of_leaders(held))
    return entries


def _joined(copies: Sequence[_Copy]) -> Version | None:
    """The one logical value that the copies are shards and replicas of, if there is one."""
    if len({(copy.claim.region.shape, copy.claim.dtype) for copy in copies}) > 1:
        return None
    by_region: dict[object, _Copy] = {}
    for copy in copies:
        if not _are_replicas(by_region.setdefault(copy.claim.region, copy), copy):
            return None
    whole = _Copy(copies[0].claim, chunks=[chunk for copy in by_region.values() for chunk in copy.chunks])
    is_covered_once = sum(math.prod(c.sizes) for c in whole.chunks) == math.prod(whole.claim.region.shape)
    return whole.version() if is_covered_once else None


def _of_leaders(copies: Sequence[_Copy]) -> list[Version]:
    """For any other number of ranks, where training would have dropped all values but the leaders'."""
    leaders = {copy.claim.holders.leader for copy in copies}
    theirs = [copy for copy in copies if leaders.intersection(copy.ranks)]
    joined = _joined(theirs) if len(theirs) == len(leaders) else None
    return [joined] if joined else []


def _are_replicas(one: _Copy, other: _Copy) -> bool:
    ours, theirs = sorted(one.chunks), sorted(other.chunks)
    # Two stages may cut the state of a tied weight at different places, and then hashes say nothing.
    is_cut_alike = [chunk[:2] for chunk in ours] == [chunk[:2] for chunk in theirs]
    return ours == theirs if is_cut_alike else one.claim.holders.tied and other.claim.holders.tied


def _kept_apart(copies: Sequence[_Copy]) -> list[Version]:
    """Each rank gets back its own, or else its ZeRO team's, which may share it out differently next time."""
    copy_of = {rank: copy for copy in copies for rank in copy.claim.holders.team}
    copy_of |= {rank: copy for copy in copies for rank in copy.ranks}
    ranks_of: dict[Version, list[int]] = {}
    for rank, copy in sorted(copy_of.items()):
        ranks_of.setdefault(copy.version(), []).append(rank)
    return [version._replace(ranks=tuple(ranks)) for version, ranks in ranks_of.items()]
