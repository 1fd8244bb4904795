"""What the benchmarks of a user's rule and of a user's kernel share."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradkit.tools.bench.harness.memory_limit import Traffic, memory_yardstick
from gradkit.tools.bench.harness.timing import YARDSTICK
from gradkit.tools.bench.harness.workload import ACTIVITY, Run, Workload
from gradkit.tools.bench.own.failures import FailedCheck
from gradkit.tools.bench.workloads.case import COMPILED, Case

EAGER = "eager torch"

# Checked beside the timed size, which mostly fills every vector, block and thread's share exactly.
RAGGED_LENGTHS = 1, 7, 63, 1000, 4099, 33001


class Entries(ABC):
    """The tensors of one workload, and each way to run on them."""

    @abstractmethod
    def checked(self, contender: str) -> Run:
        """Raises `FailedCheck` if the contender is wrong, or crashes."""

    @abstractmethod
    def restore(self) -> None:
        """Undoes what a run did to its inputs, which could otherwise drift to slow denormals."""

    @abstractmethod
    def traffic(self) -> tuple[float, Traffic]:
        """How many elements a run visits, and the bytes that it must move for each."""


class Contest(ABC):
    """Making one checks the flags, and takes no memory."""

    name: str
    case: Case
    first: str  # the contender that the user asked about

    @abstractmethod
    def entries(self) -> Entries: ...

    @property
    def contenders(self) -> Sequence[str]:
        return [self.first, EAGER, COMPILED] if self.case.compile else [self.first, EAGER]

    def workload(self, only: str | None = None) -> Workload:
        """Beside other contenders, a peer that fails is left out: that is no fault of the first one's."""
        contenders: dict[str, Run] = {}
        with seeded(self.case.device):
            entries = self.entries()
            for name in [only] if only else self.contenders:
                ACTIVITY.info("checking %s", name)
                try:
                    contenders[name] = entries.checked(name)
                except FailedCheck as error:
                    if name in (self.first, only):
                        raise
                    print(left_out(name, error), file=sys.stderr)
        elements, traffic = entries.traffic()
        return Workload(
            self.name,
            contenders,
            already_checked,
            tolerance=0.0,
            nbytes=round(elements * traffic.total),
            # Once a round, so that it warms the cache for nobody.
            prepare={YARDSTICK: entries.restore},
            yardstick=memory_yardstick(round(elements), traffic, self.case.device),
        )


def already_checked(contender: str) -> float:
    """The `error_of` of a workload whose contenders had to pass their check to enter it."""
    return 0.0


def left_out(peer: str, error: FailedCheck) -> str:
    return f"{peer} is left out, since it {error.fault}."


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for these very shapes. What cannot be one raises, rather than run eagerly under its name."""
    torch.compiler.reset()  # it compiles only eight variants of a function
    return torch.compile(function, dynamic=False, fullgraph=True)


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """So that a failure comes again with the same values."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        yield
