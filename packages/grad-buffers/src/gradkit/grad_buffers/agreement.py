"""How the ranks learn what the others did in a step: their rounds, late buckets and used parameters."""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from gradkit.core import OutOfStepError
from gradkit.core.internal import CPU, Pending, Team, any_rank, exchange_apart, open_channel
from gradkit.grad_buffers import digests
from gradkit.grad_buffers.after_step import AfterStep
from gradkit.grad_buffers.bucket import Bucket
from gradkit.grad_buffers.launch_order import LaunchOrder
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.settings import Settings


class Purpose(Enum):
    FINISHING = auto()
    STEPPING = auto()  # finishing from inside an optimizer's step
    DISCARDING = auto()
    DISCARDING_SOME = auto()

    @property
    def finishes(self) -> bool:
        return self in (Purpose.FINISHING, Purpose.STEPPING)


class Settled(NamedTuple):
    """What holds on any rank."""

    late: list[bool]  # by bucket
    used: list[bool]  # by member
    stepping: bool


class Agreement:
    """That of a rank with no others to reduce over."""

    def __init__(self, buckets: Sequence[Bucket], progress: Progress) -> None:
        self._buckets, self._progress = buckets, progress

    def settle(self, purpose: Purpose, join_round: Callable[[], None]) -> Settled:
        """Brings the ranks to the same place. It has this one join the rounds that only others have begun."""
        late = [bucket.has_unsent for bucket in self._buckets]
        return Settled(late, self._progress.used, purpose is Purpose.STEPPING)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """For reasons to refuse, among ranks that are known to be in step."""
        return flags

    def are_equal(self, value: object) -> bool:
        """Whether all those ranks give the same."""
        return not digests.differ(self.on_any_rank(digests.flags_of(value)))

    def among_sharers(self, occasion: Hashable, team: Team, flags: list[bool]) -> list[bool]:
        """For each flag, whether any of the ranks that share a tied or partial parameter has it set."""
        return any_rank(team, flags)

    def may_send(self) -> bool:
        return True

    def may_discard_alone(self) -> bool:
        return False

    def announce_round(self) -> None:
        """Tells the others of a round after the first, without waiting."""

    def note_step(self) -> None:
        """An optimizer has consumed the gradients."""

    def close(self) -> None:
        """Needs no other rank."""


class _Status(NamedTuple):
    """What the hosts tell each other. A flag arrives set if any rank set it."""

    began: bool = False  # the step has a first round
    another_round: bool = False
    finishing: bool = False
    stepping: bool = False
    discarding: bool = False
    discarding_some: bool = False
    skipped_zero: bool = False  # see `AfterStep`
    did_not_skip: bool = False


class HostAgreement(Agreement):
    """Ranks may have any gradients.

    A step always has a first round, and any further one is announced, so a rank whose backward never reached
    these parameters learns of it when it settles, and joins with zeros. Discarding a step must be settled
    too, or a rank that sent nothing would meet the others' discarded round in its next step.
    """

    def __init__(
        self, buckets: Sequence[Bucket], progress: Progress, settings: Settings, order: LaunchOrder
    ) -> None:
        super().__init__(buckets, progress)
        team, self._order = settings.reducing_team, order
        self._channel = open_channel(team, CPU, owner=self)
        self._hosts = exchange_apart(team, self._channel.name)
        self._after_step = None
        if settings.sends_in_backward and self._channel.backend != "fake":
            self._after_step = AfterStep(team, self._hosts.store)
        self._announcements: list[Pending[Any]] = []
        self._flag_count = len(_Status._fields) + len(buckets) + len(progress.used) + len(order.flags())

    def settle(self, purpose: Purpose, join_round: Callable[[], None]) -> Settled:
        skipped = self._after_step is not None and self._after_step.skipped
        ours = _Status(
            finishing=purpose.finishes,
            stepping=purpose is Purpose.STEPPING,
            discarding=purpose is Purpose.DISCARDING,
            discarding_some=purpose is Purpose.DISCARDING_SOME,
            skipped_zero=skipped,
            did_not_skip=not skipped,
        )
        status, flags = self._catch_up(ours, join_round)
        while self._announcements:
            self._announcements.pop().wait()
        if self._after_step is not None:
            self._after_step.end()
        purposes = status.finishing + status.discarding + status.discarding_some
        if purposes > 1 or (status.skipped_zero and status.did_not_skip):
            calls = "discard()" if status.discarding_some else "zero() or zero_grad()"
            raise OutOfStepError(
                f"Some ranks called {calls} while others went on with the step, so all have discarded it. "
                "Agree on what to skip, and make the same calls on every rank."
            )
        buckets, members = len(self._buckets), len(self._progress.used)
        if purpose.finishes:
            self._order.check(flags[buckets + members :])
        return Settled(flags[:buckets], flags[buckets : buckets + members], status.stepping)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return self._in_background(flags).wait()

    def may_send(self) -> bool:
        return self._after_step is None or self._after_step.may_send()

    def may_discard_alone(self) -> bool:
        return self._after_step is not None and self._after_step.skips_agreement(not any(self._progress.used))

    def announce_round(self) -> None:
        self._announcements.append(self._exchange([*_Status(began=True, another_round=True)]))

    def note_step(self) -> None:
        if self._after_step is not None:
            self._after_step.begin()

    def close(self) -> None:
        self._channel.release()

    def _catch_up(self, ours: _Status, join_round: Callable[[], None]) -> tuple[_Status, list[bool]]:
        count, progress = len(_Status._fields), self._progress
        while True:
            ours = ours._replace(began=progress.phase is Phase.SENT)
            late = [bucket.has_unsent for bucket in self._buckets]
            flags = self._exchange([*ours, *late, *progress.used, *self._order.flags()]).wait()
            status = _Status(*flags[:count])
            if status.began and not ours.began:
                join_round()
            if not status.another_round:
                return status, flags[count:]
            join_round()

    def _exchange(self, flags: list[bool]) -> Pending[list[bool]]:
        return self._in_background(flags + [False] * (self._flag_count - len(flags)))

    def _in_background(self, flags: list[bool]) -> Pending[list[bool]]:
        hosts = self._hosts
        return self._channel.submit(lambda: hosts.any_rank(flags))
