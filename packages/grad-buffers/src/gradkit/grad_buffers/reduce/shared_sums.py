"""Summing tied and partial gradients over ranks that the reduction does not reach."""

from collections.abc import Sequence

from gradkit import kernels
from gradkit.core import Transport
from gradkit.grad_buffers.layout.bucket import Bucket, wait_for
from gradkit.grad_buffers.layout.members import Turn
from gradkit.grad_buffers.reduce.agreement import Agreement


class SharedSums:
    """Their buckets hold nothing else, so the same rows meet."""

    def __init__(self, buckets: Sequence[Bucket], transports: dict[Turn, Transport]) -> None:
        self.buckets = [bucket for bucket in buckets if bucket.members[0].shared_sums]
        self.transports = transports
        self.are_due = False  # whether a backward that syncs has come since they were made
        self.others_have_gradients = False
        self._has_news = False
        self._taken: dict[Bucket, int] = {}  # how many of its sums each result has been through

    def reopen(self) -> None:
        """Before more is added."""
        self._has_news = True
        for bucket in self._taken:
            self._share_out(bucket, 0)

    def complete(self, used: list[bool], has_gradients: bool, agreement: Agreement) -> None:
        """Also marks as used what any of those ranks used."""
        self.others_have_gradients, empty = False, []
        for turn in self.transports:
            buckets = self._in_turn(turn)
            indices = [index for bucket in buckets for index in bucket.plan.members]
            ours = [self._has_news, self.others_have_gradients or has_gradients, *(used[i] for i in indices)]
            self._has_news, self.others_have_gradients, *flags = agreement.among_sharers(*turn, ours)
            if self._has_news:
                for index, flag in zip(indices, flags, strict=True):
                    used[index] = flag
                for bucket in buckets:
                    self._share_out(bucket, turn[0])
                    self._taken[bucket] = turn[0] + 1
                wait_for(self.start(turn))
            if not self.others_have_gradients:
                empty.append(turn)
        for turn in empty:  # some of its ranks may since have heard otherwise from another team
            ours = [self.others_have_gradients]
            (self.others_have_gradients,) = agreement.among_sharers((turn[0], "again"), turn[1], ours)
        self.are_due = self._has_news = False

    def start(self, turn: Turn) -> list[Bucket]:
        for bucket in (buckets := self._in_turn(turn)):
            scale = bucket.members[0].shared_sums[turn[0]].scale
            bucket.reduction = self.transports[turn].all_reduce(bucket.result, scale=scale)
        return buckets

    def _in_turn(self, turn: Turn) -> list[Bucket]:
        number, team = turn
        sums = ((b, s) for b in self.buckets for s in b.members[0].shared_sums[number : number + 1])
        return [bucket for bucket, shared in sums if shared.team == team]

    def _share_out(self, bucket: Bucket, kept: int) -> None:
        """Undoes all but the first `kept` sums: each rank keeps an equal share."""
        for shared in bucket.members[0].shared_sums[kept : self._taken.get(bucket, 0)]:
            if bucket.has_values:
                kernels.scale_(bucket.result, 1 / shared.gain)
            self._taken[bucket] = kept
