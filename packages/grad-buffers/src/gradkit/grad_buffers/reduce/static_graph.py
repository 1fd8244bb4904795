"""Steps with no exchange between the hosts, for ranks that promise to do the same in each."""

from collections.abc import Callable, Hashable, Sequence

import torch

from gradkit.core import StateError
from gradkit.core.internal import Neighbours, Team, assert_on_device, fingerprint, streams_of
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.reduce.agreement import Agreement, Purpose, Settled
from gradkit.grad_buffers.reduce.progress import Progress

# In the first, a parameter that is never used holds back buckets that later leave before a late gradient.
_TRIAL_STEPS = 2
_WAY_OUT = "Close the buffers, and build them without static_graph=True."
_RANKS_DIFFER = (
    "With static_graph=True, the ranks differed in their backward passes, in the parameters that got "
    f"gradients, in what they did with `.grad`, or in the shapes of their module buffers. {_WAY_OUT}"
)


class StaticGraph(Agreement):
    """Each rank takes the others to have done what it did, and the devices compare one number to be sure.

    A rank whose parameters differ from its first step's knows that itself, and raises. No host waits to hear
    of another's, so on the other GPUs an assertion stops the step before any weight changes.

    Without `pins_used`, all ranks together may change which ones they use. Sharers need it.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        progress: Progress,
        members: Members,
        team: Team,
        neighbours: Neighbours | None,
        pins_used: bool = True,
    ) -> None:
        super().__init__(buckets, progress, neighbours)
        self._names, self._device = [member.name for member in members], members.device
        self._reducing, self._pins_used = team, pins_used
        self._sharers = [shared.team for shared in members.by_shared_sum]
        self._used: list[bool] | None = None  # in the first step
        self._among_sharers: dict[Hashable, list[bool]] = {}
        self._is_broken, self._discards = False, 0

    def settle(self, purpose: Purpose, facts: object, join_round: Callable[[], None]) -> Settled:
        settled, progress = super().settle(purpose, facts, join_round), self._progress
        settled = settled._replace(are_unaltered=False, have_norms=False)  # which the promise does not cover
        history = purpose.name, progress.rounds, self._discards
        if purpose is Purpose.DISCARDING:
            self._compare({self._reducing: history})
            return settled
        used, has_gradients = settled.used, any(settled.used)  # a norm just after zero() finds none
        is_new = has_gradients and (progress.passes > 0 or self._used is None)
        is_kept = not (is_new and self._pins_used) or self._used in (None, used)
        ours = history, facts, progress.edits(), bytes(settled.late), settled.late_tables, bytes(used)
        sharers = self._sharers if purpose.finishes else ()
        self._compare({self._reducing: ours} | dict.fromkeys(sharers, has_gradients), is_kept)
        if not is_kept:
            assert self._used is not None
            index = next(index for index, was_used in enumerate(self._used) if used[index] != was_used)
            raise StateError(
                f"{self._names[index]} got {'a' if used[index] else 'no'} gradient, unlike in the first "
                f"step, which breaks the promise of static_graph=True. {_WAY_OUT}"
            )
        if is_new:
            self._used = list(used)
        return settled

    def are_equal(self, value: object) -> bool:
        """The host waits for its device, which only unusual uses of `.grad` ask for."""
        code = fingerprint(value)
        return bool(
            (self.gather_values(self._reducing, torch.tensor(code, device=self._device)) == code).all()
        )

    def among_sharers(self, occasion: Hashable, team: Team, flags: list[bool]) -> list[bool]:
        key = occasion, team, *flags
        if key not in self._among_sharers:
            self._among_sharers[key] = super().among_sharers(occasion, team, flags)
        return self._among_sharers[key]

    def check_usable(self) -> None:
        if self._is_broken:
            raise StateError(f"These buffers have broken the promise of static_graph=True. {_WAY_OUT}")

    def may_discard_alone(self) -> bool:
        """If another rank did send, its comparison meets that of this rank's next step, and both fail."""
        self._discards += 1
        return self._is_broken or not self._progress.rounds

    def _compare(self, facts_by_team: dict[Team, object], is_kept: bool = True) -> None:
        agrees = torch.full((), is_kept, device=self._device)
        for team, facts in facts_by_team.items():  # each passes on what it has heard
            code = fingerprint(facts)
            agrees = (self.gather_values(team, torch.where(agrees, code, -1)) == code).all()
        if not is_kept:
            self._is_broken = True
        elif self._used is not None and streams_of(self._device) is not None:
            assert_on_device(agrees, _RANKS_DIFFER)
        elif not (agrees.is_meta or agrees):
            self._is_broken = True
            raise StateError(_RANKS_DIFFER)


class StaticTrial:
    """Whether DDP's `static_graph`, which promises less than ours, is enough to go without the exchange.

    Under it, ranks may use different parameters, so long as each keeps to its own. And one rank may read
    `.grad` alone, which takes the hosts if gradients come late. The first steps show whether either happens.
    """

    def __init__(self) -> None:
        self._used: set[bytes] = set()
        self._steps, self._were_late = 0, False

    def note_round(self, used: Sequence[bool]) -> None:
        self._used.add(bytes(used))

    def verdict(self, settled: Settled, agreement: Agreement) -> bool | None:
        """After a settlement that had a round: the same on all ranks, and None if it is too soon to say."""
        self._steps += 1
        self._were_late |= any(settled.late)
        if self._steps < _TRIAL_STEPS:
            return None
        return not self._were_late and agreement.are_equal(sorted(self._used))
