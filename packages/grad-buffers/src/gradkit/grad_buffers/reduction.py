"""Sending buckets in one order on all ranks, whatever gradients each rank happens to have.

A *round* sends every bucket once, first to last. Each backward pass that communicates is a round. A step
always has a first round, and any further one is announced between the hosts, so a rank whose backward never
reached these parameters learns of it in `complete` and joins with zeros. Gradients that came after their
bucket had left go with the next round, or are agreed on and sent at the end. Discarding a step takes the same
agreement, or a rank that sent nothing would meet the others' discarded round in its next step.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, OutOfStepError, Residuals, Transport
from gradkit.core.internal import CPU, Finished, Pending, Team, any_rank, clear_residuals_if, open_channel
from gradkit.grad_buffers.after_step import AfterStep
from gradkit.grad_buffers.bucket import Bucket, Slot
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
    discarding_some: bool = False
    stepping: bool = False  # finishing from inside an optimizer's step
    skipped_zero: bool = False  # see `AfterStep`
    did_not_skip: bool = False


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
        self._sends_in_backward = self.communicates and settings.sends_in_backward
        self._after_step = None
        if self._hosts is not None and self._sends_in_backward and self._hosts.backend != "fake":
            self._after_step = AfterStep(settings.reducing_team, self._hosts.group)
        self._background: list[Pending[Any]] = []  # jobs that no bucket's payload stands for
        self._flag_count = len(_Status._fields) + len(buckets) + len(progress.used)
        self.stepping = False  # whether an optimizer's step has begun: here, or once finished on any rank
        self.sharers_have_gradients = False  # those with which it shares a tied or partial parameter

    def may_send_in_backward(self) -> bool:
        return self._sends_in_backward and (self._after_step is None or self._after_step.may_send())

    def note_step(self) -> None:
        if self._after_step is not None:
            self._after_step.begin()

    def begin_round(self, *, announced: bool = False) -> None:
        """A step's first round needs no announcement, and nor does one that another rank has `announced`."""
        if self._progress.phase is Phase.SENT and not announced:
            self._background.append(self._exchange([*_Status(began=True, another_round=True)]))
        self._progress.phase, self._progress.next_bucket = Phase.SENDING, 0
        self._progress.end_bucket = len(self._buckets)

    def send_next(self, feeds_back: bool = True) -> None:
        self._send(self._buckets[self._progress.next_bucket], feeds_back)
        self._progress.next_bucket += 1

    def end_round(self, feeds_back: bool = True) -> None:
        if self._progress.phase is Phase.SENDING:
            while self._progress.next_bucket < len(self._buckets):
                self.send_next(feeds_back)
            self._progress.phase = Phase.SENT

    def complete(self) -> None:
        """Leaves the final result in every bucket, and learns which members had a gradient on any rank."""
        if self.communicates:
            self.end_round()
            if self._progress.phase is Phase.ACCUMULATING:
                self._join_round()
            late, self._progress.used = self._catch_up(_Status(finishing=True, stepping=self.stepping))
            for bucket in compress(self._buckets, late):
                self._send(bucket)
            self._wait()
        else:
            for bucket in self._buckets:
                bucket.complete_alone()
        if self._settings.sharded and self._settings.replica_team.size > 1 and any(self._progress.used):
            self._sum_replicas()
        if self.communicates and self._settings.wire.error_feedback:
            self.clear_residuals_if(self._overflowed())
        self.sharers_have_gradients = False
        empty = [turn for turn, transport in self._shared.items() if not self._sum_shared(turn, transport)]
        for _, team in empty:  # some of its ranks may since have heard otherwise from another team
            (self.sharers_have_gradients,) = any_rank(team.host_group, [self.sharers_have_gradients])
        self._progress.phase = Phase.FINISHED

    def abandon(self) -> None:
        """Brings the ranks back in step, so that the step so far can be forgotten. All ranks must call it."""
        after_step, is_idle = self._after_step, not any(self._progress.used)
        if self._sends_in_backward and not (after_step and after_step.skips_agreement(is_idle)):
            self.end_round()
            self._progress.used = self._catch_up(_Status(discarding=True))[1]
            self._wait()

    def withdraw(self, slots: Sequence[Slot]) -> None:
        """Takes some members' gradients out of what has been reduced. All ranks must call it."""
        progress = self._progress
        if progress.phase is not Phase.FINISHED and self._sends_in_backward:
            self.end_round()
            self._catch_up(_Status(discarding_some=True))
            self._wait()
            if progress.phase is Phase.SENT:
                self._check_same_choice({slot.number for slot in slots})
        for slot in slots if progress.phase is not Phase.ACCUMULATING else ():
            bucket = self._buckets[slot.bucket]
            bucket.zero_member(bucket.result, bucket.row.start, slot.position)
            bucket.reduction = Finished(None)  # its sum of squares is stale
            self._clear_residuals_of(bucket, slot.position)

    def scale_sent(self, factor: float) -> None:
        """Multiplies the results of the rounds so far, once they have arrived, without waiting for them."""
        for bucket in self._buckets if self._progress.phase is Phase.SENT else ():
            job = functools.partial(kernels.scale_, bucket.result, factor)
            bucket.reduction = self.transport.channel.submit(job, [bucket.result])
            self._background.append(bucket.reduction)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """An agreement that is no part of a round, for ranks that are known to be in step."""
        if self._hosts is None:
            return flags
        group = self._hosts.group
        return self._hosts.submit(lambda: any_rank(group, flags)).wait()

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

    def _clear_residuals_of(self, bucket: Bucket, position: int) -> None:
        """Where a hop regroups the rows, so that the member cannot be found, its neighbours' go too."""
        own_row = bucket.plan.bounds[self._settings.bucket_team.index]
        starts = [0, own_row] if self.transport.algorithm == "direct" else [0]
        hops = [(bucket.residuals, starts)]
        if self._progress.phase is Phase.FINISHED:
            hops.append((bucket.replica_residuals, [bucket.row.start]))
        for residuals, starts in hops:
            for hop, owed in enumerate(residuals.tensors()):
                if hop < len(starts):
                    bucket.zero_member(owed, starts[hop], position)
                else:
                    owed.zero_()

    def _check_same_choice(self, chosen: set[int]) -> None:
        ours = [number in chosen for number in range(len(self._progress.used))]
        flags = self.on_any_rank([*ours, *(not flag for flag in ours)])
        if any(compress(flags, flags[len(ours) :])):
            raise ArgumentError(
                "The ranks' gradients have already been added together, and they gave discard() different "
                "parameters. Pass the same ones on every rank."
            )

    def _send(self, bucket: Bucket, feeds_back: bool = True) -> None:
        settings = self._settings
        bucket.reduction = self.transport.send(
            bucket.pack if feeds_back else functools.partial(bucket.pack, feeds_back=False),
            bucket.plan.bounds,
            bucket.result,
            scatter=settings.sharded,
            scale=settings.scale / (settings.bucket_team.size if settings.average else 1),
            overwrite=bucket.reduction is None,
            residuals=bucket.residuals if feeds_back else None,
        )

    def _join_round(self) -> None:
        self.begin_round(announced=True)
        # Perhaps no rank has a gradient, as in a norm just after a step. What is owed would then be lost.
        self.end_round(feeds_back=any(self._progress.used))

    def _catch_up(self, purpose: _Status) -> tuple[list[bool], list[bool]]:
        """Joins the rounds that other ranks have begun. Returns the late buckets, and the used members."""
        count, progress = len(_Status._fields), self._progress
        skipped = self._after_step is not None and self._after_step.skipped
        while True:
            began = progress.phase is Phase.SENT
            ours = purpose._replace(began=began, skipped_zero=skipped, did_not_skip=not skipped)
            flags = self._exchange([*ours, *(b.has_unsent for b in self._buckets), *progress.used]).wait()
            status, flags = _Status(*flags[:count]), flags[count:]
            if status.began and not ours.began:
                self._join_round()
            if not status.another_round:
                break
            self._join_round()
        if self._after_step is not None:
            self._after_step.end()
        purposes = status.finishing + status.discarding + status.discarding_some
        if purposes > 1 or (status.skipped_zero and status.did_not_skip):
            self._wait()
            calls = "discard()" if status.discarding_some else "zero() or zero_grad()"
            raise OutOfStepError(
                f"Some ranks called {calls} while others went on with the step, so all have discarded it. "
                "Agree on what to skip, and make the same calls on every rank."
            )
        self.stepping = status.stepping
        return flags[: len(self._buckets)], flags[len(self._buckets) :]

    def _exchange(self, flags: list[bool]) -> Pending[list[bool]]:
        assert self._hosts is not None
        group, padded = self._hosts.group, flags + [False] * (self._flag_count - len(flags))
        return self._hosts.submit(lambda: any_rank(group, padded))

    def _overflowed(self) -> Tensor:
        """Whether any shard has a NaN or inf. The finite values of such a step leave huge residuals too."""
        alarm = torch.zeros(1, dtype=self._settings.dtype, device=self._device)
        sums = [(b.reduction.wait(), b.result) for b in self._buckets if b.reduction is not None]
        if totals := [result.sum().double() if squares is None else squares for squares, result in sums]:
            alarm += torch.stack(totals).sum() * 0
        if self._settings.sharded:
            self.transport.all_reduce(alarm).wait()
        return ~alarm[0].isfinite()

    def _wait(self) -> None:
        self.transport.reclaim()
        for job in self._background:
            job.wait()
        self._background.clear()

    def _sum_replicas(self) -> None:
        scale = 1 / self._settings.replica_team.size if self._settings.average else 1.0
        for bucket in self._buckets:
            bucket.reduction = self._replicas.all_reduce(
                bucket.result, scale=scale, residuals=bucket.replica_residuals
            )
        self._wait_for(self._buckets)

    def _sum_shared(self, turn: Turn, transport: Transport) -> bool:
        """Sums partial or tied gradients, and returns whether these ranks have any gradient at all.

        Their buckets hold nothing else, so the same rows meet.
        """
        (number, team), used = turn, self._progress.used
        sums = ((b, s) for b in self._buckets for s in b.members[0].shared_sums[number : number + 1])
        scales = {bucket: shared.scale for bucket, shared in sums if shared.team == team}
        for bucket, scale in scales.items():
            bucket.reduction = transport.all_reduce(bucket.result, scale=scale)
        indices = [index for bucket in scales for index in bucket.plan.members]
        ours = [self.sharers_have_gradients or any(used), *(used[index] for index in indices)]
        self.sharers_have_gradients, *flags = any_rank(team.host_group, ours)
        for index, flag in zip(indices, flags, strict=True):
            used[index] = flag
        self._wait_for(list(scales))
        return self.sharers_have_gradients

    @staticmethod
    def _wait_for(buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            assert bucket.reduction is not None
            bucket.reduction.wait()
