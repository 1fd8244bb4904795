"""What one rank knows during one check, and what it finds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.tools.bench.harness.timing import SplitResult


class Comparison(NamedTuple):
    what: str
    error: float
    allowed: float

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed  # never for a NaN


@dataclass
class Trial:
    """A wrong result is recorded, not raised, so that the ranks stay in step and go on to show the rest."""

    device: torch.device
    rank: int
    ranks: int
    folder: Path  # empty, and the same on all ranks
    short: bool  # toy sizes
    comparisons: list[Comparison] = field(default_factory=list)
    timings: list[SplitResult] = field(default_factory=list)

    def at_most(self, what: str, error: float, allowed: float) -> None:
        self.comparisons.append(Comparison(what, error, allowed))

    def holds(self, what: str, condition: bool) -> None:
        self.at_most(what, 0 if condition else math.inf, 0)

    def near(self, what: str, found: Tensor, exact: Tensor | float, allowed: float) -> None:
        """The distance as a share of the exact value, both in the 2-norm."""
        found, exact = found.detach().cpu().double(), torch.as_tensor(exact, dtype=torch.float64).detach()
        if found.shape != exact.shape:
            self.holds(f"{what} has the shape {tuple(exact.shape)}, not {tuple(found.shape)}", False)
            return
        distance = (found - exact).norm()
        self.at_most(what, float(distance / exact.norm()) if distance else 0.0, allowed)

    def same_on_all_ranks(self, what: str, tensors: Mapping[str, Tensor]) -> None:
        ours = torch.cat([tensor.detach().flatten() for tensor in tensors.values()])
        first = ours.clone()
        dist.broadcast(first, 0)
        self.holds(f"{what} has the same bits as on rank 0", torch.equal(ours, first))


class Check(NamedTuple):
    name: str
    run: Callable[[Trial], None]  # pickled, so a function of a module or a `partial` of one
    needs_gpu: bool = False
    spoils_ranks: bool = False  # the next check gets fresh ones
