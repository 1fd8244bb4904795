"""Where gradients are kept from the autograd hook to the step. Norms, clipping and the step ask here."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradkit import kernels
from gradkit.core import ArgumentError, OutOfStepError, StateError
from gradkit.core.internal import (
    Cut,
    Gradient,
    KeptSquares,
    Layout,
    Pool,
    RecurringGradients,
    Values,
    profiled,
)
from gradkit.grad_buffers.grad.attachment import Attachment
from gradkit.grad_buffers.grad.contents import Contents
from gradkit.grad_buffers.grad.factors import Factor
from gradkit.grad_buffers.grad.grads import Grads
from gradkit.grad_buffers.grad.main_grads import MainGrads
from gradkit.grad_buffers.interop.before_forward import BeforeForward, ddps_in
from gradkit.grad_buffers.interop.ddp import give_back
from gradkit.grad_buffers.layout.bucket import Bucket, Slot
from gradkit.grad_buffers.layout.members import Members, sharing_teams
from gradkit.grad_buffers.layout.plan import default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.layout.startup import all_or_none, check_ranks_agree
from gradkit.grad_buffers.layout.weak import weakly
from gradkit.grad_buffers.reduce.agreement import READ_ON_ALL_RANKS, Purpose, Settled
from gradkit.grad_buffers.reduce.intake import Intake
from gradkit.grad_buffers.reduce.phase import Phase, Progress
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.reduce.sparse import SparseTables
from gradkit.grad_buffers.shards import AroundReduction, Buffers, Place
from gradkit.grad_buffers.weights.broadcasts import broadcast_weights
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers
from gradkit.grad_buffers.weights.sharded import ShardedWeights
from gradkit.kernels.internal import check_mode, untraced


class Store(Buffers):
    def __init__(self, members: Members, settings: Settings, owner: object) -> None:
        self._owner = weakref.ref(owner)
        self.members, self.settings, self.device = members, settings, members.device
        self.reducing_team, self.averages = settings.reducing_team, settings.average
        self.names_axes = bool(settings.replicate + settings.shard)
        self.has_residuals = settings.wire.error_feedback
        self._pool, self.progress = Pool(self.device), Progress(len(members.trainable))
        sharing = list(sharing_teams(members, settings.reducing_team))
        with all_or_none(settings.reducing_team, sharing):
            check_ranks_agree(members, settings)
            self.buckets = _make_buckets(members, settings, self._pool)
        self.reduction = reduction = Reduction(self.buckets, self.progress, settings, members, sharing)
        reduction.listener = weakref.proxy(self)
        self._sparse = SparseTables(list(members.sparse.values()), self.reducing_team, self.device)
        if settings.broadcast:
            broadcast_weights(members, settings)
        root = members.root
        is_under_ddp = root is not None and bool(ddps_in(root))
        self.module_buffers = ModuleBuffers(members, settings, reduction.broadcast, is_under_ddp)
        slots = sorted(self._make_slots(), key=lambda slot: slot.number)
        self._slots = {id(slot.member.parameter): slot for slot in slots}
        self._layouts = {slot.bucket: slot.layout for slot in slots}
        # The gradients that a step last asked about, and the buckets that they fill.
        self._last_asked: tuple[Callable[[], object], list[int]] = lambda: None, []
        self._contributed: dict[int, Layout] = {}  # by measured bucket: that of what the ranks put in
        self._reduced: dict[int, Tensor] = {}  # and the squares of what came out
        self._others_are_stepping = False  # they met this rank's `finish()` from inside their step
        self._has_news = self._had_backward = False  # since the last `finish()`, whatever was read between
        self.contents = Contents(
            slots, self.buckets, self.progress, reduction, settings, weakly(self._settle)
        )
        self.grads = Grads(slots, members, self.contents, self.progress, reduction)
        self.intake = Intake(slots, members, self.buckets, self.progress, reduction, settings, self.grads)
        self.grads.passes = weakref.proxy(self.intake)
        self.before_forward = BeforeForward(members, self.intake, self.module_buffers)
        self.weights = ShardedWeights(self.buckets, reduction.transport, members, settings)
        self._main_grads = MainGrads(self.buckets, slots)
        self._attachments = [
            Attachment(s.member.parameter, self, owner, self._main_grads.of(s)) for s in slots
        ]

    def __del__(self) -> None:
        """It goes with its last parameter, and a script may keep a gradient for longer."""
        if hasattr(self, "_attachments") and not sys.is_finalizing():
            self.grads.outlive_buffers()
            self.progress.phase = Phase.CLOSED

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def closed(self) -> bool:
        return self.progress.phase is Phase.CLOSED

    @property
    def used(self) -> Sequence[bool]:
        return self.progress.used

    def slot(self, parameter: Tensor) -> Slot:
        slot = self._slots.get(id(parameter))
        if slot is None or slot.member.reference() is not parameter:
            frozen = next((name for name, other in self.members.frozen.items() if other is parameter), None)
            which = f"{frozen} is frozen, and" if frozen else "This parameter"
            raise ArgumentError(f"{which} has no gradient in these buffers. Pass one that they train.")
        return slot

    def place_of(self, parameter: Tensor) -> Place:
        member, number, bucket, position, local, layout, start = self.slot(parameter)
        name = member.name if self.members.has_modules else None
        gradient = Gradient(parameter, local, layout, start)
        team = self.settings.shard_team if self.settings.sharded else None
        spread = self.buckets[bucket].plan.spread(position)
        return Place(name, gradient, local.numel(), bucket, member.order, team, member.whole, number, spread)

    def gradient(self, parameter: Tensor) -> Gradient:
        _, number, _, _, local, layout, start = self._slots[id(parameter)]
        # The class's own constructor is Python code, and would be most of this method's time.
        return tuple.__new__(
            Gradient, (parameter, local if self.progress.used[number] else None, layout, start)
        )

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def finish(self, only_for: Slot | None = None) -> None:
        for bucket in self.buckets[:1]:
            check_mode(bucket.result)
        if only_for is None or self.progress.phase is not Phase.FINISHED:
            self.grads.notice()
        else:  # a loop over all parameters must take linear time
            self.grads.notice_for([only_for.number])
        if self.progress.phase is Phase.FINISHED or self.contents.in_step:
            if self.contents.has_holes:
                self._complete_results()
            self.contents.after_finishing(has_news=False)
        else:
            self._settle(Purpose.FINISHING)
        self.contents.expose()
        self._main_grads.allow_writes(self.progress.used)

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def add(self, pairs: Sequence[tuple[Slot, Tensor]]) -> None:
        numbers = [slot.number for slot, _ in pairs]
        gradients = [slot.member.local_gradient(gradient) for slot, gradient in pairs]
        self.grads.notice_for(numbers)
        self.contents.add(list(zip(numbers, gradients, strict=True)), is_raw=True)
        self.grads.after_write(numbers)

    def bind(self) -> None:
        self.contents.has_optimizer = True
        self.weights.adopt()

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin_step(self, optimizer: object, numbers: Collection[int]) -> None:
        for bucket in self.buckets[:1]:
            check_mode(bucket.result)
        self.grads.notice()
        if self.contents.in_backward:
            raise StateError(
                "step() was called during backward, and the buffers complete their gradients only at its "
                "end. Step after backward, or leave this optimizer out of compose() and the buffers."
            )
        if spent := self.contents.spent:
            self.grads.drop_spent([number for number in numbers if id(optimizer) in spent.get(number, ())])
        lost = self._lost_main_grads() if self.progress.phase is Phase.FINISHED else []
        self.progress.note_edit("main_grad", lost)
        has_met, self._others_are_stepping = self._others_are_stepping, False
        if not has_met:
            self._settle(Purpose.STEPPING)
        elif self.progress.edits() or any(bucket.has_unsent for bucket in self.buckets):
            raise StateError(
                "This rank alone finished the buffers and then changed `.grad`, while the others had begun "
                "their step. Make the same calls on every rank."
            )
        if lost:
            raise StateError(
                f"The `main_grad` of {self.members.trainable[lost[0]].name} was assigned after finish(), a "
                "norm or a clip, so the step would miss it. Write into it, or assign `.grad`."
            )

    def lend_to_step(self, numbers: Collection[int], takes_factor: bool) -> Factor:
        contents, factor = self.contents, None
        if contents.factors:
            groups = contents.factors.grouped(filter(self.progress.used.__getitem__, numbers))
            if takes_factor and len(groups) == 1:
                factor = groups[0][0]
                contents.factors.remove(numbers)
            else:
                contents.apply_factors(numbers)
        contents.in_step = True
        return 1.0 if factor is None else factor

    def was_reassigned(self) -> bool:
        return bool(self.grads.changed())

    def end_step(self, optimizer: object, numbers: Collection[int], factor: Factor) -> None:
        self.contents.spend(id(optimizer), numbers, factor)
        self.grads.refresh_loans(numbers)
        self._main_grads.end_step(is_last=len(self.contents.spent) == len(self._slots))

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero_grad(self, numbers: Collection[int], set_to_none: bool) -> None:
        self.intake.recover()
        self.progress.check_still_capturing()
        if set_to_none:
            self.grads.drop(numbers)
        else:
            self.grads.notice()
            self.grads.decide()
            self.contents.zero(shown := [number for number in numbers if self.progress.used[number]])
            self.grads.after_write(shown)
        self.contents.replays.allow_overwrite()

    def has_pending(self, numbers: Collection[int]) -> bool:
        self.intake.recover()
        return len(self.contents.spent) < len(self._slots) and self.contents.has_pending(numbers)

    def was_clipped(self, numbers: Collection[int]) -> bool:
        return not self.contents.clipped.isdisjoint(numbers)

    def was_clamped(self, numbers: Collection[int]) -> bool:
        return not self.contents.clamped.isdisjoint(numbers)

    def modules(self) -> list[nn.Module]:
        return [module for _, module in self.members.outermost()]

    def main_grad_writes(self) -> list[int]:
        return self._main_grads.writes()

    @torch.inference_mode(False)
    @torch.no_grad()
    def meet_to_save(self) -> None:
        if not (self.settings.static_graph or self.contents.in_backward or self.contents.in_step):
            self.intake.recover()
            self.module_buffers.catch_up()
            self._settle(Purpose.SAVING)

    def end_clip(self, factor: Tensor | None) -> None:
        if self.has_residuals:  # what the wire still owes of a spike must not come back unclipped
            self.scale_residuals(
                torch.zeros((), device=self.device) if factor is None else factor.nan_to_num(0)
            )
        self.grads.refresh_loans()

    def no_sync(self) -> AbstractContextManager[None]:
        return self.intake.no_sync()

    def measure_contributions(self) -> None:
        if self._contributed or not self.reduction.communicates:
            return
        layouts: dict[Layout, Layout] = {}
        for index, bucket in enumerate(self.buckets):
            if not (member := bucket.members[0]).shared_sums:
                own = member.layout
                cuts, meshes = (*own.cuts, Cut(self.reducing_team, None)), (*own.meshes, self.settings.mesh)
                self._contributed[index] = layouts.setdefault(own, Layout(meshes, cuts))
                bucket.contributions.are_measured = True
                if bucket.has_result:
                    bucket.contributions.spoil()

    def around_reduction(self) -> AroundReduction:
        before: list[Values] = []
        rounds = 1
        for index, layout in self._contributed.items():
            members, contributions = self.buckets[index].members, self.buckets[index].contributions
            before += [KeptSquares(members[0].parameter, each, layout) for each in contributions.squares]
            rounds = max([rounds, *contributions.rounds.values()])
        factor = next(iter(self.contents.unscaling.values()), 1.0)
        after: list[Values] = [self._standing_for(index, each) for index, each in self._reduced.items()]
        return AroundReduction(before, after, rounds * self.reducing_team.size, factor)

    def forget_squares(self) -> None:
        for bucket in self.buckets:
            bucket.forget_squares()

    def by_bucket(self, values: Sequence[Values], p: float) -> Sequence[Values]:
        last, full = self._last_asked
        if values is not last():
            distinct = {(id(each.owner), id(each.local)): each for each in values}
            if len(distinct) < len(values):  # in a merged bucket it counts once, so it must everywhere
                return self.by_bucket(list(distinct.values()), p)
            counts = Counter(map(self._bucket_of, values))
            full = [index for index, each in enumerate(self.buckets) if counts[index] == len(each.members)]
            if isinstance(values, RecurringGradients):
                self._last_asked = weakref.ref(values), full
        merged = {index: whole for index in full if (whole := self._as_one(index, p))}
        if sum(len(self.buckets[index].members) for index in merged) == len(values):
            return list(merged.values())
        return [*merged.values(), *(each for each in values if self._bucket_of(each) not in merged)]

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero(self) -> None:
        progress, reduction = self.progress, self.reduction
        self.intake.recover()
        # A loop with an update of its own ends every step so, and should not pay a second exchange.
        is_routine = progress.phase is Phase.FINISHED and not self.contents.has_optimizer
        try:
            if reduction.communicates and not (is_routine or reduction.agreement.may_discard_alone()):
                self.module_buffers.catch_up()
                reduction.settle(Purpose.DISCARDING)
                reduction.wait()
            progress.check_still_capturing()
        finally:
            self._restart()
            self.contents.replays.allow_overwrite()

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def discard(self, slots: Sequence[Slot]) -> None:
        numbers = sorted({slot.number for slot in slots})
        if self.progress.phase is not Phase.FINISHED and self.settings.static_graph:
            raise StateError(
                "With static_graph=True, every step reduces all its gradients. Call finish() first."
            )
        self.grads.notice()
        if self.progress.phase is not Phase.FINISHED and self.reduction.sends_in_backward:
            self._settle(Purpose.DISCARDING_SOME)
            if any(self.progress.reduced) and not self.reduction.agreement.are_equal(numbers):
                raise ArgumentError(
                    "The ranks' gradients have already been added together, and they gave discard() "
                    "different parameters. Pass the same ones on every rank."
                )
        self.grads.drop(numbers)
        if self.progress.phase is Phase.FINISHED:
            self._complete_results()

    def scale_residuals(self, factor: Tensor) -> None:
        self.reduction.scale_residuals(factor)

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        self.reduction.clear_residuals_if(condition)

    @torch.no_grad()
    def close(self) -> None:
        progress = self.progress
        try:
            self.reduction.close()
            self.weights.wait()
        finally:  # a lost peer must not leave hooks behind
            self._sparse.close()
            self.grads.close()
            self.intake.close()
            self.before_forward.remove()
            self.weights.remove_hooks()
            for attachment in self._attachments:
                attachment.remove()
            give_back(self.intake)
            # An optimizer, an old graph or a kept `.grad` may still hold one of them.
            for part in (self.grads, self.contents, self.before_forward, self):
                vars(part).clear()
            self.progress, progress.phase = progress, Phase.CLOSED

    def before_round(self) -> None:
        self.before_forward.remove_if_needless()
        self.module_buffers.catch_up()
        if self.contents.spent:
            self.grads.drop_spent()
        self.contents.before_round()

    def before_send(self, bucket: Bucket) -> None:
        self.contents.before_send(bucket)

    def after_round(self) -> None:
        self._sparse.average()
        self.contents.after_sending_all()
        if self.reduction.sends_in_backward:
            self.grads.note_unused()

    def _settle(self, purpose: Purpose, read: object = None) -> None:
        """Brings the ranks in step, and for a purpose that finishes, completes the reduction."""
        progress, reduction = self.progress, self.reduction
        was_finished = progress.phase is Phase.FINISHED
        self._had_backward |= progress.passes > 0
        lost = self._main_grads.lost_writes() if purpose.finishes else []
        if purpose.finishes:
            progress.note_edit("main_grad", lost)
            progress.follow_capture()
            self.members.check_unchanged()
            self.module_buffers.catch_up()
            self.before_forward.remove_if_needless()
            if any(progress.reduced):  # the ranks can compare what they wrote only once it has left
                self.contents.send_owed()
        else:
            self.grads.decide()
        try:
            with profiled("reduce"):
                shapes = self.module_buffers.shapes()
                settled = reduction.settle(purpose, (read, shapes))
                if lost:
                    self._refuse_lost_write(lost[0])
                if settled.facts_differ:
                    self._refuse_difference(purpose, read, shapes)
                self.grads.learn(settled.used, are_reduced=True)
                if purpose.finishes:
                    return self._complete(settled, purpose)
                self._has_news |= reduction.complete([])
                # What is being discarded must not cost the others their residuals.
                if purpose in (Purpose.READING, Purpose.SAVING):
                    reduction.clear_residuals_of_overflow()
        except OutOfStepError:
            self._restart()
            raise
        if was_finished:
            progress.phase = Phase.FINISHED

    def _complete(self, settled: Settled, purpose: Purpose) -> None:
        progress, reduction = self.progress, self.reduction
        progress.used, progress.owes = settled.used, False
        if reduction.communicates and any(settled.late):
            reduction.shared.reopen()
        has_news, had_backward = reduction.complete(settled.late) or self._has_news, self._had_backward
        self._has_news = self._had_backward = False
        self._sparse.average()
        self._complete_results()
        reduction.clear_residuals_of_overflow()
        self.contents.before_shared_sums()
        has_gradients = self.contents.has_pending(range(len(progress.used)))
        reduction.shared.complete(progress.used, has_gradients, reduction.agreement)
        progress.reduced = list(progress.used)
        self._pool.trim()
        self.module_buffers.after_settling(has_news, had_backward)
        self.contents.after_finishing(has_news)
        self.grads.show()
        if has_news:  # taken now, since a clip may write to the result before the step asks
            self._reduced = {index: self._squares_of(index) for index in self._contributed}
        # After a look at empty buffers, the next `finish()` must meet a rank that has had gradients since.
        is_empty = not (has_gradients or reduction.shared.others_have_gradients)
        progress.phase = Phase.ACCUMULATING if is_empty else Phase.FINISHED
        progress.is_captured = None if is_empty and purpose is Purpose.FINISHING else progress.is_captured
        self._others_are_stepping = settled.stepping and purpose is not Purpose.STEPPING

    def _complete_results(self) -> None:
        self.progress.reduced, self.contents.has_holes = list(self.progress.used), False
        for bucket in self.buckets:
            bucket.complete()
        for slot in self._slots.values() if self.has_residuals else ():
            if not self.progress.used[slot.number]:
                slot.local.zero_()  # what arrived is a residual, not a gradient

    def _refuse_difference(self, purpose: Purpose, read: object, shapes: object) -> None:
        agreement = self.reduction.agreement
        self.reduction.wait()
        if not agreement.are_equal(shapes):
            self._restart()
            self.module_buffers.refuse_shapes()
        if purpose is Purpose.READING and not agreement.are_equal(read):
            raise OutOfStepError(
                f"The ranks read different `.grad`s, so all have discarded the step. {READ_ON_ALL_RANKS}"
            )
        raise OutOfStepError(
            "Only some ranks dropped, assigned or changed a gradient that they had already reduced together, "
            "so all have discarded the step. Do the same to `.grad` on every rank. To drop a batch on which "
            "one rank has failed, call buffers.zero() on all of them: zero_grad() concerns only its own."
        )

    def _refuse_lost_write(self, number: int) -> None:
        self.reduction.wait()
        self._restart()
        raise StateError(
            f"A `main_grad`, such as that of {self.members.trainable[number].name}, was written while it "
            "stood for no gradient, so the step is discarded. It does only from finish() until the next "
            "backward, and only if the parameter was used. Assign `.grad` or call buffers.add(), and turn "
            "off a layer's own accumulation into `main_grad`."
        )

    def _lost_main_grads(self) -> list[int]:
        return [number for number, attachment in enumerate(self._attachments) if attachment.lost_main_grad]

    def _bucket_of(self, values: Values) -> int | None:
        """None unless they are a gradient as these buffers hold it."""
        slot = self._slots.get(id(values.owner)) if type(values) is Gradient else None
        return slot.bucket if slot and (values.local is slot.local or values.local is None) else None

    def _as_one(self, index: int, p: float) -> Values | None:
        """What has the p-norm of all of a bucket's gradients."""
        bucket = self.buckets[index]
        if p == 2 and (squares := bucket.kept_squares()) is not None:
            return self._standing_for(index, squares)
        # The padding is zeros, which only the smallest magnitude would notice.
        if p == -math.inf or not all(map(self.progress.used.__getitem__, bucket.plan.members)):
            return None
        return Gradient(bucket.members[0].parameter, bucket.result, self._layouts[index])

    def _standing_for(self, index: int, squares: Tensor) -> KeptSquares:
        return KeptSquares(self.buckets[index].members[0].parameter, squares, self._layouts[index])

    def _squares_of(self, index: int) -> Tensor:
        kept = self.buckets[index].kept_squares()
        return kernels.sum_of_squares(self.buckets[index].result) if kept is None else kept

    def _restart(self) -> None:
        """Once the ranks are in step, forgets all gradients and all that was done to them."""
        if self.progress.phase is Phase.SENT:
            self.clear_residuals_if(True)  # they would feed the discarded gradients into the next step
        self.grads.drop_all()
        self.progress.note_settled()
        self.module_buffers.after_settling(has_news=False, had_backward=False)
        self._others_are_stepping = self._has_news = self._had_backward = False

    def _make_slots(self) -> Iterator[Slot]:
        layouts: dict[Layout, Layout] = {}
        for index, bucket in enumerate(self.buckets):
            for position, number in enumerate(bucket.plan.members):
                member = bucket.members[position]
                layout = layouts.setdefault(member.layout, _layout_of_shard(member.layout, self.settings))
                local, start = bucket.own_shard(bucket.result, position)
                yield Slot(member, number, index, position, local, layout, start)


def _make_buckets(members: Members, settings: Settings, pool: Pool) -> list[Bucket]:
    ranks, trainable = settings.bucket_team.size, members.trainable
    nbytes = settings.bucket_bytes or default_bucket_bytes(members.device.type, ranks)
    entries = [member.entry for member in trainable]
    plans = plan_buckets(entries, ranks, int(nbytes) // settings.dtype.itemsize, settings.wire.block)
    return [Bucket(plan, [trainable[index] for index in plan.members], settings, pool) for plan in plans]


def _layout_of_shard(layout: Layout, settings: Settings) -> Layout:
    cuts = (*layout.cuts, Cut(settings.shard_team, None)) if settings.sharded else layout.cuts
    replicas = settings.replica_team if settings.replica_team.size > 1 else None
    return replace(layout.summed, meshes=(*layout.meshes, settings.mesh), cuts=cuts, reduced_over=replicas)
