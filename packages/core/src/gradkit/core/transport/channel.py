"""Communicators that carry nothing but one owner's traffic."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.ranks.exchanges import fingerprint, gather_integers
from gradkit.core.ranks.neighbours import Neighbours
from gradkit.core.ranks.team import Team, world_cache
from gradkit.core.transport.lanes import Pending, ThreadLane, lane_for

T = TypeVar("T")

_UNAVAILABLE = -1
_CHANNELS = "channels"


class Channel:
    """A lane and process groups of its own, so that its collectives cannot cross those of the model."""

    def __init__(self, team: Team, device: torch.device, name: str) -> None:
        self.device, self.backend, self.timeout = device, team.backend(device), team.timeout
        self.team, self.name = team, name
        self._lane = lane_for(device)
        self._owner: Callable[[], object] = lambda: None
        self._jobs = 0
        self._last: Pending[Any] | None = None
        self.groups: set[dist.ProcessGroup] = set()  # those that its owners have asked for
        # Each counts once on every rank, though the number of its collectives depends on the rank's rows.
        self.operations = 0

    def group_of(self, team: Team, suffix: str = "") -> dist.ProcessGroup:
        """The channel's own process group for some of its ranks. Each suffix gives another."""
        group = team.named_group(self.name + suffix, self.backend, self.timeout)
        self.groups.add(group)
        return group

    def submit(self, job: Callable[[], T], tensors: Sequence[Tensor] = ()) -> Pending[T]:
        """`tensors` are those of the caller's that the job reads or writes. They live until it is over."""
        self._jobs += 1
        self._last = pending = self._lane.submit(job, tensors)
        return pending

    def communicate(self, job: Callable[[], T], tensors: Sequence[Tensor]) -> Pending[T]:
        """Submits a job that launches collectives."""
        self.operations += 1
        return self.submit(job, tensors)

    def communicate_among(
        self, neighbours: Neighbours, job: Callable[[], T], may_run_here: bool
    ) -> Pending[T]:
        """The same on a CPU, where all its ranks are these neighbours."""
        assert isinstance(self._lane, ThreadLane)
        self.operations, self._jobs = self.operations + 1, self._jobs + 1
        self._last = pending = self._lane.submit_among(neighbours, job, may_run_here)
        return pending

    def after_jobs(self, action: Callable[[], object]) -> None:
        """Runs `action` once the host has issued all jobs so far, whether they failed or not."""
        if isinstance(self._last, Future):
            self._last.add_done_callback(lambda _: action())
        else:
            action()

    def release(self) -> None:
        self._owner = lambda: None

    def reuse_token(self) -> int:
        """Equal on all ranks only if the channel is free and they left it in step."""
        if self._owner() is not None:
            return _UNAVAILABLE
        try:
            if self._last is not None:
                if not self._last.ends_within(0):
                    return _UNAVAILABLE
                self._last.wait()
        except Exception:  # its owner was told
            return _UNAVAILABLE
        return self._jobs


def all_channels() -> list[Channel]:
    return [channel for alike in world_cache().get(_CHANNELS, {}).values() for channel in alike]


def open_channel(team: Team, device: torch.device, owner: object) -> Channel:
    """A channel for as long as `owner` lives. All ranks of the team must call it.

    Channels are reused, never destroyed: ranks collect their garbage at different times, and destroying a
    communicator is itself a collective.
    """
    kind = (team.ranks, device.type, team.backend(device))
    channels: list[Channel] = world_cache().setdefault(_CHANNELS, {}).setdefault(kind, [])
    wanted = device, team.timeout
    ours = [c.reuse_token() if (c.device, c.timeout) == wanted else _UNAVAILABLE for c in channels]
    tokens = zip(*gather_integers(team, ours), strict=True)
    free = (c for c, seen in zip(channels, tokens, strict=True) if len(set(seen)) == 1 and seen[0] >= 0)
    channel = next(free, None)
    if channel is None:
        channel = Channel(team, device, f"{fingerprint(kind):x}-{len(channels)}")
        channels.append(channel)
    channel._owner = weakref.ref(owner)
    return channel
