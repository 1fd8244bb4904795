"""Going without the hosts' exchange on DDP's `static_graph`, which promises less than ours.

Under it, ranks may use different parameters, so long as each keeps to its own. And one rank may read `.grad`
alone, which takes the hosts if gradients come late. The first steps show whether either can happen.
"""

from collections.abc import Sequence

from gradkit.grad_buffers.reduce.agreement import Agreement, Settled

# In the first, a parameter that is never used holds back buckets that later leave before a late gradient.
_WATCHED_STEPS = 2


class StaticTrial:
    def __init__(self) -> None:
        self._used: set[bytes] = set()
        self._steps, self._were_late = 0, False

    def note_round(self, used: Sequence[bool]) -> None:
        self._used.add(bytes(used))

    def verdict(self, settled: Settled, agreement: Agreement) -> bool | None:
        """After a settlement that had a round: the same on all ranks, and None if it is too soon to say."""
        self._steps += 1
        self._were_late |= any(settled.late)
        if self._steps < _WATCHED_STEPS:
            return None
        return not self._were_late and agreement.are_equal(sorted(self._used))
