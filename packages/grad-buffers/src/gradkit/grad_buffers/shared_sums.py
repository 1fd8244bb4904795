"""Summing tied and partial gradients over ranks that the reduction does not reach."""

from collections.abc import Sequence

from gradkit.core import Transport
from gradkit.grad_buffers.agreement import Agreement
from gradkit.grad_buffers.bucket import Bucket, wait_for
from gradkit.grad_buffers.members import Turn


class SharedSums:
    """Their buckets hold nothing else, so the same rows meet."""

    def __init__(self, buckets: Sequence[Bucket], transports: dict[Turn, Transport]) -> None:
        self._buckets, self.transports = buckets, transports
        self.others_have_gradients = False

    def complete(self, used: list[bool], agreement: Agreement) -> None:
        """Also marks as used what any of those ranks used."""
        self.others_have_gradients, empty = False, []
        for turn in self.transports:
            buckets = self.start(turn)
            indices = [index for bucket in buckets for index in bucket.plan.members]
            ours = [self.others_have_gradients or any(used), *(used[index] for index in indices)]
            self.others_have_gradients, *flags = agreement.among_sharers(turn[0], turn[1], ours)
            for index, flag in zip(indices, flags, strict=True):
                used[index] = flag
            wait_for(buckets)
            if not self.others_have_gradients:
                empty.append(turn)
        for turn in empty:  # some of its ranks may since have heard otherwise from another team
            ours = [self.others_have_gradients]
            (self.others_have_gradients,) = agreement.among_sharers((turn[0], "again"), turn[1], ours)

    def start(self, turn: Turn) -> list[Bucket]:
        number, team = turn
        sums = ((b, s) for b in self._buckets for s in b.members[0].shared_sums[number : number + 1])
        scales = {bucket: shared.scale for bucket, shared in sums if shared.team == team}
        for bucket, scale in scales.items():
            bucket.reduction = self.transports[turn].all_reduce(bucket.result, scale=scale)
        return list(scales)
