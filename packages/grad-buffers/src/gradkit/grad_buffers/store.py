"""Where gradients are kept from the autograd hook to the step. Norms, clipping and the step ask here."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError, OutOfStepError, StateError
from gradkit.core.internal import Cut, Gradient, KeptSquares, Layout, Pool, attach_layout, write_count
from gradkit.grad_buffers.attachment import Attachment
from gradkit.grad_buffers.backward import BackwardPasses
from gradkit.grad_buffers.bucket import Bucket
from gradkit.grad_buffers.hooks import ParameterHooks
from gradkit.grad_buffers.members import Member, Members
from gradkit.grad_buffers.plan import default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.reduction import Reduction
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.startup import broadcast_weights, check_ranks_agree, sharing_teams
from gradkit.grad_buffers.torch_private import NO_BACKWARD, backward_id, untraced
from gradkit.grad_buffers.weights import ShardedWeights


class Slot(NamedTuple):
    """Where one parameter's gradient goes, and this rank's part of its result."""

    member: Member
    number: int  # among all members
    bucket: int
    position: int  # in the bucket
    part: Gradient


class Store:
    def __init__(self, members: Members, settings: Settings) -> None:
        self.members, self.settings, device = members, settings, members.device
        check_ranks_agree(members, settings)
        self._pool = Pool(device)
        self.buckets = _make_buckets(members, settings, self._pool)
        self.reduction = Reduction(self.buckets, settings, device, list(sharing_teams(members)))
        if settings.broadcast:
            broadcast_weights(members, settings)
        self._slots = {id(slot.member.parameter): slot for slot in self._make_slots()}
        self.hooks = ParameterHooks(members.trainable, self._receive)
        self.passes = BackwardPasses(self.buckets, self.reduction, settings, self.hooks.after_backward)
        self.weights = ShardedWeights(self.buckets, self.reduction.transport, members, settings)
        self.used = [False] * len(members.trainable)
        self.finished = False
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that consume them
        self._kept: dict[int, tuple[Tensor, int]] = {}  # by bucket: the sum of squares, and the write count
        self._attachments = [
            Attachment(part.owner, self, part.local if part.start is None else None)
            for *_, part in self._slots.values()
        ]

    def slot(self, parameter: Tensor) -> Slot:
        if id(parameter) not in self._slots:
            frozen = next((name for name, other in self.members.frozen.items() if other is parameter), None)
            which = f"{frozen} is frozen, and" if frozen else "This parameter"
            raise ArgumentError(f"{which} has no gradient in these buffers. Pass one that they train.")
        return self._slots[id(parameter)]

    def gradient(self, parameter: Tensor) -> Gradient:
        slot = self._slots[id(parameter)]
        return slot.part if self.used[slot.number] else slot.part._replace(local=None)

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def add(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Accumulates gradients that arrive outside a backward pass."""
        slots = [self.slot(parameter) for parameter, _ in pairs]
        local = [self._accepted(slot, gradient) for slot, (_, gradient) in zip(slots, pairs, strict=True)]
        for slot, gradient in zip(slots, local, strict=True):
            self.used[slot.number] = True
            self.buckets[slot.bucket].hold(slot.position, gradient)
        for index in dict.fromkeys(slot.bucket for slot in slots):
            self.buckets[index].accumulate()

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def finish(self) -> None:
        if self.finished:
            self._kept.clear()  # the user has had control since, and writes through `.data` leave no trace
            return
        self.members.check_unchanged()
        self.add(self.hooks.drain())
        self.passes.forget()
        try:
            self.used = self.reduction.complete(self.used)
        except OutOfStepError:
            self._reset()
            raise
        self.finished = True
        self._pool.trim()
        if self.settings.dtype != torch.float64:  # whose squares can overflow
            for index, bucket in enumerate(self.buckets):
                if bucket.reduction is not None and (squares := bucket.reduction.wait()) is not None:
                    self._kept[index] = squares, write_count(bucket.result)
        if self.settings.wire.error_feedback:
            self._zero_unused()

    def forget_squares(self) -> None:
        self._kept.clear()

    def kept_squares(self, gradients: Sequence[Gradient]) -> Iterator[KeptSquares]:
        by_bucket: dict[int, list[Gradient]] = {}
        for gradient in gradients if self._kept else ():
            by_bucket.setdefault(self._slots[id(gradient.owner)].bucket, []).append(gradient)
        for index, covered in by_bucket.items():
            bucket, (squares, writes) = self.buckets[index], self._kept.get(index, (None, None))
            if (
                squares is not None
                and len(covered) == len(bucket.members)
                and writes == write_count(bucket.result)
            ):
                yield KeptSquares(squares, covered)

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero(self) -> bool:
        """Returns whether there was a gradient to discard, here or on a rank that this one heard from."""
        try:
            return any(self.used if self.finished else self.reduction.abandon(self.used))
        finally:
            self._reset()

    def serve_ddp(self) -> None:
        """From now on, only a backward pass that calls `sync_this_backward` communicates."""
        self.hooks.serve_ddp()
        self.passes.syncing = False

    @untraced
    @torch.no_grad()
    def sync_this_backward(self) -> None:
        if backward_id() == NO_BACKWARD:
            raise StateError(
                "Gradient buffers cannot follow DDP's join(). Give all ranks equally many batches."
            )
        self._check_open("The model")
        self.passes.enter(sync=True)

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        self.reduction.clear_residuals_if(condition)

    @torch.no_grad()
    def close(self) -> None:
        try:
            self.reduction.close()
            self.weights.wait()
        finally:  # a lost peer must not leave hooks behind
            self.hooks.drain()
            self.hooks.remove()
            self.weights.remove_hooks()
            for attachment in self._attachments:
                attachment.remove()
            vars(self).clear()  # an optimizer or an old graph may still hold this object

    def _reset(self) -> None:
        self.hooks.drain()
        self.passes.forget()
        if not self.finished and any(bucket.reduction is not None for bucket in self.buckets):
            self.clear_residuals_if(True)  # they would feed the discarded gradients into the next step
        for bucket in self.buckets:
            bucket.reset()
        self.used, self.finished = [False] * len(self.used), False
        self._kept.clear()

    def _receive(self, parameter: Tensor, gradient: Tensor) -> None:
        if backward_id() == NO_BACKWARD:
            self.add([(parameter, gradient)])
            return
        slot = self._slots[id(parameter)]
        local = self._accepted(slot, gradient)
        self.used[slot.number] = True
        self.passes.receive(slot.bucket, slot.position, local)

    def _accepted(self, slot: Slot, gradient: Tensor) -> Tensor:
        self._check_open(slot.member.name)
        return slot.member.local_gradient(gradient)

    def _check_open(self, receiver: str) -> None:
        if self.finished:
            raise StateError(
                f"{receiver} got a gradient after the buffers were finished, by finish() or by a norm or "
                "clip. Call optimizer.step() or buffers.zero() before the next backward."
            )

    def _zero_unused(self) -> None:
        for slot in self._slots.values():
            if not self.used[slot.number] and slot.part.local is not None:
                slot.part.local.zero_()  # what arrived is a residual, not a gradient

    def _make_slots(self) -> Iterator[Slot]:
        layouts: dict[Layout, Layout] = {}
        for index, bucket in enumerate(self.buckets):
            for position, (number, member) in enumerate(
                zip(bucket.plan.members, bucket.members, strict=True)
            ):
                layout = layouts.setdefault(member.layout, _layout_of_part(member.layout, self.settings))
                local, start = bucket.own_part(bucket.result, position)
                attach_layout(local, layout)
                yield Slot(member, number, index, position, Gradient(member.parameter, local, layout, start))


def _make_buckets(members: Members, settings: Settings, pool: Pool) -> list[Bucket]:
    ranks, trainable = settings.bucket_team.size, members.trainable
    nbytes = settings.bucket_bytes or default_bucket_bytes(members.device.type, ranks)
    entries = [member.entry for member in trainable]
    plans = plan_buckets(entries, ranks, int(nbytes) // settings.dtype.itemsize, settings.wire.block)
    return [Bucket(plan, [trainable[index] for index in plan.members], settings, pool) for plan in plans]


def _layout_of_part(layout: Layout, settings: Settings) -> Layout:
    cuts = (*layout.cuts, Cut(settings.shard_team, None)) if settings.sharded else layout.cuts
    return replace(layout.summed, meshes=(*layout.meshes, settings.mesh), cuts=cuts)
