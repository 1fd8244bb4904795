"""This rank's share of the norms before and after the reduction."""

import math

import torch

from gradkit.core import ArgumentError
from gradkit.norms.internal import Sums, local_power_sums
from gradkit.step.topology import Topology


def sums_around_reduction(topology: Topology) -> list[Sums]:
    """The two norms, and the number of contributions, which merges to the largest that any rank has."""
    ranks = max((buffers.reducing_team.size for buffers in topology.buffers), default=1)
    if ranks == 1 and topology.has_parameters:
        raise ArgumentError(
            "A stage such as NoiseScale compares each rank's own gradient with their sum, so it needs "
            "gradient buffers that reduce over two ranks or more. One process and FSDP2 have none: leave the "
            "stage out. For DDP, use compose()."
        )
    found = [each.around_reduction() for each in topology.buffers if each.reducing_team.size == ranks]
    groups = [[v for each in found for v in each.before], [v for each in found for v in each.after]]
    count = max((each.contributions for each in found), default=0)
    return [
        Sums(local_power_sums(groups, 2.0, topology.participants, topology.device, ()), 2.0),
        Sums(torch.full((1, 2), count, dtype=torch.float64, device=topology.device), math.inf),
    ]
