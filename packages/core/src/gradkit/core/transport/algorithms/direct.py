"""The direct algorithm: each rank sends every row straight to its owner, who sums in fp32."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.core.transport.algorithms.protocol import Algorithm
from gradkit.core.transport.bounds import in_bytes
from gradkit.core.transport.links import link_over
from gradkit.core.transport.links.protocol import Route
from gradkit.core.transport.message import Message, Target


class Direct(Algorithm):
    @staticmethod
    def suits(backend: str, sizes: Sequence[int]) -> bool:
        return True

    def __init__(self, route: Route) -> None:
        self.link = link_over(route)

    def reduce_scatter(self, message: Message, target: Target) -> Tensor:
        rows, own = self.link.exchange(message.payload, in_bytes(message.bounds, message.wire))
        return target.store(message.wire, rows, own)
