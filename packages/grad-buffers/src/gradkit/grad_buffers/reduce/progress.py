"""How far a step has come: the state that intake, reduction and `.grad` share."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto

from gradkit.core.internal import fingerprint


class Phase(Enum):
    """A step goes down this list. A further round goes back to SENDING, and a later gradient to the top."""

    ACCUMULATING = auto()  # no round has begun since the ranks last settled
    SENDING = auto()  # a round is under way, and `next_bucket` leaves next
    SENT = auto()  # every bucket has left, and more gradients may come
    FINISHED = auto()  # the ranks have settled, and no gradient has come since
    CLOSED = auto()


class Progress:
    def __init__(self, members: int) -> None:
        self.phase, self.next_bucket = Phase.ACCUMULATING, 0
        self.end_bucket = 0  # the first that may not leave yet: a pipeline's round can span several passes
        self.used = [False] * members  # who has a gradient, as far as this rank knows
        self.reduced = [False] * members  # and who has some of it in the results
        self.spent: dict[int, tuple[int, ...]] = {}  # by member, the ids of the optimizers that applied it
        self.owes = False  # whether a backward that syncs has left gradients to be sent in `finish()`
        self.owes_tables = False  # whether a sparse gradient is still this rank's own
        self.is_altered = False  # whether anything but a reduction may have written to this batch's results
        self.has_norms = False  # whether the script has measured all of them as they are
        # The rest is since the ranks last settled.
        self.rounds = 0
        self.passes = 0  # this rank's own that synced
        self.has_looked = False  # at a reduced gradient, since its last pass
        self._edits: defaultdict[str, set[int]] = defaultdict(set)
        self._earlier_edits = 0
        # Folds count with the round that sends them, since a rank with no local part folds only then.
        self.folded: set[int] = set()

    def begin_round(self, buckets: int) -> None:
        folded, self.folded = self.folded, set()
        self._earlier_edits = self.edits()
        self._edits.clear()
        self.note_edit("fold", folded)
        self.phase, self.next_bucket, self.end_bucket = Phase.SENDING, 0, buckets
        self.rounds, self.has_norms = self.rounds + 1, False

    def note_edit(self, kind: str, numbers: Iterable[int]) -> None:
        """For a change to reduced gradients that is right only if every rank makes it."""
        if chosen := set(numbers):
            self._edits[kind] |= chosen

    def note_fold(self, number: int) -> None:
        (self._edits["fold"] if self.phase is Phase.SENDING else self.folded).add(number)

    def edits(self) -> int:
        """A digest of those, and of the rounds that they came after."""
        if not (self._edits or self.folded):
            return self._earlier_edits
        latest = sorted((kind, sorted(numbers)) for kind, numbers in self._edits.items())
        return fingerprint((self._earlier_edits, self.rounds, latest, sorted(self.folded)))

    def note_settled(self) -> None:
        self.phase, self.rounds, self.passes, self.has_looked = Phase.ACCUMULATING, 0, 0, False
        self._earlier_edits = 0
        self._edits.clear()
        self.folded.clear()

    def reopen(self) -> None:
        if self.phase is Phase.FINISHED:
            self.phase = Phase.ACCUMULATING
