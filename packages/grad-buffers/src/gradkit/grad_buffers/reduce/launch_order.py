"""Checking that every rank sends its buckets at the same places among the job's other collectives.

NCCL promises progress only if they do. A rank that lacks a gradient sends that bucket later than the others,
whose streams may by then be waiting for it, while it waits for them in a collective of the model's.
"""

from collections.abc import Callable, Collection
from contextlib import suppress

import torch.distributed as dist

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import PIPELINE_AXIS, Channel, Team, all_channels, launch_counter, warn_caller
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.torch_private import watched_groups

# Ranks along these see the same data, so they lack the same gradients, and cannot wait in a circle.
_SAME_DATA_AXES = ("tp", PIPELINE_AXIS)
_WAY_OUT = (
    "Pass overlap=False. Under ZeRO-2, also let every backward pass reach some parameter of these buffers on "
    "every rank."
)


class LaunchOrder:
    """Counts the other collectives since each send. It does nothing where the order cannot matter."""

    def __init__(self, members: Members, settings: Settings, own: Collection[Channel]) -> None:
        self._device, self._own = members.device, own
        sends = settings.sends_in_backward and not settings.static_graph
        self.matters = sends and settings.bucket_team.backend(self._device) == "nccl"
        meshes = [settings.mesh, *(mesh for layout in {m.layout for m in members} for mesh in layout.meshes)]
        self._harmless = {m.team(axis) for m in meshes for axis in _SAME_DATA_AXES if axis in m.axis_names}
        self._counters: dict[str, Callable[[], int] | None] = {}
        self._at_sends: list[int] = []
        self._is_crowded = self._has_warned = False
        self.may_warn = True

    def note_send(self, is_first_of_round: bool) -> None:
        if self.matters:
            self._at_sends.append(count := self._count())
            self._is_crowded |= not is_first_of_round and count != self._at_sends[-2]

    def places(self) -> list[int]:
        """Of the sends among the other collectives. They must be the same on all ranks."""
        now = self._count()
        return [now - count for count in self._at_sends if count != now]

    def check(self, ranks_differ: bool) -> None:
        if ranks_differ:
            raise StateError(
                "The ranks had different gradients, and so sent their buckets at different places among "
                f"other collectives, which can deadlock on NCCL. {_WAY_OUT}"
            )
        if self._is_crowded and self.may_warn and not self._has_warned:
            self._has_warned = True
            warn_caller(
                "Other collectives run between these buffers' buckets. On NCCL that can deadlock in a step "
                "in which the ranks use different parameters. If they never do, pass static_graph=True. "
                f"If they may: {_WAY_OUT}"
            )

    def restart(self) -> None:
        self._at_sends.clear()

    def _count(self) -> int:
        others = (c for c in all_channels() if c not in self._own and c.device.type == self._device.type)
        total = sum(c.operations for c in others if c.backend == "nccl" and c.team not in self._harmless)
        for group in watched_groups():
            if group.group_name not in self._counters:
                self._counters[group.group_name] = self._counter_of(group)
            total += counter() if (counter := self._counters[group.group_name]) else 0
        return total

    def _counter_of(self, group: dist.ProcessGroup) -> Callable[[], int] | None:
        team = Team.of(group)
        with suppress(ArgumentError):  # it does not serve the device
            is_gradkits = any(group in channel.groups for channel in all_channels())
            is_other = not is_gradkits and team.size > 1 and team not in self._harmless
            if is_other and team.backend(self._device) == "nccl":
                return launch_counter(group, self._device)
        return None
