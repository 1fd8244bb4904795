"""Where gradients are kept from the autograd hook to the step. Norms, clipping and the step ask here."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, OutOfStepError, StateError
from gradkit.core.internal import (
    Cut,
    Gradient,
    KeptSquares,
    Layout,
    Pool,
    Values,
    local_tensor,
    profiled,
    write_count,
)
from gradkit.grad_buffers.attachment import Attachment
from gradkit.grad_buffers.broadcasts import broadcast_module_buffers, broadcast_weights
from gradkit.grad_buffers.bucket import Bucket, Slot
from gradkit.grad_buffers.intake import Intake
from gradkit.grad_buffers.members import Members, having_grads, sharing_teams
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.plan import default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.reduction import Reduction
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.shards import AroundReduction, Buffers, Place
from gradkit.grad_buffers.startup import all_or_none, check_ranks_agree
from gradkit.grad_buffers.weights import ShardedWeights
from gradkit.grad_buffers.zeroed import Zeroed
from gradkit.kernels.internal import check_mode, untraced


class Store(Buffers):
    def __init__(self, members: Members, settings: Settings) -> None:
        self.members, self.settings, self.device = members, settings, members.device
        self.reducing_team, self.averages = settings.reducing_team, settings.average
        self.names_axes = bool(settings.replicate + settings.shard)
        self.has_residuals = settings.wire.error_feedback
        self._pool, self.progress = Pool(self.device), Progress(len(members.trainable), self.device)
        sharing = list(sharing_teams(members, settings.reducing_team))
        with all_or_none(settings.reducing_team, sharing):
            check_ranks_agree(members, settings)
            self.buckets = _make_buckets(members, settings, self._pool)
        self.reduction = Reduction(self.buckets, self.progress, settings, members, sharing)
        if settings.broadcast:
            broadcast_weights(members, settings)
        self._slots = {id(slot.member.parameter): slot for slot in self._make_slots()}
        slots = self._slots.values()
        self._absent = {key: slot.gradient._replace(local=None) for key, slot in self._slots.items()}
        self._bucket_of = {
            id(each): s.bucket for s in slots for each in (s.gradient, self._absent[id(s.gradient.owner)])
        }
        self._whole = {
            s.bucket: Gradient(s.gradient.owner, self.buckets[s.bucket].result, s.gradient.layout)
            for s in slots
        }
        self._kept: dict[int, tuple[KeptSquares, int]] = {}  # by bucket, with its write count then
        self._last_asked: tuple[Sequence[Values], list[int]] = (), []  # gradients, and the buckets they fill
        self._contributed: dict[int, Layout] = {}  # by measured bucket: that of what the ranks put in
        self._reduced: list[Values] = []  # and the squares of what came out
        self.intake = Intake(self._slots, members, self.buckets, self.progress, self.reduction, settings)
        self.weights = ShardedWeights(self.buckets, self.reduction.transport, members, settings)
        self.optimizers = weakref.WeakSet()
        self._zeroed = Zeroed()
        self.has_lent = False  # whether `local_grad` has been called in this step
        self._attachments = [
            Attachment(s.gradient.owner, self, s.lent() if s.gradient.start is None else None) for s in slots
        ]

    @property
    def closed(self) -> bool:
        return self.progress.phase is Phase.CLOSED

    @property
    def used(self) -> Sequence[bool]:
        return self.progress.used

    def slot(self, parameter: Tensor) -> Slot:
        if id(parameter) not in self._slots:
            frozen = next((name for name, other in self.members.frozen.items() if other is parameter), None)
            which = f"{frozen} is frozen, and" if frozen else "This parameter"
            raise ArgumentError(f"{which} has no gradient in these buffers. Pass one that they train.")
        return self._slots[id(parameter)]

    def place_of(self, parameter: Tensor) -> Place:
        member, number, bucket, _, gradient = self.slot(parameter)
        assert gradient.local is not None
        name = member.name if self.members.modules else None
        team = self.settings.shard_team if self.settings.sharded else None
        return Place(name, gradient, gradient.local.numel(), bucket, member.order, team, member.whole, number)

    def gradient(self, parameter: Tensor) -> Gradient:
        slot = self._slots[id(parameter)]
        exists = self.progress.used[slot.number] or slot.number in self._zeroed
        return slot.gradient if exists else self._absent[id(parameter)]

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def finish(self) -> None:
        for bucket in self.buckets[:1]:
            check_mode(bucket.result)
        if self.progress.phase is Phase.FINISHED:
            self._kept.clear()  # the user has had control since, and writes through `.data` leave no trace
            return
        self.progress.follow_capture()
        self.members.check_unchanged()
        if unseen := self.intake.drain():
            self.intake.add(unseen)
        try:
            with profiled("reduce"):
                self.reduction.complete()
        except OutOfStepError:
            self._restart()
            raise
        self._pool.trim()
        if self.settings.broadcast_buffers:
            broadcast_module_buffers(self.members, self.settings, self.reduction.agreement.are_equal)
        # The squares of fp64 values can overflow.
        for index, bucket in enumerate(self.buckets if self.settings.dtype != torch.float64 else ()):
            if bucket.reduction is not None and (squares := bucket.reduction.wait()) is not None:
                owner, _, layout, _ = self._whole[index]
                self._kept[index] = KeptSquares(owner, squares, layout), write_count(bucket.result)
        for _, number, _, _, gradient in self._slots.values() if self.has_residuals else ():
            if not self.progress.used[number] and gradient.local is not None:
                gradient.local.zero_()  # what arrived is a residual, not a gradient
        # Taken now, since a clip may write to the result before the step asks.
        self._reduced = [self._squares_of(index) for index in self._contributed]
        self._reopen_if_empty()

    def begin_step(self) -> None:
        if self.progress.phase is not Phase.FINISHED:
            self.reduction.stepping = True
            return
        self.progress.follow_capture()
        missed = [False] * len(self.progress.used)
        for parameter in having_grads(self.members.parameters):
            missed[self.slot(parameter).number] = not self._is_result(parameter)
        for attachment, slot in zip(self._attachments, self._slots.values(), strict=True):
            missed[slot.number] |= attachment.lost_main_grad
        if not self.reduction.stepping:  # or a rank finished inside its own step, and is past this point
            missed = self.reduction.agreement.on_any_rank(missed)
        if any(missed):
            raise StateError(
                f"The `.grad` or `main_grad` of {self.members.trainable[missed.index(True)].name} was "
                "assigned after finish(), a norm or a clip had finished the buffers, so the step would miss "
                "it. Assign `.grad` before those, or write into buffers.local_grad(parameter)."
            )
        self.members.check_unchanged()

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
                if bucket.reduction is not None:
                    bucket.contributions.spoil()

    def around_reduction(self) -> AroundReduction:
        before: list[Values] = []
        rounds = 1
        for index, layout in self._contributed.items():
            members, contributions = self.buckets[index].members, self.buckets[index].contributions
            before += [KeptSquares(members[0].parameter, each, layout) for each in contributions.squares]
            rounds = max([rounds, *contributions.rounds.values()])
        return AroundReduction(before, self._reduced, rounds * self.reducing_team.size)

    def forget_squares(self) -> None:
        self._kept.clear()

    def by_bucket(self, values: Sequence[Values], p: float) -> Sequence[Values]:
        if values is not self._last_asked[0]:  # every step asks about the same list
            distinct = dict(zip(map(id, values), values, strict=True))
            if len(distinct) < len(values):  # in a merged bucket it counts once, so it must everywhere
                return self.by_bucket(list(distinct.values()), p)
            counts = Counter(map(self._bucket_of.get, distinct))
            full = [
                index for index, bucket in enumerate(self.buckets) if counts[index] == len(bucket.members)
            ]
            self._last_asked = values if None not in counts else (), full
        merged = {index: whole for index in self._last_asked[1] if (whole := self._as_one(index, p))}
        if sum(len(self.buckets[index].members) for index in merged) == len(values):
            return list(merged.values())
        return [*merged.values(), *(each for each in values if self._bucket_of.get(id(each)) not in merged)]

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero(self, keeps_zeros: bool = False) -> bool:
        used: Sequence[bool] = ()
        try:
            if self.progress.phase is Phase.FINISHED:
                used = self.progress.used
                if self.optimizers:  # without one, the user's own update may have applied the gradients
                    self.clear_residuals_if(True)
            elif self.reduction.abandon():
                used = self.progress.used
            if self.progress.is_captured:
                self.progress.follow_capture()
            return any(self.progress.used)
        finally:
            self._zeroed.note_zero_grad(keeps_zeros, used)
            self._restart()

    def consume(self) -> None:
        used = self.progress.used
        if self.progress.phase is Phase.FINISHED:
            self._restart()
        else:
            self.zero(keeps_zeros=True)
        self._zeroed.note_step(used)
        self.reduction.agreement.note_step()

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def discard(self, slots: Sequence[Slot]) -> None:
        try:
            self.reduction.withdraw(slots)
        except OutOfStepError:
            self._restart()
            raise
        for slot in slots:
            self.buckets[slot.bucket].forget(slot.position)
            slot.member.parameter.grad, self.progress.used[slot.number] = None, False
            self._zeroed.discard(slot.number)
        self._kept.clear()
        if self.progress.phase is Phase.FINISHED:
            self._reopen_if_empty()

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
            self.intake.close()
            self.weights.remove_hooks()
            for attachment in self._attachments:
                attachment.remove()
            vars(self).clear()  # an optimizer or an old graph may still hold this object
            self.progress, progress.phase = progress, Phase.CLOSED

    def _as_one(self, index: int, p: float) -> Values | None:
        """What has the p-norm of all of a bucket's gradients."""
        bucket, kept = self.buckets[index], self._kept.get(index)
        if p == 2 and kept is not None and kept[1] == write_count(bucket.result):
            return kept[0]
        # The padding is zeros, which only the smallest magnitude would notice.
        used = self.progress.used
        all_used = all(map(used.__getitem__, bucket.plan.members))
        return self._whole[index] if all_used and p != -math.inf else None

    def _squares_of(self, index: int) -> KeptSquares:
        if isinstance(kept := self._as_one(index, 2.0), KeptSquares):
            return kept
        owner, _, layout, _ = self._whole[index]
        return KeptSquares(owner, kernels.sum_of_squares(self.buckets[index].result), layout)

    def _is_result(self, parameter: Tensor) -> bool:
        """Whether `.grad` is a view of the result, as after `p.grad = buffers.local_grad(p)`."""
        assert parameter.grad is not None
        grad, result = local_tensor(parameter.grad), self.slot(parameter).gradient.local
        return result is not None and grad.layout is torch.strided and grad.data_ptr() == result.data_ptr()

    def _reopen_if_empty(self) -> None:
        """Looking at empty buffers does not bar the next backward. All ranks decide alike."""
        if not (any(self.progress.used) or self.reduction.shared.others_have_gradients):
            self._restart()

    def _restart(self) -> None:
        self.has_lent = False
        self.intake.drain()
        if self.progress.phase is not Phase.FINISHED and any(b.reduction is not None for b in self.buckets):
            self.clear_residuals_if(True)  # they would feed the discarded gradients into the next step
        self.reduction.restart()
        self.progress.restart()
        self._kept.clear()

    def _make_slots(self) -> Iterator[Slot]:
        layouts: dict[Layout, Layout] = {}
        for index, bucket in enumerate(self.buckets):
            for position, number in enumerate(bucket.plan.members):
                member = bucket.members[position]
                layout = layouts.setdefault(member.layout, _layout_of_shard(member.layout, self.settings))
                local, start = bucket.own_shard(bucket.result, position)
                yield Slot(member, number, index, position, Gradient(member.parameter, local, layout, start))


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
