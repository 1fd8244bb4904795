"""The values that `.grad` stands for, and what a script may do to them.

A member's gradient on this rank is its *reduced* part, in a bucket's result and times a waiting factor, plus
the *local* part that it has not sent. The next round averages that over the ranks, as DDP would. Usually the
reduced part is the same everywhere, so only the local one travels. One that the script has written may differ
between the ranks, so it is *folded* into the local part first.

A read changes nothing that is stored, since one rank may make it alone, and replicas must keep the same bits.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from math import prod

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import StateError
from gradkit.core.internal import gather_values
from gradkit.grad_buffers.grad.factors import Factor, Factors, is_one, times
from gradkit.grad_buffers.grad.kept_shards import KeptShards
from gradkit.grad_buffers.layout.bucket import Bucket, Slot
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.agreement import Purpose
from gradkit.grad_buffers.reduce.phase import Phase, Progress
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.reduce.replays import Replays
from gradkit.kernels.internal import is_capturing


class Seen(IntEnum):
    """What the script has read of the last backward's gradients. What it puts back is in the same units."""

    NOTHING = 0
    LOCAL = 1  # which includes the buffers' `scale`
    REDUCED = 2  # and whatever the sums over ranks make of it


class Contents:
    def __init__(
        self,
        slots: Sequence[Slot],
        buckets: Sequence[Bucket],
        progress: Progress,
        reduction: Reduction,
        settings: Settings,
        settle: Callable[[Purpose, object], None],
    ) -> None:
        self._slots, self._buckets, self._progress = slots, buckets, progress
        self._reduction, self._settings, self._settle = reduction, settings, settle
        self._is_alone, self._is_sharded = not reduction.communicates, settings.sharded
        device = buckets[0].result.device if buckets else torch.device("cpu")
        self.factors, self.replays = Factors(device), Replays(device)
        self.unscaling = Factors(device)  # those of them that are no clip, if a stage measures contributions
        self.spent = progress.spent
        self._last_spent: tuple[Collection[int], dict[int, tuple[int]]] = (), {}
        self.clipped, self.clamped = set[int](), set[int]()  # the second are among the first
        self.has_holes = False  # whether the results may still hold gradients that have been dropped
        self.in_backward = self.in_step = self.has_optimizer = False
        self.seen, self._is_exposed = Seen.NOTHING, False
        self._last_clip: Factor | None = None
        self._compared: tuple[Factor, bool] = 1.0, True
        self._zeroed: set[int] = set()
        self._written: set[int] = set()
        # Who may have a local part. Every rank decides that alike, whichever gradients it happens to have.
        self._has_local_pass, self._added = False, set[int]()
        # What has been fetched from the other shards.
        self._gathered: dict[int, Tensor] = {}
        self._norms: dict[float, dict[int, Tensor]] = {}  # by order, without the waiting factors

    # Reading

    def read(self, numbers: Sequence[int]) -> list[Tensor]:
        """Whole, in the buffers' dtype. Each may be the buffers' own memory: `put` it after any write."""
        self._before_reading(numbers)
        self._gather(numbers)
        return [times(*self._whole(number)) for number in numbers]

    def read_for_loans(self, numbers: Sequence[int]) -> list[Tensor]:
        """Shards count as written from now on, since the ranks would differ on whether a loan has changed."""
        wholes = self.read(numbers)
        for number, values in zip(numbers, wholes, strict=True):
            if self.is_in_shards(number) and not (number in self.spent or number in self._written):
                self.put(number, values)
        return wholes

    def norms(self, numbers: Sequence[int], p: float) -> Tensor:
        """Of each whole gradient, in fp64."""
        self._before_reading(numbers)
        known = self._norms_of_shards([n for n in numbers if self._is_only_shards(n)], p)
        factors = [self.factors.get(number, 1.0) for number in numbers]
        if rest := [at for at, number in enumerate(numbers) if number not in known]:
            self._gather([numbers[at] for at in rest])
            groups = []
            for at in rest:
                values, factors[at] = self._whole(numbers[at])
                groups.append([values])
            norms = kernels.norm_from_power_sums(kernels.power_sums(groups, p), p)
        if len(rest) < len(numbers):
            others = iter(norms.unbind() if rest else ())
            norms = torch.stack([known[number] if number in known else next(others) for number in numbers])
        if all(factor is factors[0] for factor in factors):
            return times(norms, factors[0]).abs()
        return torch.stack([norm * factor for norm, factor in zip(norms, factors, strict=True)]).abs()

    def copies_of(self, numbers: Sequence[int]) -> dict[int, Callable[[], Tensor]]:
        """For a script that keeps gradients. Other ranks' shards are fetched only if it ever reads one."""
        copies, sharded = {}, KeptShards(self._reduction, self._progress, self._settle)
        for number in numbers:
            if self._needs_gather(number):
                shard, unsent = times(*self._result(number)).clone(), self._unsent(number)
                local = None if unsent is None else unsent * self._settings.scale
                copies[number] = sharded.keep(self._slots[number], self._bucket(number), shard, local)
            else:
                copies[number] = times(*self._whole(number)).clone().detach
        return copies

    def is_in_shards(self, number: int) -> bool:
        return self._is_sharded and self._is_reduced(number)

    def has_pending(self, numbers: Iterable[int]) -> bool:
        """Whether any of these has a gradient that no step has applied."""
        used = self._progress.used
        return any(used[n] and n not in self.spent and n not in self._zeroed for n in numbers)

    def send_owed(self) -> None:
        """Without overlap, what a backward has left to be sent must not mix with what is to stay local."""
        if self._progress.owes and not self._reduction.sends_in_backward:
            self._reduction.begin_round()
            self._reduction.end_round()
            self._progress.owes = False

    def have_overflowed(self, numbers: Sequence[int]) -> Tensor:
        """The same on every rank, since all must skip the step, or none. All ranks must call it."""
        if self._progress.owes or self._has_local_pass or self._added or self._reduction.shared.are_due:
            self._settle(Purpose.FINISHING, None)
        overflowed = ~self.norms(numbers, 2.0).isfinite().all()
        self._reduction.clear_residuals_if(overflowed)
        return overflowed

    # Writing

    def put(self, number: int, values: Tensor) -> None:
        """Takes back what `read` gave, or something like it, as the member's gradient."""
        slot, bucket = self._slots[number], self._bucket(number)
        self.spent.pop(number, None)
        self._zeroed.discard(number)
        self._progress.used[number] = True
        is_reduced = self._shows_reduced(number)
        if self._is_alone or (is_reduced and not self._has_local(number)):
            target = self._unsent(number) if self._is_alone else slot.local
            if target is None:
                return self._replace_local(number, values, self._settings.scale)
            if values is not target:
                target.copy_(slot.own_part_of(values))
            self.factors.pop(number, None)
            self._note_written([number])
            if self._is_sharded and number in self._written:
                self._gathered[number] = values
        elif is_reduced:
            self._fold(number, values)
            bucket.accumulate()
        elif values is not self._unsent(number):
            self._replace_local(number, values, self._settings.scale)

    def add(self, pairs: Sequence[tuple[int, Tensor]], is_raw: bool = False) -> None:
        """Adds to the local part, which is right whether or not the ranks add the same.

        `is_raw` says that the values are as autograd would make them, whatever the script has read.
        """
        numbers = [number for number, _ in pairs]
        if not (is_raw or self.in_backward):
            self.send_owed()
        self.drop([number for number in numbers if number in self.spent])
        self._before_arrivals(numbers)
        self._added.update(numbers)
        for number, values in pairs:
            unit = 1.0 if is_raw else self._unit(number)
            self._progress.used[number] = True
            wide = values if unit == 1 else values.to(self._settings.dtype) / unit
            self._bucket(number).hold(self._slots[number].position, wide)
        for bucket in dict.fromkeys(map(self._bucket, numbers)):
            bucket.accumulate()

    def add_shown(self, number: int, values: Tensor) -> None:
        """As `.grad += values`."""
        if self.in_step:  # which has sent all that it will
            self.put(number, self.read([number])[0].add_(values))
        else:
            self.add([(number, values)])

    def scale(self, numbers: Sequence[int], factor: Factor, is_clip: bool) -> None:
        if len(set(numbers)) < len(numbers):  # torch scales one that is listed twice, twice
            for number in numbers:
                self.scale([number], factor, is_clip)
            return
        for number in numbers if self.spent and not is_clip else ():  # a clip may only be logging the norm
            self.spent.pop(number, None)
        gathered = [n for n in numbers if self._is_sharded and self._shows_reduced(n)]
        if self.in_step:
            gathered = []
        elif not any(map(self._is_only_shards, gathered)) or self._is_same_on_all_ranks(factor):
            gathered = [number for number in gathered if not self._is_only_shards(number)]
        for number, values in zip(gathered, self.read(gathered) if gathered else (), strict=True):
            self.put(number, times(values, factor))
        numbers = sorted(set(numbers).difference(gathered)) if gathered else numbers
        reduced = [number for number in numbers if self._is_alone or self._shows_reduced(number)]
        unsent = [values for values in map(self._unsent, numbers) if values is not None]
        if unsent and not self._is_alone:
            kernels.scale_(unsent, factor)
        self.factors.multiply(reduced, factor)
        if self.in_step or (self.in_backward and self._is_alone):
            return self.apply_factors(reduced)
        live = [number for number in reduced if number not in self.spent]
        self._note_look(live)
        for number in reduced if self._gathered else ():
            self._gathered.pop(number, None)
        if self._is_sharded:
            self._progress.note_edit(f"times {'a tensor' if isinstance(factor, Tensor) else factor}", live)
        elif not self._is_alone:
            self._written.update(self._foldable(live))
        if is_clip and live:
            self._note_clip(live, factor)
        elif self._buckets[0].contributions.are_measured:
            self.unscaling.multiply(live, factor)

    def clamp(self, numbers: Sequence[int], low: float | None, high: float | None) -> None:
        self._before_reading(numbers)
        shards = dict.fromkeys(number for number in numbers if self._is_only_shards(number))
        if shards and self._progress.phase is Phase.SENT:  # only then are HSDP's replicas summed
            self._settle(Purpose.READING, "clamp")
        self.apply_factors(shards)
        for number in shards:
            self._result(number)[0].clamp_(low, high)
            self._bucket(number).contributions.spoil()
        self._note_change(shards)
        if not self.in_step:
            self._progress.note_edit(f"clamp {low} {high}", shards.keys() - self.spent.keys())
        others = [number for number in numbers if number not in shards]
        for number, values in zip(others, self.read(others), strict=True):
            was_spent = {number: self.spent[number]} if number in self.spent else {}
            self.put(number, values.clamp_(low, high))
            self.spent.update(was_spent)
        if not self.in_step and (live := [number for number in numbers if number not in self.spent]):
            self._note_clip(live, None)
            self.clamped.update(live)

    def zero(self, numbers: Sequence[int]) -> None:
        if self.in_step:  # which has found its gradients already
            return self.clamp(numbers, 0.0, 0.0)
        self.drop(numbers)
        self._zeroed.update(numbers)
        for number in numbers:
            self._progress.used[number] = True

    def drop(self, numbers: Collection[int]) -> None:
        if not numbers:
            return
        progress, is_all, self.has_holes = self._progress, len(numbers) == len(self._slots), True
        if len(self.spent) < len(self._slots) and not self._is_alone:
            live = [number for number in numbers if self._is_reduced(number) and number not in self.spent]
            progress.note_edit("drop", [*live, *progress.folded.intersection(numbers)])
            progress.folded.difference_update(numbers)
            self._drop_residuals(live, is_all)
        if is_all:
            progress.used, progress.reduced = [False] * len(numbers), [False] * len(numbers)
            for bucket in self._buckets:
                bucket.reset()
            for table in (
                self.factors,
                self.unscaling,
                self.spent,
                self.clipped,
                self.clamped,
                self._zeroed,
                self._written,
            ):
                table.clear()
            self._forget_fetched()
        for number in () if is_all else numbers:
            self._bucket(number).forget(self._slots[number].position)
            progress.used[number] = False
            self._forget_reduced(number)
            self.spent.pop(number, None)
            self._zeroed.discard(number)
            self.clipped.discard(number)
            self.clamped.discard(number)
        if is_all or not (any(progress.used) or self.in_backward):
            self._end_batch()
            progress.owes = self._has_local_pass = self._reduction.shared.are_due = False
            self._added.clear()
        elif progress.owes:  # from the end, since scripts zero one after the other
            progress.owes = self.has_pending(reversed(range(len(self._slots))))

    def apply_factors(self, numbers: Iterable[int] | None = None) -> None:
        """Multiplies what is stored. Every rank must do so at the same point, or replicas would differ."""
        if not self.factors:
            return
        chosen = list(self.factors) if numbers is None else [n for n in numbers if n in self.factors]
        for factor, members in self.factors.grouped(chosen):
            kernels.scale_([self._result(number)[0] for number in members], factor)
        self.factors.remove(chosen)
        self._note_change(chosen)

    # What the rest of the buffers tells

    def before_pass(self) -> None:
        self._before_arrivals(None)
        self.seen, self._progress.has_looked = Seen.NOTHING, False

    def after_pass(self, is_local: bool) -> None:
        self._has_local_pass = is_local or (self._has_local_pass and not self._progress.owes)

    def before_round(self) -> None:
        self._reduction.shared.reopen()
        self._forget_fetched()

    def before_send(self, bucket: Bucket) -> None:
        if self._written or self.factors:
            for number in filter(self._written.__contains__, bucket.plan.members):
                self._fold(number, times(*self._whole(number, in_full=True)))
            if any(number in self.unscaling for number in bucket.plan.members):
                bucket.contributions.spoil()
            self.apply_factors(bucket.plan.members)

    def after_sending_all(self) -> None:
        self._has_local_pass = False
        self._added.clear()

    def before_shared_sums(self) -> None:
        for bucket in self._reduction.shared.buckets:
            self.apply_factors(bucket.plan.members)

    def after_finishing(self, has_news: bool) -> None:
        self.after_sending_all()
        if has_news:
            self._forget_fetched()
        if self._is_exposed:  # writes through `.data` of what was handed out leave no trace
            for bucket in self._buckets:
                bucket.forget_squares()

    def expose(self) -> None:
        """The results are handed out, so they must be up to date, and writes to them will not be seen."""
        self._check_not_replayed()
        self.apply_factors()
        self._is_exposed = True
        if self.has_pending(range(len(self._slots))):
            self.seen = Seen.REDUCED
        if self._is_sharded:
            self._written.clear()
            self._forget_fetched()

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
        for table in filter(None, (self._written, self.clipped, self.clamped)):
            table.difference_update(numbers)
        self._forget_fetched()
        was_captured = self._progress.is_captured
        self._end_batch()
        self._is_exposed = bool(was_captured)  # a replay writes to the results too

    # Where a member's parts are

    def _bucket(self, number: int) -> Bucket:
        return self._buckets[self._slots[number].bucket]

    def _is_reduced(self, number: int) -> bool:
        progress = self._progress
        if progress.phase is Phase.SENDING and self._slots[number].bucket < progress.next_bucket:
            return progress.reduced[number] or progress.used[number]
        return progress.reduced[number] and not self._is_alone

    def _shows_reduced(self, number: int) -> bool:
        is_reduced = self._is_reduced(number)
        if is_reduced and self._is_sharded and self.in_backward:
            raise StateError(
                f"Some of the gradient of {self._slots[number].member.name} lies in other ranks' shards, and "
                "a backward cannot stop for those. Use `.grad` after backward, or see each new gradient "
                "with register_hook()."
            )
        return is_reduced

    def _has_local(self, number: int) -> bool:
        if self._is_sharded:
            return self._has_local_pass or number in self._added
        return self._unsent(number) is not None

    def _is_only_shards(self, number: int) -> bool:
        is_whole_here = number in self._written or self._has_local_pass or number in self._added
        return self._is_sharded and self._shows_reduced(number) and not is_whole_here

    def _needs_gather(self, number: int) -> bool:
        return self._is_sharded and self._shows_reduced(number) and number not in self._gathered

    def _unsent(self, number: int) -> Tensor | None:
        return self._bucket(number).unsent(self._slots[number].position)

    def _result(self, number: int) -> tuple[Tensor, Factor]:
        self._bucket(number).wait()
        return self._slots[number].local, self.factors.get(number, 1.0)

    def _whole(self, number: int, in_full: bool = False) -> tuple[Tensor, Factor]:
        """The gradient is their product. What is sharded must have been gathered."""
        unsent, scale = self._unsent(number), self._settings.scale
        if in_full or self._shows_reduced(number):
            reduced = (self._gathered[number], 1.0) if self._is_sharded else self._result(number)
            return reduced if unsent is None else (torch.add(times(*reduced), unsent, alpha=scale), 1.0)
        if unsent is None:
            member = self._slots[number].member
            return member.view_in(self._bucket(number).result.new_zeros(member.shape.numel()), 0), 1.0
        return unsent, self.factors.get(number, 1.0) if self._is_alone else scale

    def _unit(self, number: int) -> float:
        gain = self._settings.gain * prod(shared.gain for shared in self._slots[number].member.shared_sums)
        return (1.0, self._settings.scale, gain)[self.seen] or 1.0

    # Other ranks' shards

    def _check_not_replayed(self) -> None:
        """What is known of a step's gradients, such as the factor that they lack, is false of a replay's."""
        if not self.replays.are_possible or is_capturing() or self.in_backward or self.in_step:
            return
        if any(self._progress.used) and not self.has_pending(range(len(self._slots))):
            raise StateError(
                "A CUDA graph uses these gradients, so after a step they may be any replay's. Read them "
                "before the step, inside the graph, or take the norm from optimizer.report."
            )

    def _before_reading(self, numbers: Sequence[int]) -> None:
        self._check_not_replayed()
        shared = self._reduction.shared
        is_incomplete = shared.are_due and any(self._slots[n].member.shared_sums for n in numbers)
        if numbers and (self._progress.owes or is_incomplete) and not self.in_backward:
            self._settle(Purpose.FINISHING, None)
        reduced = [n for n in numbers if self._is_reduced(n) or (self._is_alone and not self.in_backward)]
        if any(number not in self.spent for number in numbers):
            self.seen = max(self.seen, Seen.REDUCED if reduced else Seen.LOCAL)
        if not self._is_sharded:
            self._note_look(reduced)

    def _is_same_on_all_ranks(self, factor: Factor) -> bool:
        """A factor on shards must be. A clip's may not, once the norm has had a part of this rank's own."""
        if not (isinstance(factor, Tensor) and (self._written or self._added or self._has_local_pass)):
            return True
        if self._compared[0] is not factor:
            self._settle(Purpose.READING, "factor")
            self._compared = factor, self._reduction.agreement.are_equal(repr(factor.item()))
        return self._compared[1]

    def _note_look(self, reduced: Collection[int]) -> None:
        progress = self._progress
        progress.has_looked |= bool(reduced) and progress.phase is Phase.SENT and not progress.owes

    def _gather(self, numbers: Sequence[int]) -> None:
        if not self._is_sharded:
            return
        if self._is_exposed:
            self._forget_fetched()
        if missing := list(dict.fromkeys(filter(self._needs_gather, numbers))):
            self._settle(Purpose.READING, missing)
            # A loop over all parameters must not leave all their gradients here.
            kept = self._written.union(numbers)
            self._gathered = {n: values for n, values in self._gathered.items() if n in kept}
            started = [self._reduction.gather(self._slots[n], times(*self._result(n))) for n in missing]
            for number, (whole, gathering) in zip(missing, started, strict=True):
                gathering.wait()
                self._gathered[number] = whole

    def _norms_of_shards(self, numbers: Sequence[int], p: float) -> dict[int, Tensor]:
        """One collective finds them all, since scripts ask for one after the other."""
        known = {} if self._is_exposed else self._norms.setdefault(p, {})
        if any(number not in known for number in numbers):
            wanted = numbers if self._is_exposed else filter(self._is_only_shards, range(len(self._slots)))
            missing = [number for number in wanted if number not in known]
            self._settle(Purpose.READING, (p, missing))
            sums = kernels.power_sums([[self._result(number)[0]] for number in missing], p)
            merged = kernels.merge_power_sums(gather_values(self._settings.shard_team, sums), p)
            known.update(zip(missing, kernels.norm_from_power_sums(merged, p).unbind(), strict=True))
            if not self._is_exposed:
                self._norms[p] = known  # settling may have joined a round, which forgets them
        return {number: known[number] for number in numbers}

    def _forget_fetched(self) -> None:
        self._gathered = {n: values for n, values in self._gathered.items() if n in self._written}
        self._norms.clear()

    # Keeping the books

    def _before_arrivals(self, numbers: Sequence[int] | None) -> None:
        self._progress.reopen()
        self._progress.follow_capture()
        self.replays.begin_batch()
        self._reduction.shared.reopen()
        self._zeroed.difference_update(self._zeroed.copy() if numbers is None else numbers)
        if self._is_alone:
            self.apply_factors(numbers)

    def _replace_local(self, number: int, values: Tensor, unit: float) -> None:
        bucket, position = self._bucket(number), self._slots[number].position
        values = values / (unit or 1.0)  # a copy, since they may lie where the sums go
        self._progress.reopen()
        bucket.forget(position)
        bucket.hold(position, values)
        self._added.add(number)

    def _fold(self, number: int, values: Tensor) -> None:
        self._progress.note_fold(number)
        self._replace_local(number, values, self._settings.gain)
        self._forget_reduced(number)

    def _foldable(self, numbers: Iterable[int]) -> list[int]:
        """A tied or partial one is shared out before its next sum, whatever was written to it."""
        return [number for number in numbers if not self._slots[number].member.shared_sums]

    def _forget_reduced(self, number: int) -> None:
        bucket = self._bucket(number)
        self._progress.reduced[number] = False
        self._written.discard(number)
        self.factors.pop(number, None)
        self.unscaling.pop(number, None)
        self._note_change([number])
        if bucket.has_result and any(map(self._is_reduced, bucket.plan.members)):
            bucket.dropped.add(self._slots[number].position)
            bucket.contributions.spoil()
        else:
            bucket.forget_result()

    def _note_written(self, numbers: Sequence[int]) -> None:
        self._note_change(numbers)
        for number in numbers:
            self._bucket(number).contributions.spoil()
        if not (self._is_alone or self.in_step):
            self._progress.note_edit("write", set(numbers) - self._written if self._is_sharded else ())
            self._written.update(self._foldable(numbers))

    def _note_change(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._bucket(number).note_write()
            if number not in self._written:
                self._gathered.pop(number, None)
            for known in self._norms.values():
                known.pop(number, None)

    def _note_clip(self, numbers: Iterable[int], factor: Factor | None) -> None:
        """What an int8 wire still owes of a spike must not come back unclipped."""
        if isinstance(factor, Tensor) and factor is not self._last_clip:
            self._reduction.scale_residuals(factor.nan_to_num(0).clamp_(0, 1))
        elif factor is None:
            self._reduction.clear_residuals_if(True)
        self.clipped.update(numbers)
        self._last_clip = factor

    def _drop_residuals(self, numbers: Sequence[int], is_all: bool) -> None:
        """They would feed the dropped gradients into the next step."""
        # Without a composed optimizer, the script's own update may have applied what it has read.
        is_dropped = self.has_optimizer or self.seen is not Seen.REDUCED
        if not (numbers and is_dropped and self._settings.wire.error_feedback):
            return
        if is_all:
            return self._reduction.clear_residuals_if(True)
        for number in numbers:
            self._reduction.clear_residuals_of(self._slots[number])

    def _end_batch(self) -> None:
        self._progress.reopen()
        self._progress.is_captured = None
        self.replays.end_batch()
        self.in_step = self._is_exposed = False
        self.seen = Seen.NOTHING
        self.factors.end_step()
        if self._progress.phase is not Phase.SENDING:
            self._reduction.order.restart()
