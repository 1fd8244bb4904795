"""What a link is built from, and what it does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from gradkit.core.ranks.neighbours import Neighbours
from gradkit.core.ranks.team import Team
from gradkit.core.transport.channel import Channel
from gradkit.core.transport.memory import Outbox, Scratch
from gradkit.core.transport.message import Bounds


class Route(NamedTuple):
    """Ranks to connect."""

    team: Team
    nodes: list[list[int]]  # for each node, the places in `team` of its ranks
    channel: Channel
    scratch: Scratch

    def among(self, places: Iterable[int]) -> "Route":
        new = {old: place for place, old in enumerate(places)}
        nodes = [kept for node in self.nodes if (kept := [new[old] for old in node if old in new])]
        return self._replace(team=Team(self.team.ranks[old] for old in new), nodes=nodes)


class Link(ABC):
    """Callers pack payloads into its `outbox`, and jobs into its `room`. A link may bring its own.

    It must also take payloads that lie elsewhere, such as a tensor that travels as it is.
    """

    neighbours: Neighbours | None = None  # if it signals through those

    def __init__(self, route: Route) -> None:
        self.group = route.channel.group_of(route.team)
        self.rank, self.size = self.group.rank(), self.group.size()
        self.outbox, self.scratch = Outbox(route.channel.device), route.scratch
        self.takes_uneven_rows = route.channel.backend == "gloo"  # as fast as even ones

    @staticmethod
    def suits(route: Route) -> bool:
        """Whether to use it there. All ranks of the route must answer alike."""
        return True

    @property
    def reads_in_place(self) -> bool:
        """Whether the others' rows are read where they lie, and so need no inbox."""
        return False

    def room(self, nbytes: int) -> Tensor:
        """Memory for a payload that a job packs. It is the job's until the next call."""
        return self.scratch.take("outbox", nbytes)

    @abstractmethod
    def exchange(self, payload: Tensor, bounds: Bounds, window: slice | None) -> tuple[Tensor, Tensor | None]:
        """Sends row `r`, or that `window` of it, to rank `r`.

        Returns the rows that arrived, and this rank's own if it is not among them.
        """

    @abstractmethod
    def share(self, payload: Tensor) -> Tensor:
        """Sends all of it to every rank. Returns the payloads of all, as rows in rank order."""

    @abstractmethod
    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        """A job that fills each row `r` from rank `r`. Jobs come between its runs, so it keeps no scratch."""

    def end_job(self) -> None:  # noqa: B027
        """Returns once no other rank reads this one's memory any more."""

    def close(self) -> None:
        del self.outbox  # jobs that still run keep their payloads alive
        self.scratch.clear()
