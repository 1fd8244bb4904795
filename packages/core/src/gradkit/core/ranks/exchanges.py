"""Small, blocking exchanges between ranks. Hosts use a process group if there is one, or else the store."""

import functools
import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.ranks.scheduling import batch_scheduled_threads
from gradkit.core.ranks.store_exchange import StoreExchange
from gradkit.core.ranks.team import CPU, Team, world_cache
from gradkit.core.torch_private import all_gather_single

T = TypeVar("T")


def gather_values(team: Team, values: Tensor) -> Tensor:
    """Every rank's `values`, stacked in rank order on their device. The host does not wait for a device.

    Gathering, where an all-reduce would do, lets every rank combine the same numbers in the same order. The
    result is bit-identical everywhere, and no NaN is dropped as gloo's MAX drops it.
    """
    if team.size == 1:
        return values[None]
    sent = values.to(team.carrier(values.device)).reshape(-1)
    gathered = sent.new_empty(team.size * len(sent))
    all_gather_single(gathered, sent, team.group)
    return gathered.view(team.size, *values.shape).to(values.device)


def sum_in_place_(team: Team, values: Tensor) -> None:
    """The back end's own all-reduce, for fp32 or wider values on any device."""
    if team.size > 1:
        sent = values.to(team.carrier(values.device))
        dist.all_reduce(sent, group=team.group)
        if sent is not values:
            values.copy_(sent)


def gather_integers(team: Team, values: Sequence[int]) -> list[list[int]]:
    """Every rank's integers, from host to host."""
    if team.size == 1 or not values:
        return [list(values) for _ in team.ranks]
    return _exchange(team).gather_integers(values)


def gather_objects(team: Team, value: T) -> list[T]:
    """Every rank's picklable `value`, from host to host. It must be small, or the same on most ranks."""
    return _exchange(team).gather_objects(value) if _travels(team) else [value] * team.size


def merge_objects(team: Team, value: T, merge: Callable[[list[T]], T]) -> T:
    """`merge` of every rank's `value`, in rank order. It may also get its own results, for runs of ranks."""
    return _exchange(team).merge_objects(value, merge) if _travels(team) else merge([value] * team.size)


def gather_large_objects(team: Team, value: T, receiver: int | None = None) -> list[T]:
    """As `gather_objects`, never through the store. With a `receiver`, the others get an empty list."""
    if _travels(team):
        return GroupExchange(team.host_group).gather_objects(value, receiver)
    return [value] * team.size if receiver in (None, team.index) else []


def any_rank(team: Team, flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether some rank has it set, from host to host. A rank that sets all may not wait."""
    return _exchange(team).any_rank(flags) if team.size > 1 else list(flags)


def fingerprint(value: object) -> int:
    """An integer that is the same in every process where `repr(value)` is."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")


class GroupExchange:
    """Through a process group that takes CPU tensors."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    @property
    def store(self) -> dist.Store:
        return self._group.get_group_store()

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        sent, size = torch.tensor(values, dtype=torch.int64, device=CPU), self._group.size()
        gathered = sent.repeat(size)  # what a back end that moves nothing, such as "fake", leaves
        all_gather_single(gathered, sent, self._group)
        return gathered.view(size, len(values)).tolist()

    def gather_objects(self, value: T, receiver: int | None = None) -> list[T]:
        """torch's own need NumPy. With a `receiver`, only that member gets them."""
        content, group = pickle.dumps(value), self._group
        width = max(length for (length,) in self.gather_integers([len(content)]))
        sent = torch.frombuffer(bytearray(content).ljust(width), dtype=torch.uint8)
        files = [bytearray(width) for _ in range(group.size()) if receiver in (None, group.rank())]
        rows = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
        if receiver is None:
            dist.all_gather(rows, sent, group=group)
            # Equal values arrive as one object, as through the store.
            return list(map(functools.cache(pickle.loads), map(bytes, files)))
        dist.gather(sent, rows or None, group=group, group_dst=receiver)
        return list(map(pickle.loads, files))  # which ignores the padding

    def merge_objects(self, value: T, merge: Callable[[list[T]], T]) -> T:
        return merge(self.gather_objects(value))

    def any_rank(self, flags: Sequence[bool]) -> list[bool]:
        merged = torch.tensor(flags, dtype=torch.uint8, device=CPU)
        dist.all_reduce(merged, dist.ReduceOp.MAX, self._group)
        return merged.bool().tolist()


def background_exchange(team: Team, purpose: str) -> GroupExchange | StoreExchange:
    """One for a background thread, which cannot be matched with any other. All ranks must ask for it."""
    if team.carries_cpu_tensors:
        with batch_scheduled_threads():
            return GroupExchange(team.named_group(purpose, team.backend(CPU)))
    return _through_store(team, purpose, in_background=True)


def _travels(team: Team) -> bool:
    return team.size > 1 and team.backend(CPU) != "fake"


def _exchange(team: Team) -> GroupExchange | StoreExchange:
    # In a job with NCCL alone, a gloo group of our own would often fail to connect.
    return GroupExchange(team.host_group) if team.carries_cpu_tensors else _through_store(team, "hosts")


def _through_store(team: Team, purpose: str, in_background: bool = False) -> StoreExchange:
    key, cache = ("store exchange", team.ranks, purpose), world_cache()
    if key not in cache:
        cache[key] = StoreExchange(team, purpose, in_background)
    exchange: StoreExchange = cache[key]
    return exchange
