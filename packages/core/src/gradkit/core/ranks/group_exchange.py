"""Exchanges between hosts through a process group that takes CPU tensors."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from gradkit.core.ranks.team import CPU
from gradkit.core.torch_private import all_gather_single

T = TypeVar("T")


class GroupExchange:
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
        else:
            dist.gather(sent, rows or None, group=group, group_dst=receiver)
        if receiver is None:  # equal values arrive as one object, as through the store
            return list(map(functools.cache(pickle.loads), map(bytes, files)))
        return list(map(pickle.loads, files))  # which ignores the padding

    def merge_objects(self, value: T, merge: Callable[[list[T]], T]) -> T:
        return merge(self.gather_objects(value))

    def any_rank(self, flags: Sequence[bool]) -> list[bool]:
        merged = torch.tensor(flags, dtype=torch.uint8, device=CPU)
        dist.all_reduce(merged, dist.ReduceOp.MAX, self._group)
        return merged.bool().tolist()
