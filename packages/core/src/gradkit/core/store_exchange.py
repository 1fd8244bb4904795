"""Exchanges between hosts through the c10d store, which works wherever `init_process_group` does."""

import io
import pickle
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from gradkit.core.team import Team
from gradkit.core.torch_private import default_store
from gradkit.kernels.internal import StateError

T = TypeVar("T")

_TOKEN_LENGTH = 16


class StoreExchange:
    """Each rank files its value, and the last to come files the result: three requests a rank.

    All ranks must construct it. One that is `in_background` may block beside other users of the store.
    """

    def __init__(self, team: Team, purpose: str, in_background: bool = False) -> None:
        self._team, self._count, shared = team, 0, default_store()
        self._timeout = team.timeout or shared.timeout
        name = self._blaming_absent_ranks(lambda: self._fresh_name(shared, team.name_for(purpose)))
        self.store = dist.PrefixStore(name, shared)
        # A connection serves one request at a time, and a wait is a request.
        self._line: Any = dist.PrefixStore(name, shared.clone()) if in_background else self.store

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        return self.gather_objects(list(map(int, values)))

    def gather_objects(self, value: T) -> list[T]:
        def without_repeats(everyones: list[bytes]) -> list[bytes]:
            distinct: dict[bytes, bytes] = {}  # pickle writes one object once
            return [distinct.setdefault(each, each) for each in everyones]

        return list(map(pickle.loads, self._combine(pickle.dumps(value), without_repeats)))

    def any_rank(self, flags: Sequence[bool]) -> list[bool]:
        merged = self._combine(bytes(flags), lambda rows: bytes(map(any, zip(*set(rows), strict=True))))
        return list(map(bool, merged))

    def _combine(self, ours: bytes, combine: Callable[[list[bytes]], T]) -> T:
        self._count += 1
        line, key, size = self._line, str(self._count), self._team.size
        line.append(f"{key}/values", pickle.dumps((self._team.index, ours)))
        if line.add(f"{key}/arrived", 1) < size:
            filed: T = pickle.loads(self._blaming_absent_ranks(lambda: self._awaited(line, f"{key}/result")))
            return filed
        values = io.BytesIO(line.get(f"{key}/values"))
        result = combine([value for _, value in sorted(pickle.load(values) for _ in range(size))])
        line.set(f"{key}/result", pickle.dumps(result))
        for finished in (f"{key}/values", f"{key}/arrived", f"{self._count - 1}/result"):
            line.delete_key(finished)
        return result

    def _fresh_name(self, store: Any, door: str) -> str:
        """A store can outlive a world, as under torchrun's restarts, and old answers must not pass for new.

        So each rank leaves a new token at the door, and the first rank files the name under every token.
        """
        token = secrets.token_hex(_TOKEN_LENGTH // 2)
        store.append(door, token)
        if self._team.index:
            name = self._awaited(store, token).decode()
            store.add(f"{name}/joined", 1)
            return name
        answered, deadline = 0, time.monotonic() + self._timeout.total_seconds()
        while store.add(f"{token}/joined", 0) < self._team.size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("timed out")
            tokens = store.get(door).decode()
            for start in range(answered, len(tokens), _TOKEN_LENGTH):
                store.set(tokens[start : start + _TOKEN_LENGTH], token)
            answered = len(tokens)
            time.sleep(0.005)
        return token

    def _awaited(self, store: dist.Store, key: str) -> bytes:
        store.wait([key], self._timeout)
        return store.get(key)

    def _blaming_absent_ranks(self, waiting: Callable[[], Any]) -> Any:
        try:
            return waiting()
        except RuntimeError as error:  # a file store raises nothing more precise
            raise StateError(
                f"Not all of {self._team} answered through the c10d store, or the rank that serves it has "
                f"left. Make the same calls on every rank, and end the job with a barrier. ({error})"
            ) from error
