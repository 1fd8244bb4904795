"""Small, blocking exchanges between ranks."""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.team import CPU, Team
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
    sent = torch.tensor(values, dtype=torch.int64, device=CPU)
    gathered = sent.repeat(team.size)  # what a back end that moves nothing, such as "fake", leaves
    if team.size > 1 and len(values):
        all_gather_single(gathered, sent, team.host_group)
    return gathered.view(team.size, len(values)).tolist()


def gather_objects(team: Team, value: T) -> list[T]:
    """Every rank's picklable `value`, from host to host."""
    gathered: list[Any] = [value] * team.size
    if team.size > 1 and team.backend(CPU) != "fake":
        dist.all_gather_object(gathered, value, group=team.host_group)
    return gathered


def any_rank(group: dist.ProcessGroup, flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether some rank of a host group has it set."""
    merged = torch.tensor(flags, dtype=torch.uint8, device=CPU)
    dist.all_reduce(merged, dist.ReduceOp.MAX, group)
    return merged.bool().tolist()


def fingerprint(value: object) -> int:
    """An integer that is the same in every process where `repr(value)` is."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")
