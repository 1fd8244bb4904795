"""Skipping steps whose gradients are not finite."""

import itertools
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError, TooManySkipsError
from gradkit.core.internal import assert_on_device, warn_caller
from gradkit.kernels.internal import is_capturing
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing
from gradkit.step.stages.nan_search import HostCopy, NanSearch, Watched, arrives_at_once, can_be_read

# Python hides a warning whose text it has shown before, even for another optimizer.
_skip_numbers = itertools.count(1)
_TOO_MANY_IN_A_GRAPH = "SkipNonFinite: the gradients were NaN or inf in max_consecutive steps in a row."


@asks_before_writing
class SkipNonFinite:
    """Skips the step on all ranks if any gradient is NaN or inf. Reports "skipped_in_a_row".

    The first skip warns, and each rank then watches its own gradients. At the next, a second warning names
    the ranks and parameters where the fault began. The host follows the skips from copies that the device has
    finished, and waits only when the limit might have been reached.

    Args:
        max_consecutive: After so many skips in a row it raises, with the same names. None never does.
        watch_steps: So many healthy steps after a warning, the ranks stop watching, which costs a pass, and
            a later skip warns anew.
    """

    looks_for_inf = True

    def __init__(self, max_consecutive: int | None = 100, *, watch_steps: int = 100) -> None:
        if max_consecutive is not None and max_consecutive < 1:
            raise ArgumentError(f"max_consecutive must be 1 or more, or None, not {max_consecutive}.")
        if not (isinstance(watch_steps, int) and watch_steps >= 1):
            raise ArgumentError(f"watch_steps must be a whole number, 1 or more, not {watch_steps!r}.")
        self._limit, self._watch_steps = max_consecutive or math.inf, watch_steps
        self._streak = self._next = torch.zeros((), dtype=torch.int64, device="cpu")
        # For each step that the host has not seen: what was watched, and the streak after it.
        self._unseen: deque[tuple[Watched | None, HostCopy]] = deque()
        self._seen = self._steps_to_watch = 0
        self._search, self._has_warned, self._has_explained = NanSearch(), False, False
        self._grads: Gradients | None = None

    def __call__(self, grads: Gradients) -> None:
        bad = ~(grads.norm(dtype=torch.float64) < math.inf)  # isfinite() is four operations
        grads.skip_if(bad)
        if self._streak.device != bad.device:
            self._streak = self._streak.to(bad.device, non_blocking=True)
        self._next = self._streak.add(1).mul_(bad)
        grads.report("skipped_in_a_row", self._next)
        self._grads = grads

    def after_step(self, skipped: Tensor) -> None:
        grads, self._grads, unseen = self._grads, None, self._unseen
        if grads is not None:  # only now, since a step that raises must leave no trace
            self._streak.copy_(self._next)
        if is_capturing() and self._limit < math.inf:  # no host follows a replay
            assert_on_device(self._streak < self._limit, _TOO_MANY_IN_A_GRAPH)
        if grads is None or not can_be_read(self._streak):
            return self._search.discard()
        unseen.append((self._search.end_step(grads.device), HostCopy(self._streak)))
        while unseen and (unseen[0][1].ready() or self._seen + len(unseen) >= self._limit):
            watched, streak = unseen.popleft()
            self._seen = streak.value()
            if self._seen:
                self._follow_skip(grads, watched)
            elif self._steps_to_watch:
                self._follow_healthy_step()
        if self._seen >= self._limit:
            raise TooManySkipsError(
                f"The gradients were NaN or inf, and the step was skipped, {self._seen} times in a row. "
                f"{self._search.in_words(grads)} Go back to a checkpoint or lower the learning rate. The "
                "limit is max_consecutive."
            )

    def discard(self) -> None:
        self._grads = None
        self._search.discard()

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self._streak.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streak = state["streak"].to(self._streak.device, copy=True)
        self._seen = int(state["streak"]) if can_be_read(state["streak"]) else 0
        self._unseen.clear()
        self._search.forget()

    def _follow_skip(self, grads: Gradients, watched: Watched | None) -> None:
        which = f"(skip {next(_skip_numbers)} in this process)"
        if not self._has_explained:  # or NaNs that keep coming would never warn again
            self._steps_to_watch = self._watch_steps
        self._search.start(grads)
        if watched is not None:
            self._search.look_at(watched)
        if self._seen >= self._limit:
            return
        # Hosts learn of a device's skip in different steps, so they cannot meet. Each speaks for itself.
        can_meet = arrives_at_once(self._streak)
        if not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"The gradients were NaN or inf, so a step was skipped {which}. If it happens again within "
                f"{self._watch_steps} steps, one more warning will name the ranks and parameters. "
                'optimizer.report["skipped"] shows every skip.'
            )
        elif watched is not None and not self._has_explained and (can_meet or self._search.found):
            self._has_explained = True
            found = self._search.in_words(grads if can_meet else None)
            warn_caller(f"A step was skipped again {which}. {found}")

    def _follow_healthy_step(self) -> None:
        self._steps_to_watch -= 1
        self._search.forget()
        if self._has_explained or not self._steps_to_watch:
            self._search.stop()
        if not self._steps_to_watch:
            self._has_warned = self._has_explained = False
