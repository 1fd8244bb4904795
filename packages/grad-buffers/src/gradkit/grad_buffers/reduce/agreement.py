"""How the ranks learn what the others did in a step: their rounds, late buckets and used parameters."""

import functools
import secrets
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from itertools import chain, compress, islice
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gradkit.core import OutOfStepError, StateError
from gradkit.core.internal import (
    CPU,
    LONGEST_MESSAGE,
    Neighbours,
    StoreTree,
    Team,
    any_of,
    any_rank,
    background_exchange,
    fingerprint,
    gather_integers,
    gather_values,
    open_channel,
    ranks_by_node,
    streams_of,
    warn_caller,
)
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.launch_order import LaunchOrder
from gradkit.grad_buffers.reduce.progress import Phase, Progress

POLL_SECONDS, LONGEST_POLL_SECONDS = 0.1, 1.0
LONE_READ_SECONDS = 10.0
_FACT_BITS, _PASS_BITS = 24, 8
_KEPT_POSTS = 32  # far more than a rank that still asks can be behind

READ_ON_ALL_RANKS = (
    "Under ZeRO each rank keeps only a shard of `.grad`, so reading it is a collective. Make the same reads "
    "on every rank, and log on one."
)
_SAVE_ON_ALL_RANKS = (
    "Under ZeRO each rank keeps only a shard of it. Call consolidate_state_dict(), or a framework's "
    "save_state(), on every rank: outside any `if rank == 0`."
)


class Purpose(Enum):
    FINISHING = auto()
    STEPPING = auto()  # finishing from inside an optimizer's step
    READING = auto()  # other ranks' shards of `.grad`
    SAVING = auto()  # other ranks' shards of the optimizer state
    DISCARDING = auto()
    DISCARDING_SOME = auto()

    @property
    def finishes(self) -> bool:
        return self in (Purpose.FINISHING, Purpose.STEPPING)


_PURPOSES = list(Purpose)
# What one rank may try alone: what for, and the way out.
_TRIED_ALONE = {
    Purpose.READING: ("read `.grad`", READ_ON_ALL_RANKS),
    Purpose.SAVING: ("gather the optimizer state", _SAVE_ON_ALL_RANKS),
}


class Settled(NamedTuple):
    """What holds on any rank."""

    late: list[bool]  # by bucket
    used: list[bool]  # by member. Unless it finishes, only the reduced ones.
    stepping: bool
    late_tables: bool
    facts_differ: bool = False
    are_unaltered: bool = False  # the results are what the reduction left, on all ranks
    have_norms: bool = False  # and all ranks have measured them


class Agreement:
    """That of a rank with no others to reduce over."""

    usage: "Usage | None" = None  # without it, what this rank has used stands for all

    def __init__(
        self, buckets: Sequence[Bucket], progress: Progress, neighbours: Neighbours | None = None
    ) -> None:
        """`neighbours` are the reducing ranks, if those share a node."""
        self._buckets, self._progress, self.neighbours = buckets, progress, neighbours
        self._is_on_host = all(streams_of(bucket.result.device) is None for bucket in buckets)

    def settle(self, purpose: Purpose, facts: object, join_round: Callable[[], None]) -> Settled:
        """Brings the ranks to the same place. It has this one join the rounds that only others have begun.

        `facts` are what must be the same on all of them.
        """
        late = [bucket.has_unsent for bucket in self._buckets]
        used = self._progress.used if purpose.finishes else self._progress.reduced
        is_stepping, progress = purpose is Purpose.STEPPING, self._progress
        are_unaltered = is_stepping and not progress.is_altered
        have_norms = are_unaltered and progress.has_norms
        return Settled(late, list(used), is_stepping, progress.owes_tables, False, are_unaltered, have_norms)

    def gather_values(self, team: Team, values: Tensor) -> Tensor:
        """Of ranks that have just settled."""
        neighbours = self.neighbours
        if (
            neighbours
            and self._is_on_host
            and values.is_cpu
            and values.numel()
            and team.ranks == neighbours.ranks
        ):
            return neighbours.gather_values(values)
        return gather_values(team, values)

    def are_equal(self, value: object) -> bool:
        """Whether ranks that have just settled all give the same."""
        return True

    def among_sharers(self, occasion: Hashable, team: Team, flags: list[bool]) -> list[bool]:
        """For each flag, whether any of the ranks that share a tied or partial parameter has it set."""
        return any_rank(team, flags)

    def check_usable(self) -> None:
        """Before anything that may wait for buckets that another rank never sent."""

    def may_discard_alone(self) -> bool:
        return False

    def announce_round(self) -> None:
        """Tells the others of a round after the first, without waiting."""

    def close(self) -> None:
        """Needs no other rank."""
        self.neighbours = None


class HostAgreement(Agreement):
    """Ranks may have any gradients.

    The first round after a settlement is taken for granted, and any further one is announced. So a rank whose
    backward never reached these parameters learns of it when it settles, and joins with zeros.
    """

    def __init__(
        self, buckets: Sequence[Bucket], progress: Progress, settings: Settings, order: LaunchOrder
    ) -> None:
        super().__init__(buckets, progress, neighbours_among(settings))
        team, self._order, self._sends_in_backward = settings.reducing_team, order, settings.sends_in_backward
        self._channel = open_channel(team, CPU, owner=self)
        self._hosts = background_exchange(team, self._channel.name)
        if self._channel.backend != "fake":
            self.usage = Usage(team, self._hosts.store)
        self._announcements: deque[_Exchange] = deque()
        self._lengths = list(map(len, self._message(Purpose.FINISHING, None, False, False)))
        self._fits_pipes = sum(self._lengths) <= LONGEST_MESSAGE

    def settle(self, purpose: Purpose, facts: object, join_round: Callable[[], None]) -> Settled:
        merged = self._meet(purpose, facts, join_round)
        (
            (looked, owes, late_tables, altered, lacks_norms),
            purposes,
            late,
            used,
            all_facts,
            passes,
            launches,
        ) = merged
        while self._announcements:
            self._announcements.pop().wait()
        if self.usage is not None:
            self.usage.note_settled(used)
        for number in self._progress.spent:
            used[number] |= self._progress.used[number]
        came_for = list(compress(_PURPOSES, purposes))
        _check_purposes(came_for)
        if purpose is Purpose.DISCARDING:
            return Settled(late, used, False, late_tables)
        if looked and (_differ(passes) or (owes and self._sends_in_backward)):
            raise OutOfStepError(
                "A rank used `.grad` while others had gradients still to send, because the ranks did not run "
                "the same backward passes. So all have discarded the step. Let each backward reach a "
                "parameter on every rank, or call buffers.finish() on all of them before using `.grad`."
            )
        if purpose.finishes:
            self._order.check(ranks_differ=_differ(launches))
        are_unaltered = came_for == [Purpose.STEPPING] and not altered
        have_norms = are_unaltered and not (lacks_norms or any(late))
        return Settled(
            late,
            used,
            Purpose.STEPPING in came_for,
            late_tables,
            _differ(all_facts),
            are_unaltered,
            have_norms,
        )

    def are_equal(self, value: object) -> bool:
        return not _differ(self._in_background(_flags_of(fingerprint(value))).wait())

    def announce_round(self) -> None:
        # A script with only torch's optimizers never settles.
        while self._announcements and self._announcements[0].ends_within(0):
            self._announcements.popleft().wait()
        # Of an announcement only the first two flags are read. With all set, the store needs only a write.
        self._announcements.append(self._in_background([True] * sum(self._lengths)))

    def close(self) -> None:
        super().close()
        self._channel.release()
        self._announcements.clear()

    def _message(self, purpose: Purpose, facts: object, looked: bool, owes: bool) -> list[Sequence[bool]]:
        """What the hosts tell each other. A flag arrives set if any rank set it."""
        progress = self._progress
        used = list(progress.used if purpose.finishes else progress.reduced)
        for number in progress.spent:  # a round that this rank has yet to join will drop them
            used[number] = False
        return [
            [progress.phase is Phase.SENT, False],  # the step has a first round; a further one is announced
            [looked, owes, progress.owes_tables, progress.is_altered, not progress.has_norms],
            [each is purpose for each in _PURPOSES],
            [bucket.has_unsent for bucket in self._buckets],
            used,
            _flags_of(fingerprint((facts, progress.edits())), _FACT_BITS),
            _flags_of(progress.passes, _PASS_BITS),
            _flags_of(fingerprint(self._order.places())) if self._order.matters else [],
        ]

    def _meet(self, purpose: Purpose, facts: object, join_round: Callable[[], None]) -> list[list[bool]]:
        """Exchanges messages, and joins rounds, until no rank announces another."""
        looked, owes = self._progress.has_looked, self._progress.owes
        while True:
            sent = list(chain.from_iterable(self._message(purpose, facts, looked, owes)))
            merged = iter(self._await(self._in_background(sent), purpose, join_round))
            (began, another_round), *parts = [list(islice(merged, length)) for length in self._lengths]
            if began and self._progress.phase is not Phase.SENT:
                join_round()
            if not another_round:
                return parts
            join_round()

    def _await(self, exchange: "_Exchange", purpose: Purpose, join_round: Callable[[], None]) -> list[bool]:
        """The others may not get here before they have this rank's share of a backward that it never ran."""
        warn_at = time.monotonic() + LONE_READ_SECONDS if purpose in _TRIED_ALONE else None
        action, way_out = _TRIED_ALONE.get(purpose, ("", ""))
        pause = POLL_SECONDS
        while not exchange.ends_within(pause):
            pause = min(2 * pause, LONGEST_POLL_SECONDS)  # each look asks the store
            has_joined = self._sends_in_backward and self._progress.phase is Phase.SENT
            if self.usage is not None and not has_joined and self.usage.is_behind():
                pause = POLL_SECONDS
                if self._sends_in_backward:
                    join_round()
                else:
                    self.usage.post(self._progress.used)
            if warn_at is not None and time.monotonic() > warn_at:
                warn_at = None
                warn_caller(f"This rank is still waiting for the others to {action}. {way_out}")
        try:
            return exchange.wait()
        except RuntimeError as error:
            if purpose not in _TRIED_ALONE:
                raise
            raise StateError(f"Not all ranks came to {action}. {way_out} ({error})") from error

    def _in_background(self, flags: Sequence[bool]) -> "_Exchange":
        if self.neighbours is not None and self._fits_pipes:
            return _AmongNeighbours(self.neighbours, flags)
        hosts = self._hosts
        return self._channel.submit(lambda: hosts.any_rank(flags))


class _Exchange(Protocol):
    """Gives each flag set if any rank set it."""

    def ends_within(self, seconds: float) -> bool: ...

    def wait(self) -> list[bool]: ...


class _AmongNeighbours:
    def __init__(self, neighbours: Neighbours, flags: Sequence[bool]) -> None:
        self._flags, self._meeting = flags, neighbours.post(bytes(flags))

    def ends_within(self, seconds: float) -> bool:
        return self._meeting.ends_within(seconds)

    def wait(self) -> list[bool]:
        messages = self._meeting.wait()
        return list(self._flags if len(set(messages)) == 1 else map(bool, any_of(messages)))


class Usage:
    """Tells the other ranks which parameters have a gradient here, after each backward that syncs.

    `.grad` is None only if no rank has one, and one rank may ask that alone. So this cannot be a collective.
    Each rank leaves its part in the c10d store without waiting, and only a rank that asks waits.
    """

    def __init__(self, team: Team, store: Any) -> None:
        self._team, self._store, self._tree = team, store, StoreTree(team, store)
        # A store can outlive a world, and its old answers must not pass for new.
        token = 0 if team.index else secrets.randbits(62)
        self._name = f"gradkit-used-{gather_integers(team, [token])[0][0]:x}"
        self._settlements = self._posts = 0
        self._known: list[bytes] = []  # what the last step used, which a rank need not spell out again
        self._to_delete: deque[list[str]] = deque()

    def post(self, used: Sequence[bool]) -> None:
        self._posts += 1
        key = self._key(self._posts)
        if all(used):  # then the others' parts do not matter
            self._tree.file(key, bytes(used))
        else:
            self._tree.give(key, bytes(used), any_of, self._known)
        self._to_delete.append(self._tree.take_made_keys() + ([] if self._team.index else [key]))
        if len(self._to_delete) > _KEPT_POSTS:
            for old in self._to_delete.popleft():
                self._store.delete_key(old)

    def on_any_rank(self) -> list[bool]:
        """As of this rank's last post."""
        try:
            return list(map(bool, self._tree.result(self._key(self._posts))))
        except RuntimeError as error:
            raise StateError(
                f"Whether a `.grad` is None depends on all of {self._team}, and some never finished this "
                f"backward. Run the same backward passes on every rank. ({error})"
            ) from error

    def is_behind(self) -> bool:
        """Whether another rank has posted once more than this one."""
        return self._tree.has_begun(self._key(self._posts + 1))

    def note_settled(self, used: Sequence[bool]) -> None:
        """`used` must be the same on all ranks."""
        self._settlements, self._posts = self._settlements + 1, 0
        if any(used):
            self._known = [bytes(used)]

    def _key(self, post: int) -> str:
        return f"{self._name}/{self._settlements}/{post}"


def neighbours_among(settings: Settings) -> Neighbours | None:
    """All the reducing ranks must call it."""
    team = settings.reducing_team
    if team.size == 1 or team.backend(CPU) == "fake" or len(ranks_by_node(team, settings.hosts)) > 1:
        return None
    return Neighbours.connect(team, functools.partial(gather_integers, team))


@functools.lru_cache(maxsize=64)
def _flags_of(number: int, bits: int = 48) -> tuple[bool, ...]:
    """Its lowest bits and their complement. Merged with another number's, some place is set in both."""
    lowest = [bool(number >> place & 1) for place in range(bits)]
    return (*lowest, *(not bit for bit in lowest))


def _differ(merged: Sequence[bool]) -> bool:
    return any(compress(merged, merged[len(merged) // 2 :]))


def _check_purposes(came_for: Sequence[Purpose]) -> None:
    if len(came_for) == 1 or all(purpose.finishes for purpose in came_for):
        return
    if Purpose.SAVING in came_for:
        raise OutOfStepError(
            "Only some ranks came to gather the optimizer state, so all have discarded the step. "
            f"{_SAVE_ON_ALL_RANKS}"
        )
    if Purpose.READING in came_for:
        raise OutOfStepError(
            f"Only some ranks read `.grad`, so all have discarded the step. {READ_ON_ALL_RANKS}"
        )
    call = "discard()" if Purpose.DISCARDING_SOME in came_for else "zero()"
    raise OutOfStepError(
        f"Some ranks called {call} while others went on with the step, so all have discarded it. Agree on "
        "what to skip, and make the same calls on every rank."
    )
