"""What a benchmark consists of."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.tools.errors import CommandError

Run = Callable[[], object]

OURS = "gradkit"
YOURS = "yours"  # a user's own kernel, which stands first in gradkit's place

# Workloads log here what they are about to do, and `progress.py` shows it. Rounds, which can be very short,
# are DEBUG. Going through a logger keeps workloads free of rich, which `gpu_check.py` may lack.
ACTIVITY = logging.getLogger(__name__)
ACTIVITY.setLevel(logging.DEBUG)
ACTIVITY.propagate = False


class Numerics(NamedTuple):
    wire: str  # the dtype in which gradients travel
    precision: str  # of weights, sums of gradients and the optimizer's state


@dataclass
class Workload:
    """One job, and several ways to do it. The first contender is gradkit's, and ratios are to it."""

    name: str
    contenders: dict[str, Run]
    error_of: Callable[[str], float]  # runs a contender once, and gives its relative error against fp64
    tolerance: float
    peer_tolerance: float = 0.02  # a peer has to do the same job, not to be as exact
    lossy: dict[str, float] = field(default_factory=dict)  # the tolerances of contenders with a narrow wire
    nbytes: int | None = None  # that must be read plus written, or sent
    before: Run = lambda: None  # untimed, ahead of every run
    prepare: dict[str, Run] = field(default_factory=dict)  # in place of `before`, for those contenders
    after: Run = lambda: None  # untimed, behind every run
    yardstick: Run | None = None  # moves `nbytes` at the limit of the memory
    bytes_per_parameter: dict[str, float] = field(default_factory=dict)
    collectives: dict[str, int] = field(default_factory=dict)  # of one run
    numerics: dict[str, Numerics] = field(default_factory=dict)

    def check(self, contender: str) -> None:
        error = self.error_of(contender)
        tolerance = self.tolerance if contender.startswith(OURS) else max(self.tolerance, self.peer_tolerance)
        tolerance = self.lossy.get(contender, tolerance)
        if not error <= tolerance:
            raise CommandError(
                f"{self.name}: {contender} is off by {error:.5g}, and {tolerance:.5g} is allowed. "
                "A wrong result is not timed."
            )


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a share of the largest expected value. NaN if anything is."""
    differences = [
        (ours.detach().double() - exact).abs().max() for ours, exact in zip(found, expected, strict=True)
    ]
    return float(
        torch.stack(differences).max() / torch.stack([exact.abs().max() for exact in expected]).max()
    )


def worst(*errors: float) -> float:
    """Unlike Python's `max`, it keeps a NaN."""
    return float(torch.tensor(errors, dtype=torch.float64).max())
