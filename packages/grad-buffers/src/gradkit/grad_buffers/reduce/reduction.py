"""Sending buckets in one order on all ranks, whatever gradients each rank happens to have.

A *round* sends every bucket once, first to last. Each backward pass that communicates is a round. Gradients
that came after their bucket had left go with the next round, or are agreed on and sent at the end.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import OutOfStepError, Residuals, Transport
from gradkit.core.internal import Pending, Team, clear_residuals_if, streams_of
from gradkit.grad_buffers.layout.bucket import Bucket, Slot, wait_for
from gradkit.grad_buffers.layout.members import Members, Turn
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.agreement import Agreement, HostAgreement, Purpose, Settled
from gradkit.grad_buffers.reduce.launch_order import LaunchOrder
from gradkit.grad_buffers.reduce.phase import Phase, Progress
from gradkit.grad_buffers.reduce.replicas import Replicas
from gradkit.grad_buffers.reduce.shared_sums import SharedSums
from gradkit.grad_buffers.reduce.static_graph import StaticGraph
from gradkit.grad_buffers.reduce.static_trial import StaticTrial

CLOSING_PATIENCE_SECONDS = 5.0


class RoundListener(Protocol):
    def before_round(self) -> None: ...

    def before_send(self, bucket: Bucket) -> None: ...

    def after_round(self) -> None: ...


class Reduction:
    listener: RoundListener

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
        self._members, self._device = members, members.device
        self.transport = transport(settings.bucket_team, narrow=True)
        across = transport(settings.replica_team if settings.sharded else Team.alone(), narrow=True)
        self.replicas = Replicas(across, self.transport, progress, settings)
        self.shared = SharedSums(buckets, {turn: transport(turn[1], narrow=False) for turn in sharing})
        self.order = LaunchOrder(members, settings, self.transport.channels | across.channels)
        self.communicates = settings.bucket_team.size > 1
        self.sends_in_backward = self.communicates and settings.sends_in_backward
        self.agreement = Agreement(buckets, progress)
        if settings.static_graph:
            sharers = [team for _, team in sharing]
            self.agreement = StaticGraph(buckets, progress, members, settings.reducing_team, sharers)
        elif self.communicates:
            self.agreement = HostAgreement(buckets, progress, settings, self.order)
        self._trial: StaticTrial | None = None
        self._may_be_last = True  # of the current round
        self._may_have_overflowed = False
        self._connect()

    def try_static_graph(self) -> None:
        """For a script that has made DDP's promise. All ranks must call it, before the first backward."""
        if self.sends_in_backward and not (self._settings.static_graph or self.shared.transports):
            self._trial, self.order.may_warn = StaticTrial(), False

    def begin_round(self, *, announced: bool = False, may_be_last: bool = True) -> None:
        """A step's first round needs no announcement, and nor does one that another rank has `announced`."""
        self._may_be_last = may_be_last
        self.listener.before_round()
        if self._progress.phase is Phase.SENT and not announced:
            self.agreement.announce_round()
        self._progress.begin_round(len(self._buckets))

    def send_next(self, feeds_back: bool = True) -> None:
        bucket = self._buckets[self._progress.next_bucket]
        self.order.note_send(is_first_of_round=not self._progress.next_bucket)
        self.listener.before_send(bucket)
        self._send(bucket, feeds_back)
        self.replicas.follow(bucket, feeds_back)
        self._progress.next_bucket += 1

    def end_round(self, feeds_back: bool = True) -> None:
        progress = self._progress
        if progress.phase is Phase.SENDING:
            while progress.next_bucket < len(self._buckets):
                self.send_next(feeds_back)
            progress.phase, progress.reduced = Phase.SENT, list(progress.used)
            if self.sends_in_backward:
                self.post_usage()
            self.listener.after_round()

    def post_usage(self) -> None:
        if self.agreement.usage is not None:
            self.agreement.usage.post(self._progress.used)
        if self._trial is not None:
            self._trial.note_round(self._progress.used)

    def settle(self, purpose: Purpose, facts: object = None) -> Settled:
        """Brings the ranks in step. All of them must call it."""
        progress = self._progress
        if purpose is not Purpose.DISCARDING:
            self.agreement.check_usable()
        self.end_round()
        # With nothing reduced so far, a round is all but certain, and need not wait for the exchange.
        is_expected = purpose.finishes and progress.phase is not Phase.SENT and not any(progress.reduced)
        if self.communicates and is_expected:
            self._join_round()
        try:
            settled = self.agreement.settle(purpose, facts, self._join_round)
        except OutOfStepError:
            self.wait()
            raise
        if self._trial is not None and progress.rounds and not settled.facts_differ:
            self._follow_trial(self._trial.verdict(settled, self.agreement))
        return settled

    def complete(self, late: Sequence[bool]) -> bool:
        """After `settle`, sends these buckets and waits for all. Returns whether anything has arrived."""
        rounds = self._progress.rounds + any(late)
        self._progress.note_settled()
        self.order.restart()
        if self.communicates and rounds:
            for bucket in compress(self._buckets, late):
                self.listener.before_send(bucket)
                self._send(bucket)
            self.replicas.complete(self._buckets, rounds)
            self.wait()
            self._may_have_overflowed = self._settings.wire.error_feedback
        return rounds > 0

    def clear_residuals_of_overflow(self) -> None:
        """After `complete`, on all ranks."""
        if self._may_have_overflowed:
            self._may_have_overflowed = False
            self.clear_residuals_if(self._overflowed())

    def broadcast(self, flat: Tensor) -> None:
        """From the first of the reducing ranks, in turn with the buckets."""
        settings = self._settings
        hops = [(self.transport, settings.bucket_team)]
        if self.replicas.exist:
            hops.append((self.replicas.transport, settings.replica_team))
        for transport, team in hops:
            transport.all_gather(flat, (0, *[len(flat)] * team.size)).wait()

    def gather(self, slot: Slot, shard: Tensor) -> tuple[Tensor, Pending[None]]:
        """Starts to make one member's whole gradient of each rank's `shard`."""
        member, plan = slot.member, self._buckets[slot.bucket].plan
        numel, start = member.shape.numel(), slot.start
        flat = shard.new_empty(numel)
        whole = member.view_in(flat, 0)
        (whole if start is None else flat[start : start + len(shard)]).copy_(shard)
        bounds = [min(max(bound - plan.offsets[slot.position], 0), numel) for bound in plan.bounds]
        return whole, self.transport.all_gather(flat, bounds)

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        if self._settings.wire.error_feedback:
            wait_for(self._buckets)
            clear_residuals_if(condition, self._residuals())

    def scale_residuals(self, factor: Tensor) -> None:
        if not self._settings.wire.error_feedback:
            return
        wait_for(self._buckets)
        if owed := [tensor for residuals in self._residuals() for tensor in residuals.tensors()]:
            kernels.scale_(owed, factor.to(self._device))

    def clear_residuals_of(self, slot: Slot) -> None:
        """Where a hop regroups the rows, so that the member cannot be found, its neighbours' go too."""
        bucket = self._buckets[slot.bucket]
        bucket.wait()
        own_row = bucket.plan.bounds[self._settings.bucket_team.index]
        starts = [0, own_row] if self.transport.algorithm == "direct" else [0]
        hops = [(bucket.residuals, starts)]
        if self.replicas.have_summed(bucket):
            hops.append((bucket.replica_residuals, [bucket.row.start]))
        for residuals, starts in hops:
            for hop, owed in enumerate(residuals.tensors()):
                if hop < len(starts):
                    bucket.zero_member(owed, starts[hop], slot.position)
                else:
                    owed.zero_()

    def wait(self) -> None:
        self.transport.reclaim()
        wait_for(self._buckets)

    def close(self) -> None:
        """Needs no other rank, so that it is safe while handling an error that only this one has."""
        try:
            while self._progress.phase is Phase.SENDING and self._progress.next_bucket < len(self._buckets):
                self.send_next()
            # A host gives up on a peer that never comes. A device's stream must wait before memory is freed.
            job = self._buckets[-1].reduction if self._buckets else None
            if job and (streams_of(self._device) or job.ends_within(CLOSING_PATIENCE_SECONDS)):
                job.wait()
        finally:
            for transport in (self.transport, self.replicas.transport, *self.shared.transports.values()):
                transport.close()
            self.agreement.close()

    def _follow_trial(self, is_static: bool | None) -> None:
        if is_static is not None:
            self._trial, self.order.may_warn = None, True
        if is_static:
            self.order.stop()
            self.agreement.close()
            team = self._settings.reducing_team
            self.agreement = StaticGraph(
                self._buckets, self._progress, self._members, team, (), pins_parameters=False
            )

    def _connect(self) -> None:
        """Rehearses each kind of collective on zeros, at each real size.

        NCCL connects what a collective of that size picks on its first use, and blocks the host until all
        ranks have come. During backward, one of them may be waiting for this rank in the model's collectives.
        """
        if self.communicates and self.transport.channel.backend == "nccl":
            for bucket in {(b.plan.bounds, b.members[0].dtype): b for b in self._buckets}.values():
                self._send(bucket, feeds_back=False)
                self.replicas.sum(bucket, feeds_back=False)
                if self._settings.sharded:
                    weights = bucket.result.new_zeros(bucket.plan.numel, dtype=bucket.members[0].dtype)
                    self.transport.all_gather(weights, bucket.plan.bounds).wait()
            self.wait()
            if self._settings.wire.error_feedback:
                self._overflowed()
        for turn, transport in self.shared.transports.items():
            if transport.channel.backend == "nccl":
                wait_for(self.shared.start(turn))
        for bucket in self._buckets:
            bucket.reset()

    def _residuals(self) -> list[Residuals]:
        return [each for bucket in self._buckets for each in (bucket.residuals, bucket.replica_residuals)]

    def _send(self, bucket: Bucket, feeds_back: bool = True) -> None:
        settings = self._settings
        bucket.count_round()
        bucket.zero_dropped()
        self.replicas.reopen(bucket)
        bucket.reduction = self.transport.send(
            bucket.pack if feeds_back else functools.partial(bucket.pack, feeds_back=False),
            bucket.plan.bounds,
            bucket.result,
            scatter=settings.sharded,
            scale=settings.scale / (settings.bucket_team.size if settings.average else 1),
            overwrite=not bucket.has_result,
            residuals=bucket.residuals if feeds_back else None,
            squares=self._may_be_last and not (self.replicas.exist or bucket.members[0].shared_sums),
        )
        bucket.has_result = True

    def _join_round(self) -> None:
        self.begin_round(announced=True)
        # Perhaps no rank has a gradient, as in a norm just after zero(). What is owed would then be lost.
        self.end_round(feeds_back=any(self._progress.used))

    def _overflowed(self) -> Tensor:
        """Whether any shard has a NaN or inf. The finite values of such a step leave huge residuals too."""
        alarm = torch.zeros(1, dtype=self._settings.dtype, device=self._device)
        sums = [(bucket.kept_squares(), bucket.result) for bucket in self._buckets if bucket.has_result]
        if totals := [result.sum().double() if squares is None else squares for squares, result in sums]:
            alarm += torch.stack(totals).sum() * 0
        if self._settings.sharded:
            self.transport.all_reduce(alarm).wait()
        return ~alarm[0].isfinite()
