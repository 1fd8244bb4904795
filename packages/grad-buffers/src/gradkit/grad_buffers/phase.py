"""How far a step has come: the one piece of state that intake, reduction and store share."""

from enum import Enum, auto

import torch

from gradkit.core import StateError
from gradkit.core.internal import check_whole_step_captured, is_capturing


class Phase(Enum):
    """A step goes down this list. Each further round goes back to SENDING, and discarding it to the top."""

    ACCUMULATING = auto()  # nothing has left this rank
    SENDING = auto()  # a round is under way, and `next_bucket` leaves next
    SENT = auto()  # every bucket has left, and more gradients may come
    FINISHED = auto()  # the results are final
    CLOSED = auto()


class Progress:
    def __init__(self, members: int, device: torch.device) -> None:
        self.phase, self.next_bucket, self._device = Phase.ACCUMULATING, 0, device
        self.rounds = 0  # begun in this step
        self.is_captured: bool | None = None  # whether the step goes into a CUDA graph, once it has begun
        self.end_bucket = 0  # the first that may not leave yet: a pipeline's round can span several passes
        self.used = [False] * members  # who has had a gradient: on this rank, or once FINISHED on any

    def restart(self) -> None:
        self.phase, self.used = Phase.ACCUMULATING, [False] * len(self.used)
        self.rounds, self.is_captured = 0, None

    def check_open(self, receiver: str) -> None:
        if self.phase is Phase.FINISHED:
            raise StateError(
                f"{receiver} got a gradient after the buffers were finished, by finish() or by a norm or "
                "clip. Call optimizer.step() or buffers.zero() before the next backward."
            )

    def follow_capture(self) -> None:
        if self.is_captured is None:
            self.is_captured = is_capturing(self._device)
        else:
            check_whole_step_captured(self.is_captured, self._device)
