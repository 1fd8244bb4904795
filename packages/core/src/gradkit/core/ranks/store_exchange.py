"""Exchanges between hosts through the c10d store, which works wherever `init_process_group` does."""

import functools
import io
import pickle
import secrets
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from gradkit.core.ranks.team import Team
from gradkit.core.torch_private import default_store
from gradkit.kernels.internal import StateError

T = TypeVar("T")
Merge = Callable[[list[bytes]], bytes]  # it must take its own results too

FAN_IN = 32
MOST_KNOWN = 7  # a counter has eight bytes, and the first counts the uploads
# TCPStore drops the connection at a value over 8 MiB. A group's parts, or one piece, stay near half of that.
_PIECE_BYTES = 4 << 20
_PART_BYTES = _PIECE_BYTES // FAN_IN
_TOKEN_LENGTH = 16
# Keys can be deleted only once all ranks have met. So they do after this many exchanges that did not need it.
MOST_WITHOUT_MEETING = 128


def any_of(rows: list[bytes]) -> bytes:
    """Merges flags, a byte each."""
    return bytes(map(any, zip(*set(rows), strict=True)))


class StoreTree:
    """Ranks meet in groups, and the last of each to come takes its merged value to a group of groups.

    So no rank handles the values of all. The very last files the result. Only `result` waits for others.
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


class StoreExchange:
    """Each rank gives its value and gets the result. Flags that recur cost it one `add` and one `get`.

    All ranks must construct it. One that is `in_background` may block beside other users of the store.
    """

    def __init__(self, team: Team, purpose: str, in_background: bool = False) -> None:
        shared = default_store()
        self._team, self._timeout = team, team.timeout or shared.timeout
        self._count, self._is_unfinished = 0, False
        with self._in_step():
            name = self._fresh_name(shared, team.name_for(purpose))
        self.store = self._connection = dist.PrefixStore(name, shared)
        if in_background:  # a connection serves one request at a time, and a wait is a request
            self._connection = dist.PrefixStore(name, shared.clone())
            self._connection.set_timeout(self._timeout)
        self._tree = StoreTree(team, self._connection)
        self._known: deque[bytes] = deque(maxlen=MOST_KNOWN)  # recent merged flags, alike on all ranks
        self._last_meeting = 0  # the count of the last exchange that is sure to have waited for all ranks
        self._to_delete: list[str] = []

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        return self.gather_objects(list(map(int, values)))

    def gather_objects(self, value: T) -> list[T]:
        """Equal values travel once, and arrive as one object."""
        return list(map(functools.cache(pickle.loads), self.merge_objects([pickle.dumps(value)], _joined)))

    def merge_objects(self, value: T, merge: Callable[[list[T]], T]) -> T:
        def merge_pickles(pickles: list[bytes]) -> bytes:
            return pickle.dumps(merge(list(map(pickle.loads, pickles))))

        with self._in_step():
            merged: T = pickle.loads(self._merged(self._next_key(), pickle.dumps(value), merge_pickles))
            self._tidy(have_met=True)
        return merged

    def any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """A rank that sets every flag knows the result. It files that, and waits for no other."""
        with self._in_step():
            key, merged = self._next_key(), bytes(flags)
            must_meet = self._count - self._last_meeting > MOST_WITHOUT_MEETING
            if all(flags) and not must_meet:
                self._tree.file(key, merged)
            else:
                merged = self._merged(key, merged, any_of, self._known)
            if len(merged) != len(flags):
                raise dist.DistStoreError("another rank was in a different exchange")
            if merged not in self._known:
                self._known.append(merged)
            self._tidy(have_met=must_meet or not all(merged))
        return list(map(bool, merged))

    def _next_key(self) -> str:
        self._count += 1
        return str(self._count)

    def _merged(self, key: str, ours: bytes, merge: Merge, known: Sequence[bytes] = ()) -> bytes:
        result = self._tree.give(key, ours, merge, known)
        return self._tree.result(key) if result is None else result

    def _tidy(self, have_met: bool) -> None:
        """Ranks that have all come to this exchange are done with the earlier ones."""
        if have_met:
            for key in self._to_delete:
                self._connection.delete_key(key)
            self._last_meeting, self._to_delete = self._count, []
        self._to_delete += self._tree.take_made_keys()
        if self._count % self._team.size == self._team.index:
            self._to_delete.append(str(self._count))

    def _fresh_name(self, store: Any, tokens_key: str) -> str:
        """A store can outlive a world, as under torchrun's restarts, and old answers must not pass for new.

        So each rank appends a new token to one key, and the first rank files the name under every token.
        """
        token = secrets.token_hex(_TOKEN_LENGTH // 2)
        store.append(tokens_key, token)
        if self._team.index:
            name = StoreTree(self._team, store).awaited(token).decode()
            store.add(f"{name}/joined", 1)
            return name
        answered, pause, deadline = 0, 0.002, time.monotonic() + self._timeout.total_seconds()
        while store.add(f"{token}/joined", 0) < self._team.size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("timed out")
            tokens = store.get(tokens_key).decode()
            if new := [tokens[at : at + _TOKEN_LENGTH] for at in range(answered, len(tokens), _TOKEN_LENGTH)]:
                store.multi_set(new, [token] * len(new))
            answered, pause = len(tokens), min(1.5 * pause, 0.2)
            time.sleep(pause)
        return token

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """A rank that has missed a result would misread the flags that later ones only refer to."""
        if self._is_unfinished:
            raise StateError(
                f"An earlier exchange among {self._team} failed, so they are out of step. Restart."
            )
        self._is_unfinished = True
        try:
            yield
        except RuntimeError as error:  # a file store raises nothing more precise
            raise StateError(
                f"Not all of {self._team} answered through the c10d store, or the rank that serves it has "
                f"left. Make the same calls on every rank, and end the job with a barrier. ({error})"
            ) from error
        self._is_unfinished = False


def _joined(lists: list[list[bytes]]) -> list[bytes]:
    distinct: dict[bytes, bytes] = {}  # pickle writes one object once
    return [distinct.setdefault(each, each) for values in lists for each in values]
