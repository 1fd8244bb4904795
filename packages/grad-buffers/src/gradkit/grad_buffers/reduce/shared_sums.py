"""Summing tied and partial gradients over ranks that the reduction does not reach."""

from collections.abc import Sequence

from gradkit import kernels
from gradkit.core import Transport
from gradkit.grad_buffers.layout.bucket import Bucket, wait_for
from gradkit.grad_buffers.layout.members import SharedSum
from gradkit.grad_buffers.reduce.agreement import Agreement


class SharedSums:
    """Their buckets hold nothing else, so the same rows meet."""

    def __init__(self, buckets: Sequence[Bucket], transports: dict[SharedSum, Transport]) -> None:
        self.buckets = [bucket for bucket in buckets if bucket.members[0].shared_sums]
        self.transports = transports
        self._in_sum = {s: [b for b in self.buckets if s in b.members[0].shared_sums] for s in transports}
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
        for shared, buckets in self._in_sum.items():
            numbers = [number for bucket in buckets for number in bucket.plan.members]
            ours = [self._has_news, self.others_have_gradients or has_gradients, *(used[n] for n in numbers)]
            self._has_news, self.others_have_gradients, *flags = agreement.among_sharers(*shared, ours)
            if self._has_news:
                for number, flag in zip(numbers, flags, strict=True):
                    used[number] = flag
                for bucket in buckets:
                    self._share_out(bucket, shared.order)
                    self._taken[bucket] = shared.order + 1
                self.sum(shared)
            if not self.others_have_gradients:
                empty.append(shared)
        for order, team in empty:  # some of its ranks may since have heard otherwise from another team
            ours = [self.others_have_gradients]
            (self.others_have_gradients,) = agreement.among_sharers((order, "again"), team, ours)
        self.are_due = self._has_news = False

    def sum(self, shared: SharedSum) -> None:
        for bucket in self._in_sum[shared]:
            scale = bucket.members[0].sum_scales[shared.order]
            bucket.reduction = self.transports[shared].all_reduce(bucket.result, scale=scale)
        wait_for(self._in_sum[shared])

    def _share_out(self, bucket: Bucket, kept: int) -> None:
        """Undoes all but the first `kept` sums: each rank keeps an equal share."""
        member = bucket.members[0]
        for shared in member.shared_sums[kept : self._taken.get(bucket, 0)]:
            if bucket.has_values:
                kernels.scale_(bucket.result, 1 / member.gain_of(shared))
            self._taken[bucket] = kept
