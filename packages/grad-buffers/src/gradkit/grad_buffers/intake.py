"""Taking each gradient from autograd, and following the pass: which buckets are full, and when it ends."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import cast

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import streams_of, warn_caller
from gradkit.grad_buffers.bucket import Bucket, Slot
from gradkit.grad_buffers.ddp import Ddp
from gradkit.grad_buffers.members import Member, Members, having_grads
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.reduction import Reduction
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    after_outermost_backward,
    after_this_backward,
    backward_id,
    backward_reaches,
)
from gradkit.kernels.internal import check_mode, never_traced, untraced

# On a CPU, a gradient this large is worth a launch of its own, while it is still in the cache.
STILL_IN_CACHE_ELEMENTS = 1 << 19
# How far ahead of its turn a full bucket may be, and still wait for it as autograd made it.
EARLY_BUCKETS = 2

_intakes: "weakref.WeakKeyDictionary[Intake, None]" = weakref.WeakKeyDictionary()  # as they were built


class Intake:
    """Drains `.grad`, and sends or accumulates each bucket as soon as all its members have had a gradient.

    That is a guess, since a parameter in several reentrant checkpoints gets several. A wrong guess costs
    traffic, never correctness: the late gradient is sent afterwards.
    """

    def __init__(
        self,
        slots: Mapping[int, Slot],
        members: Members,
        buckets: Sequence[Bucket],
        progress: Progress,
        reduction: Reduction,
        settings: Settings,
    ) -> None:
        self._slots, self._members, self._buckets, self._progress = slots, members, buckets, progress
        self._reduction, self._settings, self._ddp = reduction, settings, Ddp(members.trainable)
        self._syncing = True  # False under no_sync
        self._is_scheduled = False  # whether a pipeline schedule, and not each pass, says when to send
        self._reachable: Sequence[set[int]] | None = None  # by bucket, the running pipeline stage's positions
        self._watched: set[int] = set()  # ids of the running pass and its inner ones
        self._trusted: int | None = None  # that of a pass whose plain gradients may take the short way
        self._awaited: list[set[int]] = []  # by bucket, the positions that have had no gradient in this pass
        self._absent: list[set[int]] = [set() for _ in buckets]  # and those that had none in the last
        self._streams, self._stream = streams_of(members.device), None
        _intakes[self], hook = None, self._hook()
        self._handles = [
            parameter.register_post_accumulate_grad_hook(hook) for parameter in members.parameters
        ]

    def _hook(self) -> Callable[[Tensor], None]:
        # A hook that held its owner would form a cycle through autograd's C++ side, which is never collected.
        owner = weakref.ref(self)
        small = {key: slot[1:4] for key, slot in self._slots.items() if not self._is_large(slot.member)}

        def on_gradient(parameter: Tensor) -> None:
            """The short way, for a gradient that only has to wait in its bucket. `_take` does the rest."""
            intake, gradient, place = owner(), parameter.grad, small.get(id(parameter))
            if intake is None or gradient is None:
                return
            if place is None or intake._trusted != backward_id() or type(gradient) is not Tensor:
                return intake._take(parameter, gradient)
            number, index, position = place
            awaited, held = intake._awaited[index], intake._buckets[index].held
            if len(awaited) < 2 or position not in awaited or position in held:
                return intake._take(parameter, gradient)
            parameter.grad, held[position], intake._progress.used[number] = None, gradient, True
            awaited.remove(position)
            if intake._streams is not None:
                intake._follow_stream()

        return never_traced(on_gradient)

    def _take(self, parameter: Tensor, gradient: Tensor) -> None:
        if self._ddp.is_served:
            self._ddp.taken.add(id(parameter))
        else:
            parameter.grad = None
        member, number, index, position, _ = slot = self._slots[id(parameter)]
        if backward_id() == NO_BACKWARD:
            return self.add([(slot, gradient)])
        self._enter(member.name)
        bucket, awaited = self._buckets[index], self._awaited[index]
        self._follow_stream()
        bucket.hold(position, member.local_gradient(gradient))
        self._progress.used[number] = True
        if bucket.contributions.are_measured and not (position in awaited or position in self._absent[index]):
            self._spoil_if_sent(index, member)
        self._absent[index].discard(position)
        if position in awaited:
            awaited.remove(position)
            if not awaited:
                self._send_full_buckets()
                if not self._may_await_its_turn(index):
                    bucket.accumulate()
        if self._is_large(member) and self._progress.phase is not Phase.SENDING:
            bucket.accumulate()

    def _spoil_if_sent(self, index: int, member: Member) -> None:
        """The squares of two pieces of one gradient do not add up to those of their sum."""
        if self._progress.phase is Phase.SENDING and index < self._progress.next_bucket:
            self._buckets[index].contributions.spoil()
            warn_caller(
                f"{member.name} got a second gradient after its bucket had left, as under reentrant "
                "checkpoints. So a stage such as NoiseScale cannot measure this step. Pass "
                "use_reentrant=False, or give the buffers overlap=False."
            )

    def _is_large(self, member: Member) -> bool:
        is_cached = member.device.type == "cpu" and not self._settings.shards_accumulator
        return is_cached and member.shape.numel() >= STILL_IN_CACHE_ELEMENTS

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def add(self, pairs: Sequence[tuple[Slot, Tensor]]) -> None:
        """Accumulates gradients that arrive outside a backward pass."""
        self._hold(pairs)
        for index in dict.fromkeys(slot.bucket for slot, _ in pairs):
            self._buckets[index].accumulate()

    def drain(self) -> list[tuple[Slot, Tensor]]:
        """Empties every `.grad`, and returns those that no hook has seen, such as ones set by hand.

        It also drops the traces of a pass that an exception cut short.
        """
        unseen = self._take_unseen()
        for parameter in having_grads(self._members.parameters) if self._ddp.taken else ():
            parameter.grad = None
        self._ddp.taken.clear()
        self._watched.clear()
        self._trusted = None
        return unseen

    @contextmanager
    @never_traced
    def no_sync(self) -> Iterator[None]:
        syncing, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = syncing

    def serves(self, parameter: Tensor) -> bool:
        return id(parameter) in self._slots

    def serve_ddp(self) -> None:
        """From now on, only a backward pass that calls `sync_this_backward` communicates."""
        self._handles += self._ddp.serve()

    @untraced
    @torch.no_grad()
    def sync_this_backward(self) -> None:
        if backward_id() == NO_BACKWARD:
            raise StateError(
                "Gradient buffers cannot follow DDP's join(). Give all ranks equally many batches."
            )
        self._enter("The model")
        if not self._is_scheduled and self._open_round():
            self._send_full_buckets()

    def serve_schedule(self) -> None:
        """From now on, only a `scheduled_pass` communicates."""
        self._is_scheduled = True

    @contextmanager
    def scheduled_pass(self, reachable: Sequence[set[int]], complete: int, early: bool) -> Iterator[None]:
        """Surrounds one backward of a pipeline stage, which may also set `.grad` by hand.

        It can reach the positions `reachable`, and is the last to reach the first `complete` buckets. With
        `early`, those may leave before it is over.
        """
        progress, end = self._progress, len(self._buckets) if self._settings.shards_accumulator else complete
        if end and (self._syncing or self._settings.shards_accumulator):
            self._open_round()
        progress.end_bucket, self._reachable = end if early else 0, reachable
        try:
            yield
        finally:
            progress.end_bucket, self._reachable = 0, None
        self._end_scheduled_pass(end)

    def close(self) -> None:
        self.drain()
        for handle in self._handles:
            handle.remove()

    def _hold(self, pairs: Sequence[tuple[Slot, Tensor]]) -> None:
        for slot, _ in pairs[:1]:
            self._progress.check_open(slot.member.name)
            self._progress.follow_capture()
        for slot, local in [(slot, slot.member.local_gradient(gradient)) for slot, gradient in pairs]:
            self._progress.used[slot.number] = True
            self._buckets[slot.bucket].hold(slot.position, local)

    def _take_unseen(self) -> list[tuple[Slot, Tensor]]:
        unseen = []
        for parameter in having_grads(self._members.parameters):
            if id(parameter) not in self._ddp.taken:
                unseen.append((self._slots[id(parameter)], cast(Tensor, parameter.grad)))
                parameter.grad = None
        return unseen

    @untraced
    @torch.no_grad()
    def _end_scheduled_pass(self, end: int) -> None:
        progress = self._progress
        self._hold(self._take_unseen())
        while progress.phase is Phase.SENDING and progress.next_bucket < end:
            self._reduction.send_next()
        if end == len(self._buckets):
            self._reduction.end_round()
        for bucket in self._buckets:
            bucket.accumulate()

    def _enter(self, receiver: str) -> None:
        """Notes a backward pass, or an inner one of it."""
        if backward_id() in self._watched:
            return
        self._progress.check_open(receiver)
        check_mode(self._buckets[0].result)
        if not self._watched:
            self._begin()
        self._watched.add(backward_id())
        after_outermost_backward(self._end)

    def _begin(self) -> None:
        self._progress.follow_capture()
        # A parameter that is always unused would hold back its bucket and all later ones. Reentrant
        # checkpoints hide theirs from the engine, so it must also have had no gradient last time.
        reachable = self._reachable or [set(range(len(bucket.members))) for bucket in self._buckets]
        for bucket, absent, positions in zip(self._buckets, self._absent, reachable, strict=True):
            if absent:
                absent -= {p for p in absent & positions if backward_reaches(bucket.members[p].parameter)}
        self._awaited = list(map(set.difference, reachable, self._absent))
        # With create_graph, gradients need detaching.
        self._trusted = None if self._ddp.is_served or torch.is_grad_enabled() else backward_id()
        if self._ddp.is_served:
            self._hold(self._take_unseen())  # set by hand, and DDP is about to overwrite them
        syncs = self._syncing and not self._ddp.is_served
        if not self._is_scheduled and (syncs or self._settings.shards_accumulator):
            self._open_round()

    def _open_round(self) -> bool:
        if opens := self._progress.phase is not Phase.SENDING and self._reduction.may_send_in_backward():
            self._reduction.begin_round(may_be_last=self._syncing)
        return opens

    def _may_await_its_turn(self, index: int) -> bool:
        """Whether a full bucket stays as autograd made it, rather than pay a pass through the accumulator."""
        # Neighbours often fill out of order, as a layer's weight and bias do.
        is_just_early = 0 < index - self._progress.next_bucket <= EARLY_BUCKETS
        return self._settings.shards_accumulator or (self._progress.phase is Phase.SENDING and is_just_early)

    def _send_full_buckets(self) -> None:
        progress = self._progress
        while self._settings.overlap and progress.phase is Phase.SENDING:
            if progress.next_bucket >= progress.end_bucket or self._awaited[progress.next_bucket]:
                return
            self._reduction.send_next()

    @torch.no_grad()
    def _end(self) -> None:
        if not self._watched:
            return  # each inner pass has asked for this call
        # Passes end in the order of their first gradients, which may differ between the ranks.
        for earlier in takewhile(lambda intake: intake is not self, list(_intakes)):
            if backward_id() in earlier._watched:
                earlier._end()
        self._watched.clear()
        self._trusted = None
        for absent, awaited in zip(self._absent, self._awaited, strict=True):
            absent |= awaited
        self._follow_stream()
        # Autograd orders the next pass after this stream, for which a capture may not wait.
        self._stream = None
        if not self._is_scheduled:
            self._reduction.end_round()
        for bucket in self._buckets if self._reachable is None else ():  # or the scheduled pass goes on
            bucket.accumulate()
        after_this_backward(lambda: self._ddp.after_backward(self._had_gradient))

    def _had_gradient(self, parameter: Tensor) -> bool:
        slot = self._slots[id(parameter)]
        return slot.position not in self._absent[slot.bucket]

    def _follow_stream(self) -> None:
        """Autograd makes each gradient on the stream of its forward, and one launch takes several."""
        if self._streams is None:
            return
        stream = self._streams.current()
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for gradient in (held for bucket in self._buckets for held in bucket.held.values()):
                if gradient.layout is torch.strided:
                    self._streams.record_stream(gradient, stream)
        self._stream = stream
