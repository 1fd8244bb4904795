"""A real TCPStore on loopback, and clients that keep a record of what they ask of it."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from threading import local
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from gradkit.core.ranks import store_exchange, team
from testing import nccl
from testing.fake_world import fake_world
from testing.nccl import LOOPBACK

T = TypeVar("T")

# torch looks up the name of each connection's address until that fails, and a name server may take seconds.
_without_name_server = mock.patch.dict(os.environ, RES_OPTIONS="attempts:0")


class Request(NamedTuple):
    kind: str
    sent: int = 0  # the bytes of its value
    received: int = 0


class Client(dist.Store):
    """Its clones write to the same `requests`. TCPStore sends a `get` as a wait and a read: two requests."""

    def __init__(self, inner: Any, requests: list[Request] | None = None) -> None:
        super().__init__()
        self.inner, self.requests = inner, [] if requests is None else requests
        self._clones: list[Client] = []  # torch does not keep their Python halves alive
        self.set_timeout(inner.timeout)

    def clone(self) -> "Client":
        self._clones.append(Client(self.inner.clone(), self.requests))
        return self._clones[-1]

    def get(self, key: str) -> Any:
        self.inner.set_timeout(self.timeout)
        value = self.inner.get(key)
        self.requests += Request("wait"), Request("get", received=len(value))
        return value

    def set(self, key: str, value: Any) -> None:
        self._ask("set", key, value, sent=len(value))

    def append(self, key: str, value: Any) -> None:
        self._ask("append", key, value, sent=len(value))

    def multi_set(self, keys: list[str], values: list[Any]) -> None:
        self._ask("multi_set", keys, values, sent=sum(map(len, values)))

    def add(self, key: str, value: int) -> Any:
        return self._ask("add", key, value)

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._ask("wait", keys, *timeout)

    def check(self, keys: list[str]) -> Any:
        return self._ask("check", keys)

    def delete_key(self, key: str) -> Any:
        return self._ask("delete_key", key)

    deleteKey = delete_key  # as a PrefixStore calls it

    def _ask(self, kind: str, *arguments: Any, sent: int = 0) -> Any:
        self.requests.append(Request(kind, sent))
        return getattr(self.inner, kind)(*arguments)


serve = _without_name_server(nccl.serve)


@_without_name_server
def connect(port: int, seconds: float = 60) -> Client:
    return Client(dist.TCPStore(LOOPBACK, port, timeout=timedelta(seconds=seconds)))


def largest(requests: Sequence[Request]) -> int:
    return max((max(request.sent, request.received) for request in requests), default=0)


@contextmanager
def with_nccl_alone() -> Iterator[Client]:
    """On real ranks, whose hosts then meet through a new TCPStore that the first one serves."""
    server = serve() if dist.get_rank() == 0 else None
    dist.broadcast(port := torch.tensor(server.port if server else 0), 0)
    client, cache = connect(int(port)), team.world_cache()

    def take_exchanges() -> dict[Any, Any]:
        return {key: cache.pop(key) for key in list(cache) if key[0] == "store exchange"}

    earlier = take_exchanges()
    with (
        mock.patch.object(team.Team, "carries_cpu_tensors", False),
        mock.patch.object(store_exchange, "default_store", return_value=client),
    ):
        yield client
    dist.barrier()
    take_exchanges()
    cache.update(earlier)


class Crowd:
    """Many ranks as threads of this process, each with its own connection. They have no collectives."""

    def __init__(self, size: int, port: int, seconds: float = 60) -> None:
        self.size, self._own, self._stack = size, local(), ExitStack()
        self.clients = [connect(port, seconds) for _ in range(size)]
        self._caches: list[dict[Any, Any]] = [{} for _ in range(size)]
        self._timeout = timedelta(seconds=seconds)

    def __enter__(self) -> "Crowd":
        own, enter = self._own, self._stack.enter_context
        enter(fake_world(self.size))
        for owner, name, value in (
            (team, "world_rank", lambda: getattr(own, "rank", 0)),
            (team, "cache_of_this_world", lambda: self._caches[own.rank]),
            (store_exchange, "default_store", lambda: self.clients[own.rank]),
            (team.Team, "_backends", {"cuda": "nccl"}),
            (team.Team, "timeout", self._timeout),
        ):
            enter(mock.patch.object(owner, name, value))
        self._threads = enter(ThreadPoolExecutor(self.size))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, action: Callable[[team.Team], T]) -> list[T]:
        """On all ranks at once. The clients' records start afresh."""

        def as_rank(rank: int) -> T:
            self._own.rank = rank
            return action(team.Team(range(self.size)))

        for client in self.clients:
            client.requests.clear()
        calls = [self._threads.submit(as_rank, rank) for rank in range(self.size)]
        errors = [call.exception() for call in calls]  # so that all are over before one raises
        for error in filter(None, errors):
            raise error
        return [call.result() for call in calls]

    @property
    def requests(self) -> list[Request]:
        return [request for client in self.clients for request in client.requests]
