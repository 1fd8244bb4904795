"""The direct algorithm: each rank sends every row straight to its owner, who sums in fp32.

An owner receives its row once from each rank. If one row is most of a message, as a matrix that goes whole to
one rank is, that is nearly a message a rank. Such rows travel in windows, each summed before the next comes.
Every element is still added in the same order.
"""

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gradkit.core.transport.algorithms.protocol import Algorithm
from gradkit.core.transport.message import ROW_ALIGNMENT, Message, Target, in_bytes, row_lengths
from gradkit.core.transport.wires.cast import CastWire
from gradkit.core.transport.wires.protocol import payload_bytes

# An inbox holds twice the message at most, or this much, below which more exchanges would save too little.
SMALL_INBOX_BYTES = 32 << 20
# All ranks' messages together. A 10 Gbit/s link carries this in about the time that a second hop waits.
ONE_HOP_BYTES = 256 << 10


class Direct(Algorithm):
    @staticmethod
    def suits(backend: str, sizes: Sequence[int]) -> bool:
        return True

    def reduce_scatter(self, message: Message, target: Target) -> Tensor | None:
        wire, bounds = message.wire, in_bytes(message.bounds, message.wire)
        width = _window_width(message)
        if width is None:
            return target.store(wire, *self.link.exchange(message.payload, bounds, None))
        squares = []
        for start in range(0, max(row_lengths(message.bounds)), width):
            window = slice(payload_bytes(wire, start), payload_bytes(wire, start + width))
            rows, own = self.link.exchange(message.payload, bounds, window)
            squares.append(target._replace(out=target.out[start : start + width]).store(wire, rows, own))
        return functools.reduce(torch.add, cast("list[Tensor]", squares)) if target.squares else None

    def all_reduce(self, message: Message, target: Target, rank: int) -> Tensor | None:
        if not self._takes_one_hop(message, target):
            return super().all_reduce(message, target, rank)
        return target.store(message.wire, self.link.share(message.payload))

    def _takes_one_hop(self, message: Message, target: Target) -> bool:
        """Whether every rank sums all of every message, in the same order.

        Two ranks send no more that way. On a wire that rounds nothing, they also get the bits of two hops.
        """
        link = self.link
        if link.size == 2 and link.reads_in_place and message.wire == CastWire(target.sum_dtype):
            return True
        return link.size * len(message.payload) <= ONE_HOP_BYTES and not message.wire.error_feedback


def _window_width(message: Message) -> int | None:
    """How many values of each row may travel at once, or None for all. Every rank gets the same answer."""
    if isinstance(message.bounds, range):
        return None
    wire, lengths = message.wire, row_lengths(message.bounds)
    row_bytes = max(2 * len(message.payload), SMALL_INBOX_BYTES) // len(lengths)
    quantum = math.lcm(wire.block, ROW_ALIGNMENT)
    width = max(1, row_bytes // payload_bytes(wire, quantum)) * quantum
    return width if width < max(lengths) else None
