"""Taking each gradient from autograd, and following the pass: which buckets are full, and when it ends."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import store_of, streams_of
from gradkit.grad_buffers.bucket import Bucket, Slot
from gradkit.grad_buffers.ddp import Ddp
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.reduction import Reduction
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    after_outermost_backward,
    after_this_backward,
    backward_id,
    backward_reaches,
    untraced,
)

# On a CPU, a gradient this large is worth a launch of its own, while it is still in the cache.
STILL_IN_CACHE_ELEMENTS = 1 << 19
# How far ahead of its turn a full bucket may be, and still wait for it as autograd made it.
EARLY_BUCKETS = 2

_GRAD = attrgetter("grad")


class Intake:
    """Drains `.grad`, and sends or accumulates each bucket as soon as all its members have had a gradient.

    That is a guess, since a parameter in several reentrant checkpoints gets several. A wrong guess costs
    traffic, never correctness: the late gradient is sent afterwards.
    """

    def __init__(
        self,
        slots: Mapping[int, Slot],
        buckets: Sequence[Bucket],
        progress: Progress,
        reduction: Reduction,
        settings: Settings,
    ) -> None:
        self._slots, self._buckets, self._progress = slots, buckets, progress
        self._reduction, self._settings = reduction, settings
        members = [slot.member for slot in slots.values()]
        self._parameters, self._ddp = [member.parameter for member in members], Ddp(members)
        self._handles = [p.register_post_accumulate_grad_hook(_on_gradient) for p in self._parameters]
        self._syncing = True  # False under no_sync
        self._watched: set[int] = set()  # ids of the running pass and its inner ones
        self._awaited: list[set[int]] = []  # by bucket, the positions that have had no gradient in this pass
        self._absent: list[set[int]] = [set() for _ in buckets]  # and those that had none in the last
        self._streams, self._stream = streams_of(members[0].device) if members else None, None
        launches_early = not settings.shards_accumulator and members and members[0].device.type == "cpu"
        self._large = {
            id(m.parameter) for m in members if launches_early and m.shape.numel() >= STILL_IN_CACHE_ELEMENTS
        }

    def take(self, parameter: Tensor) -> None:
        """Runs for every gradient, so it does as little as it can until a bucket is full."""
        gradient, key, ddp = parameter.grad, id(parameter), self._ddp
        if gradient is None:
            return
        ddp.taken.add(key)
        if not ddp.is_served:
            parameter.grad = None
        member, number, index, position, _ = slot = self._slots[key]
        if backward_id() not in self._watched:
            if backward_id() == NO_BACKWARD:
                return self.add([(slot, gradient)])
            self._enter(member.name)
        bucket, awaited = self._buckets[index], self._awaited[index]
        if self._streams is not None:
            self._follow_stream()
        bucket.hold(position, member.local_gradient(gradient))
        self._progress.used[number] = True
        if position in awaited:
            awaited.remove(position)
            if not awaited:
                self._send_full_buckets()
                if not self._may_await_its_turn(index):
                    bucket.accumulate()
        else:
            self._absent[index].discard(position)
        if key in self._large and self._progress.phase is not Phase.SENDING:
            bucket.accumulate()

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def add(self, pairs: Sequence[tuple[Slot, Tensor]]) -> None:
        """Accumulates gradients that arrive outside a backward pass."""
        for slot, _ in pairs[:1]:
            self._progress.check_open(slot.member.name)
        for slot, local in [(slot, slot.member.local_gradient(gradient)) for slot, gradient in pairs]:
            self._progress.used[slot.number] = True
            self._buckets[slot.bucket].hold(slot.position, local)
        for index in dict.fromkeys(slot.bucket for slot, _ in pairs):
            self._buckets[index].accumulate()

    def drain(self) -> list[tuple[Slot, Tensor]]:
        """Empties every `.grad`, and returns those that no hook has seen, such as ones set by hand.

        It also drops the traces of a pass that an exception cut short.
        """
        unseen, grads = [], list(map(_GRAD, self._parameters))
        for slot, grad in (
            zip(self._slots.values(), grads, strict=True) if set(map(type, grads)) != {NoneType} else ()
        ):
            slot.member.parameter.grad = None
            if grad is not None and not (
                self._ddp.is_served and id(slot.member.parameter) in self._ddp.taken
            ):
                unseen.append((slot, grad))
        self._ddp.taken.clear()
        self._watched.clear()
        return unseen

    @contextmanager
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
        self._syncing = False

    @untraced
    @torch.no_grad()
    def sync_this_backward(self) -> None:
        if backward_id() == NO_BACKWARD:
            raise StateError(
                "Gradient buffers cannot follow DDP's join(). Give all ranks equally many batches."
            )
        if backward_id() not in self._watched:
            self._enter("The model")
        if self._open_round():
            self._send_full_buckets()

    def close(self) -> None:
        self.drain()
        for handle in self._handles:
            handle.remove()

    def _enter(self, receiver: str) -> None:
        """Notes a backward pass, or an inner one of it."""
        self._progress.check_open(receiver)
        if not self._watched:
            self._begin()
        self._watched.add(backward_id())
        after_outermost_backward(self._end)

    def _begin(self) -> None:
        # A parameter that is always unused would hold back its bucket and all later ones. Reentrant
        # checkpoints hide theirs from the engine, so it must also have had no gradient last time.
        self._absent = [
            {position for position in absent if not backward_reaches(bucket.members[position].parameter)}
            for bucket, absent in zip(self._buckets, self._absent, strict=True)
        ]
        self._awaited = [
            set(range(len(bucket.members))) - absent
            for bucket, absent in zip(self._buckets, self._absent, strict=True)
        ]
        if self._syncing or self._settings.shards_accumulator:
            self._open_round()

    def _open_round(self) -> bool:
        wanted = self._reduction.communicates and self._settings.sends_in_backward
        if opens := wanted and self._progress.phase is not Phase.SENDING:
            self._reduction.begin_round()
        return opens

    def _may_await_its_turn(self, index: int) -> bool:
        """Whether a full bucket stays as autograd made it, rather than pay a pass through the accumulator."""
        # Neighbours often fill out of order, as a layer's weight and bias do.
        is_just_early = 0 < index - self._progress.next_bucket <= EARLY_BUCKETS
        return self._settings.shards_accumulator or (self._progress.phase is Phase.SENDING and is_just_early)

    def _send_full_buckets(self) -> None:
        progress = self._progress
        while self._settings.overlap and progress.phase is Phase.SENDING:
            if progress.next_bucket == len(self._buckets) or self._awaited[progress.next_bucket]:
                return
            self._reduction.send_next()

    @torch.no_grad()
    def _end(self) -> None:
        if not self._watched:
            return  # each inner pass has asked for this call
        self._watched.clear()
        for absent, awaited in zip(self._absent, self._awaited, strict=True):
            absent |= awaited
        if self._streams is not None:
            self._follow_stream()
        self._reduction.end_round()
        for bucket in self._buckets:
            bucket.accumulate()
        after_this_backward(self._ddp.after_backward)

    def _follow_stream(self) -> None:
        """Autograd makes each gradient on the stream of its forward, and one launch takes several."""
        assert self._streams is not None
        stream = self._streams.current()
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for gradient in (held for bucket in self._buckets for held in bucket.held):
                if gradient.layout is torch.strided:
                    self._streams.record_stream(gradient, stream)
        self._stream = stream


@untraced
def _on_gradient(parameter: Tensor) -> None:
    # A hook that held its owner would form a cycle through autograd's C++ side, which is never collected.
    store: Any = store_of(parameter)
    if store is not None:
        store.intake.take(parameter)
