"""Exchanges between hosts through the c10d store, which works wherever `init_process_group` does."""

import functools
import pickle
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from gradkit.core.ranks.store_tree import MOST_KNOWN, Merge, StoreTree, any_of
from gradkit.core.ranks.team import Team
from gradkit.core.torch_private import default_store
from gradkit.kernels.internal import StateError

T = TypeVar("T")

_TOKEN_LENGTH = 16
# Keys can be deleted only once all ranks have met. So they do after this many exchanges that did not need it.
MOST_WITHOUT_MEETING = 128


class StoreExchange:
    """Each rank gives its value and gets the result. Flags that recur cost it one `add` and one `get`.

    All ranks must construct it. One that is `in_background` may block beside other users of the store.
    """

    def __init__(self, team: Team, purpose: str, in_background: bool = False) -> None:
        self._team, self._count, shared = team, 0, default_store()
        self._timeout, self._is_unfinished = team.timeout or shared.timeout, False
        with self._in_step():
            name = self._fresh_name(shared, team.name_for(purpose))
        self.store = self._line = dist.PrefixStore(name, shared)
        if in_background:  # a connection serves one request at a time, and a wait is a request
            self._line = dist.PrefixStore(name, shared.clone())
            self._line.set_timeout(self._timeout)
        self._tree = StoreTree(team, self._line)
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
                self._line.delete_key(key)
            self._last_meeting, self._to_delete = self._count, []
        self._to_delete += self._tree.take_made_keys()
        if self._count % self._team.size == self._team.index:
            self._to_delete.append(str(self._count))

    def _fresh_name(self, store: Any, door: str) -> str:
        """A store can outlive a world, as under torchrun's restarts, and old answers must not pass for new.

        So each rank leaves a new token at the door, and the first rank files the name under every token.
        """
        token = secrets.token_hex(_TOKEN_LENGTH // 2)
        store.append(door, token)
        if self._team.index:
            name = StoreTree(self._team, store).awaited(token).decode()
            store.add(f"{name}/joined", 1)
            return name
        answered, pause, deadline = 0, 0.002, time.monotonic() + self._timeout.total_seconds()
        while store.add(f"{token}/joined", 0) < self._team.size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("timed out")
            tokens = store.get(door).decode()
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
