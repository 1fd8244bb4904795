"""Members whose gradient is zero rather than missing, as torch's `zero_grad(set_to_none=False)` leaves it."""

from collections.abc import Sequence
from itertools import compress, count


class Zeroed(set[int]):
    def __init__(self) -> None:
        self._last_step: tuple[Sequence[bool], set[int]] = (), set()  # who had a gradient, and who zeros

    def note_step(self, used: Sequence[bool]) -> None:
        self._last_step = used, set(self)
        self.clear()

    def note_zero_grad(self, keeps_zeros: bool, used: Sequence[bool]) -> None:
        (stepped, zeroed), self._last_step = self._last_step, ((), set())
        if keeps_zeros:
            self.update(zeroed, compress(count(), stepped), compress(count(), used))
        else:
            self.clear()
