"""What each rank has to save, and how the pieces of all ranks make up the entries of the index.

Listing the contents is quick. Cutting and hashing them can wait until training goes on. torch's planner
cannot merge the pieces: it takes all that share a name for replicas, and keeps one without comparing.
"""

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.index import Chunk, Version, dtype_name
from gradkit.step.checkpoint.loadable import encoded, plain_values
from gradkit.step.checkpoint.staging import snapshot_of
from gradkit.step.shards.region import Region

# By a hash of their content, so that equal ones are written once and different ones never merge.
Blobs = dict[str, Tensor | bytes]


class Holders(NamedTuple):
    team: tuple[int, ...] = ()  # the ranks among which ZeRO shares out this optimizer state
    tied: bool = False
    leader: int | None = None  # the rank whose value of this module buffer all replicas go on from


ALONE = Holders()


class Piece(NamedTuple):
    """What one rank has of the value of a key."""

    region: Region
    holders: Holders
    dtype: str | None  # None for an object
    chunks: tuple[Chunk, ...]


@dataclass
class _Listed:
    keys: Sequence[str]
    content: Tensor | bytes | Callable[[], bytes]
    region: Region
    holders: Holders
    is_computed: bool = False  # whether its values are known to come from floating-point arithmetic


class Contents:
    def __init__(self) -> None:
        self._listed: list[_Listed] = []

    def add_tensor(
        self, keys: Sequence[str], values: Tensor, region: Region, holders: Holders, is_computed: bool = False
    ) -> None:
        self._listed.append(_Listed(keys, plain_values(values, keys[0]), region, holders, is_computed))

    def add_object(
        self,
        keys: Sequence[str],
        value: Any,
        what: str,
        holders: Holders = ALONE,
        slice: str = "",
        later: bool = False,
    ) -> None:
        """`later` is for plain data that nobody else holds, which need not be encoded now."""
        encode = functools.partial(encoded, value, what)
        self._listed.append(_Listed(keys, encode if later else encode(), Region.whole((), slice), holders))

    def take_snapshot(self, owner: nn.Module | None) -> None:
        """From here on, nothing that training does changes the contents."""
        listed: list[Any] = [each for each in self._listed if isinstance(each.content, Tensor)]
        copies = snapshot_of([each.content for each in listed], [each.is_computed for each in listed], owner)
        for each, copy in zip(listed, copies, strict=True):
            each.content = copy

    def hashed(self) -> tuple[dict[str, Piece], Blobs]:
        pieces: dict[str, Piece] = {}
        blobs: Blobs = {}

        def keep(content: Tensor | bytes) -> str:
            name = _hash_of(content)
            blobs.setdefault(name, content)
            return name

        for each in self._listed:
            content = each.content() if callable(each.content) else each.content
            if isinstance(content, bytes):
                piece = Piece(each.region, each.holders, None, (Chunk((), (), keep(content)),))
            else:
                boxes = each.region.boxes(content)
                chunks = tuple(Chunk(box.offsets, tuple(box.values.shape), keep(box.values)) for box in boxes)
                piece = Piece(each.region, each.holders, dtype_name(content.dtype), chunks)
            for key in each.keys:
                if pieces.setdefault(key, piece) != piece:  # an optimizer may list a parameter twice
                    raise CheckpointError(f"Different values would share the name {key}. Rename one of them.")
        return pieces, blobs


def on_host(values: Tensor) -> Tensor:
    return values.resolve_conj().resolve_neg().contiguous().cpu()


def _hash_of(content: Tensor | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:32]
    host = on_host(content)
    digest = hashlib.sha256(f"{host.dtype}{tuple(host.shape)}".encode())
    digest.update((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))  # needs no NumPy, and no copy
    return digest.hexdigest()[:32]


@dataclass
class _Copy:
    """One rank's local tensor or object, or the state of one that ZeRO shares out."""

    first: Piece
    ranks: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    def version(self) -> Version:
        region = self.first.region
        return Version(region.shape, self.first.dtype, tuple(sorted(self.chunks)), region.slice, None)


def merged(pieces_by_rank: Sequence[Mapping[str, Piece]]) -> dict[str, list[Version]]:
    """The entries of the index."""
    copies: dict[tuple[str, str], dict[tuple[int, ...], _Copy]] = {}
    for rank, pieces in enumerate(pieces_by_rank):
        for key, piece in pieces.items():
            owners = piece.holders.team if piece.holders.team and piece.region.span is not None else (rank,)
            copy = copies.setdefault((key, piece.region.slice), {}).setdefault(owners, _Copy(piece))
            copy.ranks.append(rank)
            copy.chunks += piece.chunks
    entries: dict[str, list[Version]] = {}
    for (key, _), by_owners in copies.items():
        held = list(by_owners.values())
        entries.setdefault(key, []).extend(_joined(held) or _kept_apart(held) + _of_leaders(held))
    return entries


def _joined(copies: Sequence[_Copy]) -> list[Version]:
    """The one logical value that the copies are shards and replicas of, if there is one."""
    if len({(copy.first.region.shape, copy.first.dtype) for copy in copies}) > 1:
        return []
    by_runs: dict[object, _Copy] = {}
    for copy in copies:
        if not _are_replicas(by_runs.setdefault(copy.first.region.runs, copy), copy):
            return []
    whole = _Copy(copies[0].first, chunks=[chunk for copy in by_runs.values() for chunk in copy.chunks])
    is_covered_once = sum(math.prod(c.sizes) for c in whole.chunks) == math.prod(whole.first.region.shape)
    return [whole.version()] if is_covered_once else []


def _are_replicas(one: _Copy, other: _Copy) -> bool:
    ours, theirs = sorted(one.chunks), sorted(other.chunks)
    # Two stages may cut the state of a tied weight at different places, and then hashes say nothing.
    is_cut_alike = [(c.offsets, c.sizes) for c in ours] == [(c.offsets, c.sizes) for c in theirs]
    return ours == theirs if is_cut_alike else one.first.holders.tied and other.first.holders.tied


def _kept_apart(copies: Sequence[_Copy]) -> list[Version]:
    """Each rank gets back its own, or else its ZeRO team's, which may share it out differently next time."""
    copy_of = {rank: copy for copy in copies for rank in copy.first.holders.team}
    copy_of |= {rank: copy for copy in copies for rank in copy.ranks}
    ranks_of: dict[Version, list[int]] = {}
    for rank, copy in sorted(copy_of.items()):
        ranks_of.setdefault(copy.version(), []).append(rank)
    return [version._replace(ranks=tuple(ranks)) for version, ranks in ranks_of.items()]


def _of_leaders(copies: Sequence[_Copy]) -> list[Version]:
    """For any other number of ranks, where training would have dropped all values but the leaders'."""
    leaders = {copy.first.holders.leader for copy in copies}
    theirs = [copy for copy in copies if leaders.intersection(copy.ranks)]
    return _joined(theirs) if len(theirs) == len(leaders) else []
