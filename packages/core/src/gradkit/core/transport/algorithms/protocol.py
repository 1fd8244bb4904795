"""What an algorithm declares and does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from gradkit.core.transport.links import link_over
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.message import Bounds, Message, Target, in_bytes, row_of
from gradkit.core.transport.wires.protocol import Wire


class Algorithm(ABC):
    """Blocking collectives, to be run on a lane. `sizes` are the numbers of ranks on each node."""

    # For `gradkit plan`: whether a rank receives every rank's row, and whether it keeps its node's sums.
    receives_rows, sums_by_node = True, False
    sums_in_place = False  # whether an all-reduce needs no memory beside the payload

    def __init__(self, route: Route) -> None:
        self.link = link_over(route)  # the first that a payload takes, and so the owner of its memory

    @staticmethod
    def refusal(wire: Wire, sizes: Sequence[int]) -> str | None:
        """Why it cannot work, and the way out. `sizes` is empty until the nodes are known."""
        return None

    @staticmethod
    def suits(backend: str, sizes: Sequence[int]) -> bool:
        """Whether to choose it for a user who names none."""
        return False

    @staticmethod
    def bytes_between_nodes(nbytes: int, nodes: int, per_node: int) -> float:
        """How much of a message a rank puts on the network in a reduce-scatter, for `gradkit plan`."""
        return nbytes * (nodes - 1) / nodes

    @staticmethod
    def connections(nodes: int, per_node: int) -> list[tuple[int, int]]:
        """For each communicator, the peers that its all-to-all reaches on this node and on others."""
        return [(per_node - 1, (nodes - 1) * per_node)]

    @classmethod
    def over(cls, route: Route) -> "Algorithm":
        return cls(route)

    @abstractmethod
    def reduce_scatter(self, message: Message, target: Target) -> Tensor | None:
        """Sums this rank's row of all messages into the target, and returns its sum of squares if wanted."""

    def prepare_gather(self, payload: Tensor, bounds: Bounds) -> Callable[[], None]:
        return self.link.prepare_gather(payload, bounds)

    def all_reduce(self, message: Message, target: Target, rank: int) -> Tensor | None:
        """Sums all messages into the target, to the same bits on all ranks, and spoils the payload."""
        # Scaling before the second hop saves a rounding, but a wire of small range must carry the mean.
        early, remaining = (1.0, target.scale) if message.wire.divides_first else (target.scale, 1.0)
        bounds, byte_bounds = message.bounds, in_bytes(message.bounds, message.wire)
        total = self.link.scratch.take("sum", bounds[rank + 1] - bounds[rank], target.sum_dtype)
        self.reduce_scatter(message, Target(total, early, squares=False))
        message.pack("gather", row_of(message.payload, byte_bounds, rank), total)
        self.prepare_gather(message.payload, byte_bounds)()
        return target._replace(scale=remaining).store_sum(message)

    def close(self) -> None:
        self.link.close()
