"""Which ranks share a node."""

import os
import socket
from collections.abc import Hashable, Sequence

import torch.distributed as dist

from gradkit.core.ranks.agreement import fingerprint, gather_integers
from gradkit.core.ranks.team import Team
from gradkit.kernels.internal import ArgumentError

# How many consecutive ranks each node has, or a label for each rank of the world.
Hosts = int | Sequence[Hashable]


def ranks_by_node(team: Team, hosts: Hosts | None) -> list[list[int]]:
    """For each node, the places in `team` of its ranks. Without `hosts`, the ranks ask each other."""
    labels: Sequence[Hashable]
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if hosts is None:
        # torchrun's node number tells apart containers and network namespaces that share a name.
        ours = fingerprint((socket.gethostname(), os.environ.get("GROUP_RANK")))
        labels = [label for (label,) in gather_integers(team, [ours])]
    elif type(hosts) is int and hosts > 0:
        labels = [rank // hosts for rank in team.ranks]
    elif isinstance(hosts, Sequence) and not isinstance(hosts, str) and len(hosts) == world_size:
        labels = [hosts[rank] for rank in team.ranks]
    else:
        raise ArgumentError(
            f"hosts must be the number of ranks on each node, or one label for each of the "
            f"{world_size} ranks of the world, not {hosts!r}."
        )
    places: dict[Hashable, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    return list(places.values())
