"""Following a backward pass's gradients into their buckets: which are full, and so may leave."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.core.internal import streams_of, warn_caller
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.torch_private import backward_reaches

# On a CPU, a gradient this large is worth a launch of its own, while it is still in the cache.
STILL_IN_CACHE_ELEMENTS = 1 << 16
# How far ahead of its turn a full bucket may be, and still wait for it as autograd made it.
EARLY_BUCKETS = 2


class Intake:
    """Sends or accumulates each bucket as soon as all its members have had a gradient.

    That is a guess, since a parameter in several reentrant checkpoints gets several. A wrong guess costs
    traffic, never correctness: the late gradient is sent afterwards.
    """

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self._buckets = reduction, reduction.buckets
        self._progress, self._settings = reduction.progress, reduction.settings
        # Each is positions by bucket.
        self._all = [set(range(len(bucket.members))) for bucket in self._buckets]
        self.reachable: Sequence[set[int]] | None = None  # those of the running pipeline stage
        self.awaited = [set[int]() for _ in self._buckets]  # those that have had no gradient in this pass
        self._absent = [set[int]() for _ in self._buckets]  # and those that had none in the last
        self.streams, self.last_stream = streams_of(reduction.members.device), None

    def begin_pass(self) -> None:
        # A parameter that is always unused would hold back its bucket and all later ones. Reentrant
        # checkpoints hide theirs from the engine, so it must also have had no gradient last time.
        for index, positions in enumerate(self.reachable or self._all):
            bucket, absent, awaited = self._buckets[index], self._absent[index], self.awaited[index]
            if absent:
                absent -= {p for p in absent & positions if backward_reaches(bucket.members[p].parameter)}
            awaited.clear()  # in place, since the hooks have it
            awaited |= positions - absent if absent else positions

    def hold(self, member: Member, gradient: Tensor, is_ours: bool = False) -> None:
        self._buckets[member.bucket].hold(member, gradient, is_ours)
        self._progress.used[member.number] = True

    def note_arrival(self, member: Member) -> None:
        """The member's gradient is held, and no hook will change it any more."""
        index, position = member.bucket, member.position
        bucket, awaited, absent = self._buckets[index], self.awaited[index], self._absent[index]
        if bucket.contributions.are_measured and not (position in awaited or position in absent):
            self._spoil_if_sent(member)
        absent.discard(position)
        if self.is_large(member) and position in bucket.held:
            self.take_at_once(member)
        if position in awaited:
            awaited.remove(position)
            if not awaited:
                self.note_full(index)

    def take_at_once(self, member: Member) -> None:
        """A held gradient. One that is about to be sent waits for its bucket, which measured no slower."""
        if self._progress.phase is not Phase.SENDING:
            self._buckets[member.bucket].accumulate_one(member)

    def note_full(self, index: int) -> None:
        """The bucket leaves, or waits for its turn as autograd made it, or else is accumulated."""
        self.send_full_buckets()
        # Neighbours often fill out of order, as a layer's weight and bias do.
        is_just_early = 0 < index - self._progress.next_bucket <= EARLY_BUCKETS
        is_soon_sent = self._progress.phase is Phase.SENDING and is_just_early
        if not (is_soon_sent or self._settings.shards_accumulator):
            self._buckets[index].accumulate()

    def send_full_buckets(self) -> None:
        progress = self._progress
        while self._settings.overlap and progress.phase is Phase.SENDING:
            if progress.next_bucket >= progress.end_bucket or self.awaited[progress.next_bucket]:
                return
            self._reduction.send_next()

    def end_pass(self) -> bool:
        """Returns whether every member has had a gradient."""
        for absent, awaited in zip(self._absent, self.awaited, strict=True):
            absent |= awaited
        self.follow_stream()
        # Autograd orders the next pass after this stream, for which a capture may not wait.
        self.last_stream = None
        return self.reachable is None and not any(self._absent)

    def is_large(self, member: Member) -> bool:
        """Small ones among large ones count too: while they are held, malloc cannot reuse the rest."""
        plan = self._buckets[member.bucket].plan
        is_cached = member.device.type == "cpu" and not self._settings.shards_accumulator
        return (
            is_cached
            and max(member.shape.numel(), plan.numel // len(plan.members)) >= STILL_IN_CACHE_ELEMENTS
        )

    def follow_stream(self) -> None:
        """Autograd makes each gradient on the stream of its forward, and one launch takes several."""
        if self.streams is None:
            return
        stream = self.streams.current()
        if self.last_stream is not None and stream != self.last_stream:
            stream.wait_stream(self.last_stream)
            for gradient in (held for bucket in self._buckets for held in bucket.held.values()):
                if gradient.layout is torch.strided:
                    self.streams.record_stream(gradient, stream)
        self.last_stream = stream

    def _spoil_if_sent(self, member: Member) -> None:
        """The squares of two pieces of one gradient do not add up to those of their sum."""
        if self._progress.phase is Phase.SENDING and member.bucket < self._progress.next_bucket:
            self._buckets[member.bucket].contributions.spoil()
            warn_caller(
                f"{member.name} got a second gradient after its bucket had left, as under reentrant "
                "checkpoints. So a stage such as NoiseScale cannot measure this step. Pass "
                "use_reentrant=False, or give the buffers overlap=False."
            )
