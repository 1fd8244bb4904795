"""Following a backward pass: which buckets are full, and when the pass is over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.grad_buffers.bucket import Bucket
from gradkit.grad_buffers.reduction import Reduction
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.torch_private import (
    after_outermost_backward,
    after_this_backward,
    backward_id,
    backward_reaches,
)

# On a CPU, a gradient this large is worth a launch of its own, while it is still in the cache.
STILL_IN_CACHE_ELEMENTS = 1 << 19
# How far ahead of its turn a full bucket may be, and still wait for it as autograd made it.
EARLY_BUCKETS = 2


class BackwardPasses:
    """Sends or accumulates each bucket as soon as all its members have had a gradient.

    That is a guess, since a parameter in several reentrant checkpoints gets several. A wrong guess costs
    traffic, never correctness: the late gradient is sent afterwards.
    """

    def __init__(
        self, buckets: Sequence[Bucket], reduction: Reduction, settings: Settings, at_last: Callable[[], None]
    ) -> None:
        self._buckets, self._reduction, self._settings, self._at_last = buckets, reduction, settings, at_last
        self.syncing = True  # False under no_sync
        self._watched: set[int] = set()  # ids of the running pass and its inner ones
        self._awaited: list[set[int]] = []  # by bucket, the positions that have had no gradient in this pass
        self._absent: list[set[int]] = [set() for _ in buckets]  # and those that had none in the last
        self._unseen: list[set[int]] = []
        self._stream: Any = None

    def enter(self, sync: bool = False) -> None:
        """Notes that a backward pass is running. With `sync` it communicates, whatever `syncing` says."""
        if backward_id() not in self._watched:
            if not self._watched:
                self._begin()
            self._watched.add(backward_id())
            after_outermost_backward(self._end)
        if sync and self._open_round():
            self._send_full_buckets()

    def receive(self, index: int, position: int, gradient: Tensor) -> None:
        self.enter()
        bucket, awaited = self._buckets[index], self._awaited[index]
        self._follow_stream(gradient.device)
        bucket.hold(position, gradient)
        self._unseen[index].discard(position)
        if position in awaited:
            awaited.remove(position)
            if not awaited:
                self._send_full_buckets()
                if not self._may_await_its_turn(index):
                    bucket.accumulate()
        only_accumulating = self._reduction.next_bucket is None and not self._settings.shards_accumulator
        if only_accumulating and gradient.is_cpu and gradient.numel() >= STILL_IN_CACHE_ELEMENTS:
            bucket.accumulate()

    def forget(self) -> None:
        """Drops the traces of a pass that an exception cut short."""
        self._watched.clear()

    def _may_await_its_turn(self, index: int) -> bool:
        """Whether a full bucket stays as autograd made it, rather than pay a pass through the accumulator."""
        turn = self._reduction.next_bucket
        # Neighbours often fill out of order, as a layer's weight and bias do.
        return self._settings.shards_accumulator or (
            turn is not None and turn < index <= turn + EARLY_BUCKETS
        )

    def _begin(self) -> None:
        self._unseen = [set(range(len(bucket.members))) for bucket in self._buckets]
        # A parameter that is always unused would hold back its bucket and all later ones. Reentrant
        # checkpoints hide theirs from the engine, so it must also have had no gradient last time.
        self._awaited = [
            unseen
            - {position for position in absent if not backward_reaches(bucket.members[position].parameter)}
            for bucket, unseen, absent in zip(self._buckets, self._unseen, self._absent, strict=True)
        ]
        if self.syncing or self._settings.shards_accumulator:
            self._open_round()

    def _open_round(self) -> bool:
        wanted = self._reduction.communicates and self._settings.sends_in_backward
        if wanted and self._reduction.next_bucket is None:
            self._reduction.begin_round()
            return True
        return False

    def _send_full_buckets(self) -> None:
        while self._settings.overlap and (index := self._reduction.next_bucket) is not None:
            if index == len(self._buckets) or self._awaited[index]:
                return
            self._reduction.send_next()

    @torch.no_grad()
    def _end(self) -> None:
        if not self._watched:
            return  # each inner pass has asked for this call
        self._watched.clear()
        self._absent = self._unseen
        if self._buckets:
            self._follow_stream(self._buckets[0].result.device)
        self._reduction.end_round()
        for bucket in self._buckets:
            bucket.accumulate()
        after_this_backward(self._at_last)

    def _follow_stream(self, device: torch.device) -> None:
        """Autograd makes each gradient on the stream of its forward, and one launch takes several."""
        if device.type in ("cpu", "meta"):
            return
        stream = torch.get_device_module(device).current_stream(device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for gradient in (held for bucket in self._buckets for held in bucket.held):
                if gradient.layout is torch.strided:
                    gradient.record_stream(stream)
        self._stream = stream
