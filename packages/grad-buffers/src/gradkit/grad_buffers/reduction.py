"""Sending buckets in one order on all ranks, whatever gradients each rank happens to have.

A *round* sends every bucket once, first to last. Each backward pass that communicates is a round. A step
always has a first round, and any further one is announced between the hosts, so a rank whose backward never
reached these parameters learns of it in `complete` and joins with zeros. Gradients that came after their
bucket had left go with the next round, or are agreed on and sent at the end. Discarding a step takes the same
agreement, or a rank that sent nothing would meet the others' discarded round in its next step.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import OutOfStepError, Residuals, Transport
from gradkit.core.internal import CPU, Pending, Team, any_rank, clear_residuals_if, open_channel
from gradkit.grad_buffers.bucket import Bucket
from gradkit.grad_buffers.members import Turn
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.settings import Settings

CLOSING_PATIENCE_SECONDS = 5.0


class _Status(NamedTuple):
    """What the hosts tell each other. A flag arrives set if any rank set it."""

    began: bool = False  # the step has a first round
    another_round: bool = False
    finishing: bool = False
    discarding: bool = False


class Reduction:
    def __init__(
        self,
        buckets: Sequence[Bucket],
        progress: Progress,
        settings: Settings,
        device: torch.device,
        sharing: Sequence[Turn],
    ) -> None:
        def connect(team: Team, narrow: bool) -> Transport:
            wire, algorithm = (settings.wire, settings.algorithm) if narrow else (None, None)
            return Transport(
                team, device, dtype=settings.dtype, wire=wire, algorithm=algorithm, hosts=settings.hosts
            )

        self._buckets, self._progress, self._settings, self._device = buckets, progress, settings, device
        self.transport = connect(settings.bucket_team, narrow=True)
        self._replicas = connect(settings.replica_team if settings.sharded else Team.alone(), narrow=True)
        self._shared = {turn: connect(turn[1], narrow=False) for turn in sharing}
        self.communicates = settings.bucket_team.size > 1
        self._hosts = open_channel(settings.reducing_team, CPU, owner=self) if self.communicates else None
        self._announcements: list[Pending[Any]] = []
        self._flag_count = (
            len(_Status._fields) + len(buckets) + sum(len(bucket.members) for bucket in buckets)
        )

    def begin_round(self, *, announced: bool = False) -> None:
        """A step's first round needs no announcement, and nor does one that another rank has `announced`."""
        if self._progress.phase is Phase.SENT and not announced:
            self._announcements.append(self._exchange([*_Status(began=True, another_round=True)]))
        self._progress.phase, self._progress.next_bucket = Phase.SENDING, 0

    def send_next(self) -> None:
        self._send(self._buckets[self._progress.next_bucket])
        self._progress.next_bucket += 1

    def end_round(self) -> None:
        if self._progress.phase is Phase.SENDING:
            while self._progress.next_bucket < len(self._buckets):
                self.send_next()
            self._progress.phase = Phase.SENT

    def complete(self) -> None:
        """Leaves the final result in every bucket, and learns which members had a gradient on any rank."""
        if self.communicates:
            self.end_round()
            if self._progress.phase is Phase.ACCUMULATING:
                self._join_round()
            for bucket in compress(self._buckets, self._catch_up(finishing=True)):
                self._send(bucket)
            self._wait()
        else:
            for bucket in self._buckets:
                bucket.complete_alone()
        if self._settings.sharded and self._settings.replica_team.size > 1:
            self._sum_replicas()
        if self.communicates and self._settings.wire.error_feedback:
            self.clear_residuals_if(self._overflowed())
        for turn, transport in self._shared.items():
            self._sum_shared(turn, transport, self._progress.used)
        self._progress.phase = Phase.FINISHED

    def abandon(self) -> None:
        """Brings the ranks back in step, so that the step so far can be forgotten. All ranks must call it."""
        if self.communicates and self._settings.sends_in_backward:
            self.end_round()
            self._catch_up(finishing=False)
            self._wait()

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        if self._settings.wire.error_feedback:
            clear_residuals_if(condition, self._residuals())

    def scale_residuals(self, factor: Tensor) -> None:
        if self._settings.wire.error_feedback and (
            owed := [t for r in self._residuals() for t in r.tensors()]
        ):
            kernels.scale_(owed, factor.to(self._device))

    def close(self) -> None:
        """Needs no other rank, so that it is safe while handling an error that only this one has."""
        try:
            self.end_round()
            last = self._buckets[-1] if self._progress.phase is Phase.SENT and self._buckets else None
            # A host gives up on a peer that never comes. A device's stream must wait before memory is freed.
            if (
                last
                and last.reduction
                and (last.reduction.ends_within(CLOSING_PATIENCE_SECONDS) or not last.result.is_cpu)
            ):
                last.reduction.wait()
        finally:
            for transport in (self.transport, self._replicas, *self._shared.values()):
                transport.close()
            if self._hosts is not None:
                self._hosts.release()

    def _residuals(self) -> list[Residuals]:
        return [each for bucket in self._buckets for each in (bucket.residuals, bucket.replica_residuals)]

    def _send(self, bucket: Bucket) -> None:
        settings = self._settings
        bucket.reduction = self.transport.send(
            bucket.pack,
            bucket.plan.bounds,
            bucket.result,
            scatter=settings.sharded,
            scale=settings.scale / (settings.bucket_team.size if settings.average else 1),
            overwrite=bucket.reduction is None,
            residuals=bucket.residuals,
        )

    def _join_round(self) -> None:
        self.begin_round(announced=True)
        self.end_round()

    def _catch_up(self, finishing: bool) -> list[bool]:
        """Joins the rounds that other ranks have begun, and learns who is used. Returns the late buckets."""
        count, progress = len(_Status._fields), self._progress
        while True:
            ours = _Status(began=progress.phase is Phase.SENT, finishing=finishing, discarding=not finishing)
            flags = self._exchange([*ours, *(b.has_unsent for b in self._buckets), *progress.used]).wait()
            status, flags = _Status(*flags[:count]), flags[count:]
            if status.began and not ours.began:
                self._join_round()
            if not status.another_round:
                break
            self._join_round()
        if status.finishing and status.discarding:
            self._wait()
            raise OutOfStepError(
                "Some ranks called zero() or zero_grad() while others finished the step, so all have "
                "discarded it. Agree on whether to skip a step, and make the same calls on every rank."
            )
        progress.used = flags[len(self._buckets) :]
        return flags[: len(self._buckets)]

    def _exchange(self, flags: list[bool]) -> Pending[list[bool]]:
        assert self._hosts is not None
        group, padded = self._hosts.group, flags + [False] * (self._flag_count - len(flags))
        return self._hosts.submit(lambda: any_rank(group, padded))

    def _overflowed(self) -> Tensor:
        """Whether any shard has a NaN or inf. The finite values of such a step leave huge residuals too."""
        alarm = torch.zeros(1, dtype=self._settings.dtype, device=self._device)
        sums = [bucket.reduction.wait() for bucket in self._buckets if bucket.reduction is not None]
        if squares := [each for each in sums if each is not None]:
            alarm += torch.stack(squares).sum() * 0
        if self._settings.sharded:
            self.transport.all_reduce(alarm).wait()
        return ~alarm[0].isfinite()

    def _wait(self) -> None:
        self.transport.reclaim()
        for announcement in self._announcements:
            announcement.wait()
        self._announcements.clear()

    def _sum_replicas(self) -> None:
        scale = 1 / self._settings.replica_team.size if self._settings.average else 1.0
        for bucket in self._buckets:
            bucket.reduction = self._replicas.all_reduce(
                bucket.result, scale=scale, residuals=bucket.replica_residuals
            )
        self._wait_for(self._buckets)

    def _sum_shared(self, turn: Turn, transport: Transport, used: list[bool]) -> None:
        """Sums partial or tied gradients. Their buckets hold nothing else, so the same rows meet."""
        number, team = turn
        sums = ((b, s) for b in self._buckets for s in b.members[0].shared_sums[number : number + 1])
        scales = {bucket: shared.scale for bucket, shared in sums if shared.team == team}
        for bucket, scale in scales.items():
            bucket.reduction = transport.all_reduce(bucket.result, scale=scale)
        indices = [index for bucket in scales for index in bucket.plan.members]
        for index, flag in zip(indices, any_rank(team.host_group, [used[i] for i in indices]), strict=True):
            used[index] = flag
        self._wait_for(list(scales))

    @staticmethod
    def _wait_for(buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            assert bucket.reduction is not None
            bucket.reduction.wait()
