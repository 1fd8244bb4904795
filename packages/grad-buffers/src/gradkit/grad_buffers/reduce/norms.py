"""Norms from whole buckets, and from the sums of squares that a reduction leaves on its way."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from gradkit import kernels
from gradkit.core.internal import Cut, Gradient, KeptSquares, Layout, RecurringGradients, Values
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.progress import Progress


class AroundReduction(NamedTuple):
    """For an L2 norm: what this rank put into the reduction, and its shards of what came out."""

    before: list[Values]
    after: list[Values]
    contributions: int  # how many all ranks made to one gradient
    factor: float | Tensor  # by which the script has since unscaled the gradients


class BucketNorms:
    def __init__(
        self, members: Members, buckets: list[Bucket], progress: Progress, settings: Settings
    ) -> None:
        self._members, self._buckets, self._progress, self._settings = members, buckets, progress, settings
        # The gradients that a step last asked about, and the buckets that they fill.
        self._last_asked: tuple[Callable[[], object], list[int]] = lambda: None, []
        self._measured: dict[Bucket, Layout] = {}  # with the layout of what the ranks put in
        self._results: dict[Bucket, Tensor] = {}  # the squares of what came out of those

    def by_bucket(self, values: Sequence[Values], p: float) -> Sequence[Values]:
        last, full = self._last_asked
        if values is not last():
            distinct = {(id(each.owner), id(each.local)): each for each in values}
            if len(distinct) < len(values):  # in a merged bucket it counts once, so it must everywhere
                return self.by_bucket(list(distinct.values()), p)
            counts = Counter(map(self._bucket_of, values))
            full = [index for index, each in enumerate(self._buckets) if counts[index] == len(each.members)]
            if isinstance(values, RecurringGradients):
                self._last_asked = weakref.ref(values), full
        merged = {index: whole for index in full if (whole := self._as_one(self._buckets[index], p))}
        if sum(len(self._buckets[index].members) for index in merged) == len(values):
            return list(merged.values())
        return [*merged.values(), *(each for each in values if self._bucket_of(each) not in merged)]

    def measure_contributions(self) -> None:
        if self._measured or not self._settings.communicates:
            return
        layouts: dict[Layout, Layout] = {}
        for bucket in self._buckets:
            if not bucket.members[0].shared_sums:
                own, cut = bucket.members[0].layout, Cut(self._settings.reducing_team, None)
                layout = Layout((*own.meshes, self._settings.mesh), (*own.cuts, cut))
                self._measured[bucket] = layouts.setdefault(own, layout)
                bucket.contributions.are_measured = True
                if bucket.has_result:
                    bucket.contributions.spoil()

    def measure_results(self) -> None:
        """As soon as they are complete, since a clip may write to them before the step asks."""
        for bucket in self._measured:
            kept = bucket.kept_squares()
            self._results[bucket] = kernels.sum_of_squares(bucket.result) if kept is None else kept

    def around(self, factor: float | Tensor) -> AroundReduction:
        before: list[Values] = []
        rounds = 1
        for bucket, layout in self._measured.items():
            owner = bucket.members[0].parameter
            before += [KeptSquares(owner, each, layout) for each in bucket.contributions.squares]
            rounds = max([rounds, *bucket.contributions.rounds.values()])
        after: list[Values] = [_standing_for(bucket, squares) for bucket, squares in self._results.items()]
        return AroundReduction(before, after, rounds * self._settings.reducing_team.size, factor)

    def _bucket_of(self, values: Values) -> int | None:
        """None unless they are a gradient as these buffers hold it."""
        member = self._members.by_id.get(id(values.owner)) if type(values) is Gradient else None
        return member.bucket if member and (values.local is member.shard or values.local is None) else None

    def _as_one(self, bucket: Bucket, p: float) -> Values | None:
        """What has the p-norm of all of a bucket's gradients."""
        if p == 2 and (squares := bucket.kept_squares()) is not None:
            return _standing_for(bucket, squares)
        # The padding is zeros, which only the smallest magnitude would notice.
        if p == -math.inf or not all(map(self._progress.used.__getitem__, bucket.plan.members)):
            return None
        return Gradient(bucket.members[0].parameter, bucket.result, bucket.layout)


def _standing_for(bucket: Bucket, squares: Tensor) -> KeptSquares:
    return KeptSquares(bucket.members[0].parameter, squares, bucket.layout)
