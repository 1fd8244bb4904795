"""Sending buckets in one order on all ranks, whatever gradients each rank happens to have.

A *round* sends every bucket once, first to last. Each backward pass that communicates is a round. Gradients
that came after their bucket had left go with the next round, or are agreed on and sent at the end.
"""

import functools
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, OutOfStepError, Residuals, StateError, Transport
from gradkit.core.internal import Finished, Team, clear_residuals_if, streams_of
from gradkit.grad_buffers.agreement import Agreement, HostAgreement, Purpose, Settled
from gradkit.grad_buffers.bucket import Bucket, Slot, wait_for
from gradkit.grad_buffers.launch_order import LaunchOrder
from gradkit.grad_buffers.members import Members, Turn
from gradkit.grad_buffers.phase import Phase, Progress
from gradkit.grad_buffers.replicas import Replicas
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.shared_sums import SharedSums
from gradkit.grad_buffers.static_graph import StaticGraph

CLOSING_PATIENCE_SECONDS = 5.0


class Reduction:
    def __init__(
        self,
        buckets: Sequence[Bucket],
        progress: Progress,
        settings: Settings,
        members: Members,
        sharing: Sequence[Turn],
    ) -> None:
        def transport(team: Team, narrow: bool) -> Transport:
            wire, algorithm = (settings.wire, settings.algorithm) if narrow else (None, None)
            return Transport(
                team, self._device, dtype=settings.dtype, wire=wire, algorithm=algorithm, hosts=settings.hosts
            )

        self._buckets, self._progress, self._settings = buckets, progress, settings
        self._device = members.device
        self.transport = transport(settings.bucket_team, narrow=True)
        across = transport(settings.replica_team if settings.sharded else Team.alone(), narrow=True)
        self._replicas = Replicas(across, self.transport, progress, settings)
        self.shared = SharedSums(buckets, {turn: transport(turn[1], narrow=False) for turn in sharing})
        self._order = LaunchOrder(members, settings, self.transport.channels | across.channels)
        self.communicates = settings.bucket_team.size > 1
        self._sends_in_backward = self.communicates and settings.sends_in_backward
        self.agreement = Agreement(buckets, progress)
        if settings.static_graph:
            sharers = [team for _, team in sharing]
            self.agreement = StaticGraph(buckets, progress, members, settings.reducing_team, sharers)
        elif self.communicates:
            self.agreement = HostAgreement(buckets, progress, settings, self._order)
        self.stepping = False  # whether an optimizer's step has begun: here, or once finished on any rank
        self._may_be_last = True  # of the current round
        self._connect()

    def may_send_in_backward(self) -> bool:
        return self._sends_in_backward and self.agreement.may_send()

    def begin_round(self, *, announced: bool = False, may_be_last: bool = True) -> None:
        """A step's first round needs no announcement, and nor does one that another rank has `announced`."""
        progress, self._may_be_last = self._progress, may_be_last
        if progress.phase is Phase.SENT and not announced:
            self.agreement.announce_round()
        progress.phase, progress.next_bucket, progress.end_bucket = Phase.SENDING, 0, len(self._buckets)
        progress.rounds += 1

    def send_next(self, feeds_back: bool = True) -> None:
        bucket = self._buckets[self._progress.next_bucket]
        self._order.note_send(is_first_of_round=not self._progress.next_bucket)
        self._send(bucket, feeds_back)
        self._replicas.follow(bucket, feeds_back)
        self._progress.next_bucket += 1

    def end_round(self, feeds_back: bool = True) -> None:
        if self._progress.phase is Phase.SENDING:
            while self._progress.next_bucket < len(self._buckets):
                self.send_next(feeds_back)
            self._progress.phase = Phase.SENT

    def complete(self) -> None:
        """Leaves the final result in every bucket, and learns which members had a gradient on any rank."""
        progress = self._progress
        if self.communicates and progress.phase is Phase.ACCUMULATING:
            self._join_round()
        purpose = Purpose.STEPPING if self.stepping else Purpose.FINISHING
        late, progress.used, self.stepping = self._settle(purpose)
        if self.communicates:
            for bucket in compress(self._buckets, late):
                self._send(bucket)
            self._replicas.complete(self._buckets, any(late))
            self._wait()
            if self._settings.wire.error_feedback:
                self.clear_residuals_if(self._overflowed())
        else:
            for bucket in self._buckets:
                bucket.complete_alone()
        self.shared.complete(progress.used, self.agreement)
        progress.phase = Phase.FINISHED

    def abandon(self) -> bool:
        """Brings the ranks back in step, so that the step so far can be forgotten. All ranks must call it.

        Returns whether all of them now know the same members to have been used.
        """
        if settles := not self.agreement.may_discard_alone() and self._sends_in_backward:
            self._progress.used = self._settle(Purpose.DISCARDING).used
            self._wait()
        return (settles or not self.communicates) and not self.shared.transports

    def withdraw(self, slots: Sequence[Slot]) -> None:
        """Takes some members' gradients out of what has been reduced. All ranks must call it."""
        progress = self._progress
        if progress.phase is not Phase.FINISHED and self._settings.static_graph:
            raise StateError(
                "With static_graph=True, every step reduces all its gradients. Call finish() first."
            )
        if progress.phase is not Phase.FINISHED and self._sends_in_backward:
            self._settle(Purpose.DISCARDING_SOME)
            self._wait()
            self._order.restart()
            chosen = sorted({slot.number for slot in slots})
            if progress.phase is Phase.SENT and not self.agreement.are_equal(chosen):
                raise ArgumentError(
                    "The ranks' gradients have already been added together, and they gave discard() "
                    "different parameters. Pass the same ones on every rank."
                )
        for slot in slots if progress.phase is not Phase.ACCUMULATING else ():
            bucket = self._buckets[slot.bucket]
            bucket.zero_member(bucket.result, bucket.row.start, slot.position)
            bucket.reduction = Finished(None)  # its sum of squares is stale
            bucket.contributions.spoil()
            self._clear_residuals_of(bucket, slot.position)

    def scale_sent(self, factor: float) -> None:
        """Multiplies the results of the rounds so far, once they have arrived, without waiting for them."""
        for bucket in self._buckets if self._progress.phase is Phase.SENT else ():
            self._replicas.reopen(bucket)
            bucket.contributions.scale(factor)
            job = functools.partial(kernels.scale_, bucket.result, factor)
            bucket.reduction = self.transport.channel.submit(job, [bucket.result])

    def restart(self) -> None:
        self.stepping = False
        self._replicas.restart()
        self._order.restart()
        for bucket in self._buckets:
            bucket.reset()

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        if self._settings.wire.error_feedback:
            clear_residuals_if(condition, self._residuals())

    def scale_residuals(self, factor: Tensor) -> None:
        if not self._settings.wire.error_feedback:
            return
        if owed := [tensor for residuals in self._residuals() for tensor in residuals.tensors()]:
            kernels.scale_(owed, factor.to(self._device))

    def close(self) -> None:
        """Needs no other rank, so that it is safe while handling an error that only this one has."""
        try:
            self.end_round()
            last = self._buckets[-1] if self._progress.phase is Phase.SENT and self._buckets else None
            # A host gives up on a peer that never comes. A device's stream must wait before memory is freed.
            job = last and last.reduction
            if job and (streams_of(self._device) or job.ends_within(CLOSING_PATIENCE_SECONDS)):
                job.wait()
        finally:
            for transport in (self.transport, self._replicas.transport, *self.shared.transports.values()):
                transport.close()
            self.agreement.close()

    def _connect(self) -> None:
        """Rehearses each kind of collective on zeros, at each real size.

        NCCL connects what a collective of that size picks on its first use, and blocks the host until all
        ranks have come. During backward, one of them may be waiting for this rank in the model's collectives.
        """
        if self.communicates and self.transport.channel.backend == "nccl":
            for bucket in {(b.plan.bounds, b.members[0].dtype): b for b in self._buckets}.values():
                self._send(bucket, feeds_back=False)
                self._replicas.sum(bucket, feeds_back=False)
                if self._settings.sharded:
                    weights = bucket.result.new_zeros(bucket.plan.numel, dtype=bucket.members[0].dtype)
                    self.transport.all_gather(weights, bucket.plan.bounds).wait()
            self._wait()
            if self._settings.wire.error_feedback:
                self._overflowed()
        for turn, transport in self.shared.transports.items():
            if transport.channel.backend == "nccl":
                wait_for(self.shared.start(turn))
        self.restart()

    def _residuals(self) -> list[Residuals]:
        return [each for bucket in self._buckets for each in (bucket.residuals, bucket.replica_residuals)]

    def _clear_residuals_of(self, bucket: Bucket, position: int) -> None:
        """Where a hop regroups the rows, so that the member cannot be found, its neighbours' go too."""
        own_row = bucket.plan.bounds[self._settings.bucket_team.index]
        starts = [0, own_row] if self.transport.algorithm == "direct" else [0]
        hops = [(bucket.residuals, starts)]
        if self._progress.phase is Phase.FINISHED or self._replicas.have_begun:
            hops.append((bucket.replica_residuals, [bucket.row.start]))
        for residuals, starts in hops:
            for hop, owed in enumerate(residuals.tensors()):
                if hop < len(starts):
                    bucket.zero_member(owed, starts[hop], position)
                else:
                    owed.zero_()

    def _send(self, bucket: Bucket, feeds_back: bool = True) -> None:
        settings = self._settings
        bucket.count_round()
        self._replicas.reopen(bucket)
        bucket.reduction = self.transport.send(
            bucket.pack if feeds_back else functools.partial(bucket.pack, feeds_back=False),
            bucket.plan.bounds,
            bucket.result,
            scatter=settings.sharded,
            scale=settings.scale / (settings.bucket_team.size if settings.average else 1),
            overwrite=bucket.reduction is None,
            residuals=bucket.residuals if feeds_back else None,
            squares=self._may_be_last and not (self._replicas.exist or bucket.members[0].shared_sums),
        )

    def _join_round(self) -> None:
        self.begin_round(announced=True)
        # Perhaps no rank has a gradient, as in a norm just after a step. What is owed would then be lost.
        self.end_round(feeds_back=any(self._progress.used))

    def _settle(self, purpose: Purpose) -> Settled:
        self.end_round()
        try:
            return self.agreement.settle(purpose, self._join_round)
        except OutOfStepError:
            self._wait()
            raise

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
        wait_for(self._buckets)
