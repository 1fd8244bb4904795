"""The values that `.grad` stands for: where each gradient's parts are, and keeping the books as they change.

A member's gradient on this rank is its *reduced* part, in a bucket's result and times a waiting factor, plus
the *local* part that it has not sent. The next round averages that over the ranks, as DDP would. Usually the
reduced part is the same everywhere, so only the local one travels. One that the script has written may differ
between the ranks, so it is *folded* into the local part first.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress, count
from math import prod
from operator import attrgetter

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import StateError
from gradkit.grad_buffers.grad.factors import Factor, Factors, is_one, times
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.kernels.internal import Views, is_capturing

_VALUES = attrgetter("values")


class Seen(IntEnum):
    """What the script has read of the last backward's gradients. What it puts back is in the same units."""

    NOTHING = 0
    LOCAL = 1  # which includes the buffers' `scale`
    REDUCED = 2  # and whatever the sums over ranks make of it


@dataclass
class AllNorms:
    """Of each member that has a gradient, without the waiting factors."""

    p: float
    numbers: list[int]
    values: Tensor

    @functools.cached_property
    def each(self) -> dict[int, Tensor]:
        return dict(zip(self.numbers, self.values.unbind(), strict=True))


class GradContents:
    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.members = reduction, reduction.members
        self.progress, self.settings = reduction.progress, reduction.settings
        self.is_alone, self.is_sharded = not self.settings.communicates, self.settings.sharded
        self.in_backward = self.in_step = self.has_optimizer = False
        self.factors = Factors(self.members.device)
        self.unscaling = Factors(self.members.device)  # those that are no clip, if contributions are measured
        self.spent = self.progress.spent
        self._last_spent: tuple[Collection[int], dict[int, tuple[int]]] = (), {}
        self.clipped, self.clamped = set[int](), set[int]()  # the second are among the first
        self._last_clip: Factor | None = None
        self.has_holes = False  # whether the results may still hold gradients that have been dropped
        self.seen = Seen.NOTHING
        self.is_exposed = False  # whether the results have been handed out, so that writes are not seen
        self._zeroed: set[int] = set()
        self.written: set[int] = set()  # whose reduced part may differ between the ranks
        # Who may have a local part. Every rank decides that alike, whichever gradients it happens to have.
        self.has_local_pass, self.added = False, set[int]()
        # What has been fetched from the other shards. Of a written member, this is the gradient itself.
        self.gathered: dict[int, Tensor] = {}
        self.norms: dict[float, dict[int, Tensor]] = {}  # by order, without the waiting factors
        self.all_norms: AllNorms | None = None
        self._shards = Views(member.shard for member in self.members)

    # Where a member's parts are

    def bucket(self, number: int) -> Bucket:
        return self.reduction.buckets[self.members[number].bucket]

    def unsent(self, number: int) -> Tensor | None:
        return self.bucket(number).unsent(self.members[number])

    def result(self, number: int) -> tuple[Tensor, Factor]:
        return self.bucket(number).values_of(self.members[number]), self.factors.get(number, 1.0)

    @property
    def is_flat(self) -> bool:
        return all(bucket.is_flat for bucket in self.reduction.buckets)

    def stored(self) -> list[Tensor]:
        """Each member's part of the result, to be read. It may be narrow, and is stale if it is unused."""
        return self._shards if self.is_flat else list(map(_VALUES, self.members))

    def used_numbers(self) -> list[int]:
        return list(compress(count(), self.progress.used))

    def are_results(self, numbers: Iterable[int]) -> bool:
        """Whether these have gradients, and every one is just its result times its factor, as is usual."""
        progress = self.progress
        if (
            self.in_backward
            or self.in_step
            or self._zeroed
            or not all(map(progress.used.__getitem__, numbers))
        ):
            return False
        if self.is_alone:
            return True
        if self.has_local_pass or self.added or (self.is_sharded and self.written):
            return False
        return progress.reduced == progress.used and not any(b.has_unsent for b in self.reduction.buckets)

    def whole(self, number: int, with_reduced: bool = False) -> tuple[Tensor, Factor]:
        """The gradient is their product. What is sharded must have been gathered."""
        unsent, scale = self.unsent(number), self.settings.scale
        if with_reduced or self.shows_reduced(number):
            reduced = (self.gathered[number], 1.0) if self.is_sharded else self.result(number)
            return reduced if unsent is None else (torch.add(times(*reduced), unsent, alpha=scale), 1.0)
        if unsent is None:
            member = self.members[number]
            return member.view_in(member.shard.new_zeros(member.shape.numel()), 0), 1.0
        return unsent.to(self.settings.dtype), self.factors.get(number, 1.0) if self.is_alone else scale

    def is_reduced(self, number: int) -> bool:
        progress = self.progress
        if progress.phase is Phase.SENDING and self.members[number].bucket < progress.next_bucket:
            return progress.reduced[number] or progress.used[number]
        return progress.reduced[number] and not self.is_alone

    def shows_reduced(self, number: int) -> bool:
        """The same, for a script that is about to use it."""
        is_reduced = self.is_reduced(number)
        if is_reduced and self.is_sharded and self.in_backward:
            raise StateError(
                f"Some of the gradient of {self.members[number].name} lies in other ranks' shards, and "
                "a backward cannot stop for those. Use `.grad` after backward, or see each new gradient "
                "with register_hook()."
            )
        return is_reduced

    def is_only_shards(self, number: int) -> bool:
        is_whole_here = number in self.written or self.has_local_pass or number in self.added
        return self.is_sharded and self.shows_reduced(number) and not is_whole_here

    def has_pending(self, numbers: Iterable[int] | None = None) -> bool:
        """Whether any of these, or of all, has a gradient that no step has applied."""
        used = self.progress.used
        numbers = range(len(used)) if numbers is None else numbers
        if not (self.spent or self._zeroed):
            return any(map(used.__getitem__, numbers))
        return any(used[n] and n not in self.spent and n not in self._zeroed for n in numbers)

    @property
    def is_handed_out(self) -> bool:
        """Whether the script has been given this batch's results. A graph exposes them without that."""
        return self.is_exposed and self.progress.is_altered

    @property
    def is_all_spent(self) -> bool:
        return len(self.spent) == len(self.members)

    def check_not_replayed(self) -> None:
        """What is known of a step's gradients, such as the factor that they lack, is false of a replay's."""
        if not self.reduction.capture.may_replay or is_capturing() or self.in_backward or self.in_step:
            return
        if any(self.progress.used) and not self.has_pending():
            raise StateError(
                "A CUDA graph uses these gradients, so after a step they may be any replay's. Read them "
                "before the step, inside the graph, or take the norm from optimizer.report."
            )

    # Changing them

    def put(self, number: int, values: Tensor) -> None:
        """Takes back what was read, or something like it, as the member's gradient."""
        self.spent.pop(number, None)
        self._zeroed.discard(number)
        self.progress.used[number] = True
        member, is_reduced = self.members[number], self.shows_reduced(number)
        if self.is_alone or (is_reduced and not self._has_local(number)):
            self.bucket(number).widen()
            target = self.unsent(number) if self.is_alone else member.shard
            if target is None:
                self.factors.pop(number, None)  # of the zeros that it has shown
                return self._replace_local(number, values, self.settings.scale)
            if values is not target:
                target.copy_(member.own_part_of(values))
            self.factors.pop(number, None)
            self.note_change([number])
            self.bucket(number).contributions.spoil()
            if not (self.is_alone or self.in_step):
                if self.is_sharded and number not in self.written:
                    self.progress.note_edit("write", [number])
                self.note_written([number])
            if self.is_sharded and number in self.written:
                self.gathered[number] = values
        elif is_reduced:
            self._fold(number, values)
            self.bucket(number).accumulate()
        elif values is not self.unsent(number):
            self._replace_local(number, values, self.settings.scale)

    def add(self, pairs: Sequence[tuple[int, Tensor]], is_raw: bool = False) -> None:
        """Adds to the local part, which is right whether or not the ranks add the same.

        `is_raw` says that the values are as autograd would make them, whatever the script has read.
        """
        numbers = list(dict.fromkeys(number for number, _ in pairs))
        if not (is_raw or self.in_backward):
            self.reduction.send_owed()
        self.drop([number for number in numbers if number in self.spent])
        self.before_arrivals(numbers)
        self.added.update(numbers)
        for number, values in pairs:
            unit = 1.0 if is_raw else self._unit(number)
            self.progress.used[number] = True
            wide = values if unit == 1 else values.to(self.settings.dtype) / unit
            self.bucket(number).hold(self.members[number], wide)
        for bucket in dict.fromkeys(map(self.bucket, numbers)):
            bucket.accumulate()

    def zero(self, numbers: Sequence[int]) -> None:
        """They go on having a gradient, which no step needs to apply."""
        self.drop(numbers)
        self._zeroed.update(numbers)
        for number in numbers:
            self.progress.used[number] = True

    def drop(self, numbers: Collection[int]) -> None:
        if not numbers:
            return
        progress, count, self.has_holes, self.all_norms = self.progress, len(self.members), True, None
        is_all = len(set(numbers)) == count  # a script may list one twice
        if not (self.is_all_spent or self.is_alone):
            live = [number for number in numbers if self.is_reduced(number) and number not in self.spent]
            progress.note_edit("drop", [*live, *progress.folded.intersection(numbers)])
            progress.folded.difference_update(numbers)
            self._drop_residuals(live, is_all)
        if is_all:
            progress.used, progress.reduced = [False] * count, [False] * count
            for bucket in self.reduction.buckets:
                bucket.reset()
            for table in (self.factors, self.unscaling, self.spent, self.written):
                table.clear()
            self.forget_fetched()
        else:
            for number in numbers:
                self.bucket(number).forget(self.members[number])
                progress.used[number] = False
                self._forget_reduced(number)
                self.spent.pop(number, None)
        for marked in filter(None, (self._zeroed, self.clipped, self.clamped)):
            marked.difference_update(numbers)
        if is_all or not (any(progress.used) or self.in_backward):
            self._end_batch()
            self.forget_local()
            progress.owes = self.reduction.shared.are_due = False
        elif progress.owes:  # from the end, since scripts zero one after the other
            progress.owes = self.has_pending(reversed(range(len(self.members))))

    def apply_factors(self, numbers: Iterable[int] | None = None) -> None:
        """Multiplies what is stored. Every rank must do so at the same point, or replicas would differ."""
        if not self.factors:
            return
        chosen = list(self.factors) if numbers is None else [n for n in numbers if n in self.factors]
        for factor, alike in self.factors.grouped(chosen):
            kernels.scale_([self.result(number)[0] for number in alike], factor)
        self.factors.remove(chosen)
        self.note_change(chosen)

    def note_change(self, numbers: Iterable[int]) -> None:
        """To their results, which ends what was known of those."""
        for number in numbers:
            if self.is_sharded and self.all_norms is not None:  # the others' would cost a collective
                self.norms[self.all_norms.p] = self.all_norms.each
            self.all_norms, self.progress.is_altered = None, True
            self.bucket(number).note_write()
            if number not in self.written:
                self.gathered.pop(number, None)
            for known in self.norms.values():
                known.pop(number, None)

    def note_written(self, numbers: Iterable[int]) -> None:
        """A tied or partial one is not folded: it is shared out before its next sum, whatever was written."""
        if self.members.by_shared_sum:
            numbers = [number for number in numbers if not self.members[number].shared_sums]
        self.written.update(numbers)

    def note_clip(self, numbers: Iterable[int], factor: Factor | None) -> None:
        """What an int8 wire still owes of a spike must not come back unclipped."""
        if isinstance(factor, Tensor) and factor is not self._last_clip and self.settings.wire.error_feedback:
            self.reduction.scale_residuals(factor.nan_to_num(0).clamp_(0, 1))
        elif factor is None:
            self.reduction.clear_residuals_if(True)
        self.clipped.update(numbers)
        self._last_clip = factor

    def forget_fetched(self) -> None:
        self.gathered = {n: values for n, values in self.gathered.items() if n in self.written}
        self.norms.clear()
        self.all_norms = None

    def forget_local(self) -> None:
        """No member has a local part any more."""
        self.has_local_pass = False
        self.added.clear()

    # In the course of a step

    def before_arrivals(self, numbers: Sequence[int] | None) -> None:
        """Of gradients for these members, or for any."""
        self.all_norms = None
        self.progress.reopen()
        self.reduction.capture.before_gradient()
        self.reduction.shared.reopen()
        self._zeroed.difference_update(self._zeroed.copy() if numbers is None else numbers)
        if self.is_alone:
            self.apply_factors(numbers)

    def before_send(self, bucket: Bucket) -> None:
        if self.written or self.factors:
            for number in filter(self.written.__contains__, bucket.plan.members):
                self._fold(number, times(*self.whole(number, with_reduced=True)))
            if any(number in self.unscaling for number in bucket.plan.members):
                bucket.contributions.spoil()
            self.apply_factors(bucket.plan.members)

    def fill_holes(self) -> None:
        """Once all has arrived, leaves zeros in the results for the members that have no gradient."""
        self.progress.reduced, self.has_holes = list(self.progress.used), False
        for bucket in self.reduction.buckets:
            bucket.complete(self.progress.used)
        if self.settings.wire.error_feedback:
            for member, is_used in zip(self.members, self.progress.used, strict=True):
                if not is_used:
                    member.shard.zero_()  # what arrived is a residual, not a gradient

    def after_finishing(self, has_news: bool) -> None:
        self.forget_local()
        if has_news:
            self.forget_fetched()
        if self.is_exposed:  # writes through `.data` of what was handed out leave no trace
            for bucket in self.reduction.buckets:
                bucket.forget_squares()

    def expose(self) -> None:
        """The results are handed out, so they must be up to date."""
        self.check_not_replayed()
        self.apply_factors()
        self.is_exposed, self.progress.is_altered, self.all_norms = True, True, None
        if self.has_pending():
            self.seen = Seen.REDUCED
        if self.is_sharded:
            self.written.clear()
            self.forget_fetched()

    def spend(self, optimizer: int, numbers: Collection[int], factor: Factor) -> None:
        """A step has applied these gradients, times `factor`."""
        earlier = {n: (*self.spent[n], optimizer) for n in numbers if n in self.spent} if self.spent else {}
        if self._last_spent[0] is not numbers:  # an optimizer gives the same list in every step
            self._last_spent = numbers, dict.fromkeys(numbers, (optimizer,))
        self.spent.update(self._last_spent[1])
        self.spent.update(earlier)
        self.factors.remove(numbers)
        if not is_one(factor):
            self.factors.update(dict.fromkeys(numbers, factor))
        for marked in filter(None, (self.written, self.clipped, self.clamped)):
            marked.difference_update(numbers)
        self.forget_fetched()
        was_captured = self.reduction.capture.is_on
        self._end_batch()
        self.is_exposed = bool(was_captured)  # a replay writes to the results too

    def _has_local(self, number: int) -> bool:
        if self.is_sharded:
            return self.has_local_pass or number in self.added
        return self.unsent(number) is not None

    def _unit(self, number: int) -> float:
        member = self.members[number]
        gain = self.settings.gain * prod(map(member.gain_of, member.shared_sums))
        return (1.0, self.settings.scale, gain)[self.seen] or 1.0

    def _replace_local(self, number: int, values: Tensor, unit: float) -> None:
        values = values / (unit or 1.0)  # a copy, since they may lie where the sums go
        self.all_norms = None
        self.progress.reopen()
        self.bucket(number).forget(self.members[number])
        self.bucket(number).hold(self.members[number], values)
        self.added.add(number)

    def _fold(self, number: int, values: Tensor) -> None:
        self.progress.note_fold(number)
        self._replace_local(number, values, self.settings.gain)
        self._forget_reduced(number)

    def _forget_reduced(self, number: int) -> None:
        bucket = self.bucket(number)
        self.progress.reduced[number] = False
        self.written.discard(number)
        self.factors.pop(number, None)
        self.unscaling.pop(number, None)
        self.note_change([number])
        if bucket.has_result and any(map(self.is_reduced, bucket.plan.members)):
            bucket.dropped.add(self.members[number].position)
            bucket.contributions.spoil()
        else:
            bucket.forget_result()

    def _drop_residuals(self, numbers: Sequence[int], is_all: bool) -> None:
        """They would feed the dropped gradients into the next step."""
        # Without a composed optimizer, the script's own update may have applied what it has read.
        is_dropped = self.has_optimizer or self.seen is not Seen.REDUCED
        if not (numbers and is_dropped and self.settings.wire.error_feedback):
            return
        if is_all:
            return self.reduction.clear_residuals_if(True)
        for number in numbers:
            self.reduction.clear_residuals_of(self.members[number])

    def _end_batch(self) -> None:
        self.progress.reopen()
        self.reduction.capture.end_batch()
        self.in_step = self.is_exposed = False
        # Another optimizer may have yet to step.
        self.progress.is_altered = self.progress.is_altered and not self.is_all_spent and self.has_pending()
        self.seen = Seen.NOTHING
        self.factors.end_step()
        if self.progress.phase is not Phase.SENDING:
            self.reduction.order.restart()
