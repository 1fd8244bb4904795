"""HSDP's second hop: adding up the replicas of each shard, over the slower links, once a step."""

from collections.abc import Sequence

from gradkit import kernels
from gradkit.core import Transport
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.progress import Progress


class Replicas:
    """It follows each bucket in a step's last round, which is taken to be the latest that any step has had.

    `no_sync()` cannot say which that is, since a rank whose backward missed the parameters has not counted
    its rounds. A shorter step is summed at its end, and a longer one again.
    """

    def __init__(
        self, transport: Transport, shards: Transport, progress: Progress, settings: Settings
    ) -> None:
        self.transport, self._shards, self._progress = transport, shards, progress
        self._ranks = settings.replica_team.size if settings.sharded else 1
        self.scale = 1 / self._ranks if settings.average else 1.0
        self._share, self._last_round = 1.0 if settings.average else 1 / self._ranks, 0
        self.exist = self._ranks > 1

    def follow(self, bucket: Bucket, feeds_back: bool) -> None:
        """After a round has sent the bucket to the shards."""
        if self._progress.rounds == self._last_round:
            self.sum(bucket, feeds_back)

    def have_summed(self, bucket: Bucket) -> bool:
        return bucket.is_summed or not self.exist

    def sum(self, bucket: Bucket, feeds_back: bool = True) -> None:
        if self.exist:
            if bucket.reduction is not None:
                self.transport.channel.submit(bucket.reduction.wait)
            residuals = bucket.replica_residuals if feeds_back else None
            bucket.reduction = self.transport.all_reduce(bucket.result, scale=self.scale, residuals=residuals)
            bucket.is_summed = True

    def reopen(self, bucket: Bucket) -> None:
        """Before more is added to a bucket. Each replica keeps an equal share of the sum so far."""
        was_summed, bucket.is_summed = bucket.is_summed and self.exist, False
        summing, result, share = bucket.reduction, bucket.result, self._share if bucket.has_result else 1.0

        def share_out() -> None:
            if summing is not None:
                summing.wait()
            if share != 1:
                kernels.scale_(result, share)

        if was_summed and (summing is not None or share != 1):
            bucket.reduction = self._shards.channel.submit(share_out, [result])

    def complete(self, buckets: Sequence[Bucket], rounds: int) -> None:
        if self.exist and any(self._progress.used):
            self._last_round = max(self._last_round, rounds)
            for bucket in buckets:
                if bucket.has_result and not bucket.is_summed:
                    self.sum(bucket)
