"""Letting the `zero_grad()` that follows a step go without a collective.

A rank that has done nothing since the step cannot tell, by itself, the loop's routine `zero_grad()` from one
that discards a batch on which it failed while the others sent a round. So the first rank to act after a step
decides for all, by an atomic write to the c10d store, and nobody waits for anybody:

- If it starts a round, or has something to discard, every rank's next `zero()` is the usual agreement.
- If it calls `zero()` with nothing to discard, no rank sends before its own `zero()`, so there is nothing to
  agree on.
"""

import torch.distributed as dist

from gradkit.core.internal import Team, world_cache


class AfterStep:
    def __init__(self, team: Team, store: dist.Store) -> None:
        # Channels are reused, and with them the keys of their stores.
        counts, kind = world_cache(), ("buffers built", team.ranks)
        counts[kind] = counts.get(kind, 0) + 1
        self._store, self._key = store, f"gradkit-after-step-{counts[kind]}"
        self._steps, self._value = 0, ""  # the latest that this rank has seen under the key
        self._is_open = False  # from a step to this rank's next `zero()` or agreement
        self.skipped = False  # whether it has skipped an agreement since its last

    def begin(self) -> None:
        self._steps, self._is_open = self._steps + 1, True

    def end(self) -> None:
        """The ranks have agreed, so all are at the same place again."""
        self._is_open = self.skipped = False

    def may_send(self) -> bool:
        return not (self._is_open and self._is_quiet(proposal=False))

    def skips_agreement(self, is_idle: bool) -> bool:
        """Whether this `zero()` needs no other rank."""
        if not self._is_open:
            return False
        try:
            self.skipped = self._is_quiet(proposal=is_idle)
        except dist.DistError:
            # After the last step, the rank that serves the store may have left. If it has not, the next
            # agreement compares `skipped`, and raises on all ranks.
            if not is_idle:
                raise
            self.skipped = True
        self._is_open = False
        return self.skipped

    def _is_quiet(self, proposal: bool) -> bool:
        step = f"{self._steps}:"
        while not self._value.startswith(step):  # twice, if this rank did not look after the previous step
            self._value = self._store.compare_set(self._key, self._value, f"{step}{proposal:d}").decode()
        return self._value.endswith("1")
