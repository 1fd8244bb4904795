"""Sets of ranks, and the process groups that serve them."""

import functools
import hashlib
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradkit.core.torch_private import cache_of_this_world, create_group, timeout_of
from gradkit.kernels.internal import ArgumentError, StateError

CPU = torch.device("cpu")


def world_cache() -> dict[Any, Any]:
    """A dictionary that ends with the default process group."""
    assert dist.group.WORLD is not None
    return cache_of_this_world()


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def explaining_gloo() -> Iterator[None]:
    """Surrounds the creation of a gloo group, which connects at once."""
    try:
        yield
    except RuntimeError as error:
        raise StateError(
            "gloo, which carries CPU tensors between the ranks, could not connect them. It takes the address "
            "of the node's name, and ignores NCCL_SOCKET_IFNAME. If all ranks made this call, set "
            f"GLOO_SOCKET_IFNAME to an interface on which the nodes reach each other. ({error})"
        ) from error


class Team:
    """Some ranks, this one among them. Teams of the same ranks are equal, whatever mesh they come from."""

    _group: "weakref.ref[dist.ProcessGroup] | None" = None  # older pickles lack it

    def __init__(self, ranks: Iterable[int], group: dist.ProcessGroup | None = None) -> None:
        self.ranks = tuple(ranks)  # global ranks, in the order of the group's own
        self.members = frozenset(self.ranks)
        self.size = len(self.ranks)
        self.index = self.ranks.index(world_rank())
        # Weak, since torch keeps a group until it is destroyed, and layouts and caches keep teams for longer.
        self._group = None if group is None else weakref.ref(group)

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Team":
        """The ranks of a process group. None is the world, or this process if there is no world."""
        if group is None and not dist.is_initialized():
            return cls.alone()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"Expected a process group that rank {world_rank()} is in, not {group!r}.")
        return cls(dist.get_process_group_ranks(group), group)

    @classmethod
    def alone(cls) -> "Team":
        return cls([world_rank()])

    @property
    def group(self) -> dist.ProcessGroup:
        """The team's process group. If it has to be created, every member must ask for it."""
        if self._group is None:
            world = self._parent
            is_world = self.ranks == tuple(range(world.size()))
            group = world if is_world else self.named_group("shared", dist.get_backend(world))
            self._group = weakref.ref(group)
        return self._parent

    @property
    def carries_cpu_tensors(self) -> bool:
        """False in a job with NCCL alone."""
        return "cpu" in self._backends

    @property
    def host_group(self) -> dist.ProcessGroup:
        """A group for CPU tensors. Beside NCCL it is our own, since `dcp.async_save` takes the world's."""
        is_the_only_one = self.carries_cpu_tensors and len(set(self._backends.values())) == 1
        return self.group if is_the_only_one else self.named_group("host", self.backend(CPU))

    def name_for(self, purpose: str) -> str:
        return f"gradkit-{purpose}-{hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:16]}"

    def named_group(self, purpose: str, backend: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
        """The process group that these ranks keep for one purpose, created on first use."""
        name, groups = self.name_for(purpose), world_cache()
        if name not in groups:
            with explaining_gloo() if "gloo" in backend else nullcontext():
                groups[name] = create_group(self.ranks, backend, name, timeout or self.timeout)
        group: dist.ProcessGroup = groups[name]
        return group

    @property
    def timeout(self) -> timedelta | None:
        """That of the group that the user gave, or of the world."""
        return timeout_of(self._parent)

    def backend(self, device: torch.device) -> str:
        """The back end that carries tensors of `device` between these ranks."""
        if device.type in self._backends:
            return self._backends[device.type]
        if device.type == "cpu":
            return "gloo"
        if "fake" in self._backends.values():
            return "fake"
        raise ArgumentError(
            f"The process group serves {sorted(self._backends)} tensors, not {device.type} ones. "
            "Move the model, or start the group with a back end for its device."
        )

    def carrier(self, device: torch.device) -> torch.device:
        """The device on which small values from `device` travel.

        It leads every rank to the same back end, even one that holds nothing or has offloaded to the CPU.
        """
        backends = self._backends
        is_cpu_beside_others = device.type == "cpu" and len(set(backends.values())) > 1
        if device.type == "meta" or (device.type in backends and not is_cpu_beside_others):
            return device
        for kind in backends:
            module = torch.get_device_module(kind)
            if kind != "cpu" and (module.is_available() or "cpu" not in backends):
                return torch.device(kind, module.current_device())
        return CPU

    @property
    def _parent(self) -> dist.ProcessGroup:
        """The team's own group if it has one yet, or else the world's."""
        group = dist.group.WORLD if self._group is None else self._group()
        if group is not None:
            return group
        if self._group is None:
            raise ArgumentError("There is no process group. Call torch.distributed.init_process_group first.")
        raise StateError(
            f"The process group of {self} was destroyed. Build the mesh, and set layouts, again."
        )

    @functools.cached_property
    def _backends(self) -> dict[str, str]:
        return dict(pair.split(":") for pair in dist.get_backend_config(self._parent).split(","))

    def __le__(self, other: "Team") -> bool:
        return self is other or self.members <= other.members

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Team) and self.members == other.members)

    def __hash__(self) -> int:
        return hash(self.members)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_group": None}  # a layout is pickled with its tensor, and a group cannot be

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self.ranks[:8]))
        return f"ranks [{shown}{', ...' if self.size > 8 else ''}]"


def are_orthogonal(teams: Iterable[Team]) -> bool:
    """Whether the teams meet only at this rank, as different axes of one mesh do."""
    teams = list(teams)
    everyone = frozenset[int]().union(*(team.members for team in teams))
    return not teams or len(everyone) - 1 == sum(team.size - 1 for team in teams)


def widest(teams: Iterable[Team]) -> list[Team]:
    distinct = [team for team in dict.fromkeys(teams) if team.size > 1]
    return [team for team in distinct if not any(team is not other and team <= other for other in distinct)]
