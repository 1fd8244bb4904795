"""Merging one value of each rank in the c10d store, so that no rank handles the values of all."""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradkit.core.ranks.team import Team

Merge = Callable[[list[bytes]], bytes]  # it must take its own results too

FAN_IN = 32
MOST_KNOWN = 7  # a counter has eight bytes, and the first counts the uploads
# TCPStore drops the connection at a value over 8 MiB. A group's parts, or one piece, stay near half of that.
_PIECE_BYTES = 4 << 20
_PART_BYTES = _PIECE_BYTES // FAN_IN


def any_of(rows: list[bytes]) -> bytes:
    """Merges flags, a byte each."""
    return bytes(map(any, zip(*set(rows), strict=True)))


class StoreTree:
    """Ranks meet in groups, and the last of each to come takes its merged value to a group of groups.

    The last of all files the result. Only `result` waits for other ranks.
    """

    def __init__(self, team: Team, store: Any) -> None:
        self._team, self._store, self._timeout = team, store, team.timeout or store.timeout
        self._made: list[str] = []

    def give(self, key: str, value: bytes, merge: Merge, known: Sequence[bytes] = ()) -> bytes | None:
        """Returns the result to the rank that completes it. `merge` gets the values in rank order.

        All ranks must give the same `known`. Such a value is only counted, and merged once, out of order.
        """
        for group, place, members in self._groups(key):
            if (values := self._meet(group, place, members, value, known)) is None:
                return None
            value = merge(values)
        self.file(key, value)
        return value

    def file(self, key: str, result: bytes) -> None:
        """Also for a rank that knows the result without the others. The caller sees to deleting `key`."""
        self._store.set(key, pickle.dumps(self._packed(key, result)))

    def result(self, key: str) -> bytes:
        return self._unpacked(pickle.loads(self.awaited(key)))

    def awaited(self, key: str) -> bytes:
        if self._timeout != self._store.timeout:  # `get` waits too, but only for as long as the store says
            self._store.wait([key], self._timeout)
        value: bytes = self._store.get(key)
        return value

    def has_begun(self, key: str) -> bool:
        """Whether there is a result, or one of this rank's groups is waiting for it."""
        return any(self._store.check([each]) for each in (key, *(group for group, _, _ in self._groups(key))))

    def take_made_keys(self) -> list[str]:
        """Those that this rank has made since it last asked, and is to delete once no rank needs them."""
        made, self._made = self._made, []
        return made

    def _groups(self, key: str) -> Iterator[tuple[str, int, int]]:
        """From this rank upwards: each group's key, the place in it, and how many it has."""
        place, count = self._team.index, self._team.size
        while count > 1:
            number, place = divmod(place, FAN_IN)
            yield f"{key}/{number}-of-{count}", place, min(FAN_IN, count - number * FAN_IN)
            place, count = number, -(-count // FAN_IN)

    def _meet(
        self, group: str, place: int, members: int, value: bytes, known: Sequence[bytes]
    ) -> list[bytes] | None:
        """The group's values, if this rank is the last to come."""
        store, parts = self._store, f"{group}/parts"
        byte = known.index(value) + 1 if value in known else 0
        if not byte:
            store.append(parts, pickle.dumps((place, self._packed(f"{group}/{place}", value))))
        uploads, *counts = store.add(group, 1 << 8 * byte).to_bytes(1 + MOST_KNOWN, "little")
        arrived = uploads + sum(counts)
        if arrived == 1:
            self._made.append(group)
        if uploads == 1 and not byte:
            self._made.append(parts)
        if arrived < members:
            return None
        file = io.BytesIO(store.get(parts) if uploads else b"")
        uploaded = [self._unpacked(part) for _, part in sorted(pickle.load(file) for _ in range(uploads))]
        return uploaded + [known[at] for at, count in enumerate(counts) if count]

    def _packed(self, name: str, value: bytes) -> bytes | list[str]:
        """Compressed. One that is still large goes in pieces, and their keys stand for it."""
        packed = zlib.compress(value)
        if len(packed) <= _PART_BYTES:
            return packed
        starts = {f"{name}/from-{start}": start for start in range(0, len(packed), _PIECE_BYTES)}
        for key, start in starts.items():
            self._store.set(key, packed[start : start + _PIECE_BYTES])
        self._made += starts
        return list(starts)

    def _unpacked(self, packed: bytes | list[str]) -> bytes:
        return zlib.decompress(
            packed if isinstance(packed, bytes) else b"".join(map(self._store.get, packed))
        )
