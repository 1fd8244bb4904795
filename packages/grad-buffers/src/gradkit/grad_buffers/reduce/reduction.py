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
from gradkit.core.internal import Pending, Pool, Team, clear_residuals_if, streams_of
from gradkit.grad_buffers.layout.bucket import Bucket, make_buckets, wait_for
from gradkit.grad_buffers.layout.keeping import KeepingBucket, can_keep
from gradkit.grad_buffers.layout.members import Member, Members
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.layout.startup import all_or_none, check_ranks_agree
from gradkit.grad_buffers.reduce.agreement import Agreement, HostAgreement, Purpose, Settled, neighbours_among
from gradkit.grad_buffers.reduce.capture import Capture
from gradkit.grad_buffers.reduce.launch_order import LaunchOrder
from gradkit.grad_buffers.reduce.norms import BucketNorms
from gradkit.grad_buffers.reduce.progress import Phase, Progress
from gradkit.grad_buffers.reduce.replicas import Replicas
from gradkit.grad_buffers.reduce.shared_sums import SharedSums
from gradkit.grad_buffers.reduce.sparse import SparseTables
from gradkit.grad_buffers.reduce.static_graph import StaticGraph, StaticTrial
from gradkit.kernels.internal import check_mode

CLOSING_PATIENCE_SECONDS = 5.0


class RoundListener(Protocol):
    """What the layers above must do around each round, whoever starts it."""

    def before_round(self) -> None: ...

    def before_send(self, bucket: Bucket) -> None: ...

    def after_round(self) -> None: ...


class Reduction:
    """The layers above find the members, buckets, settings and progress here too."""

    listener: RoundListener

    def __init__(self, members: Members, settings: Settings) -> None:
        def transport(team: Team, narrow: bool) -> Transport:
            wire, algorithm = (settings.wire, settings.algorithm) if narrow else (None, None)
            return Transport(
                team, self._device, dtype=settings.dtype, wire=wire, algorithm=algorithm, hosts=settings.hosts
            )

        self.members, self.settings, self._device = members, settings, members.device
        self.pool = Pool(self._device)
        with all_or_none(settings.reducing_team, members.by_shared_sum):
            check_ranks_agree(members, settings)
            self.buckets = buckets = make_buckets(
                members, settings, self.pool, KeepingBucket if can_keep(members, settings) else Bucket
            )
        self.progress = progress = Progress(len(members))
        self.capture, self.norms = Capture(self._device), BucketNorms(members, buckets, progress, settings)
        self.transport = transport(settings.bucket_team, narrow=True)
        across = transport(settings.replica_team if settings.sharded else Team.alone(), narrow=True)
        self.replicas = Replicas(across, self.transport, progress, settings)
        self.shared = SharedSums(buckets, {s: transport(s.team, narrow=False) for s in members.by_shared_sum})
        self.order = LaunchOrder(members, settings, self.transport.channels | across.channels)
        self.agreement = Agreement(buckets, progress)
        if settings.static_graph:
            self.agreement = StaticGraph(
                buckets, progress, members, settings.reducing_team, neighbours_among(settings)
            )
        elif settings.communicates:
            self.agreement = HostAgreement(buckets, progress, settings, self.order)
        self._trial: StaticTrial | None = None
        self._may_be_last = True  # of the current round
        self._may_have_overflowed = False
        self._connect()
        self.sparse = SparseTables(list(members.sparse.values()), settings, self._device)

    def try_static_graph(self) -> None:
        """For a script that has made DDP's promise. All ranks must call it, before the first backward."""
        if self.settings.sends_in_backward and not (self.settings.static_graph or self.shared.transports):
            self._trial, self.order.may_warn = StaticTrial(), False

    def check_mode(self) -> None:
        """Refuses a mode such as FakeTensorMode, in which the kernels cannot work on real buffers."""
        if self.buckets:
            check_mode(self.buckets[0].result)

    def begin_round(self, *, announced: bool = False, may_be_last: bool = True) -> None:
        """A step's first round needs no announcement, and nor does one that another rank has `announced`."""
        self._may_be_last = may_be_last
        self.listener.before_round()
        if self.progress.phase is Phase.SENT and not announced:
            self.agreement.announce_round()
        self.progress.begin_round(len(self.buckets))

    def send_next(self, feeds_back: bool = True) -> None:
        bucket = self.buckets[self.progress.next_bucket]
        self.order.note_send(is_first_of_round=not self.progress.next_bucket)
        self.listener.before_send(bucket)
        self._send(bucket, feeds_back)
        self.replicas.follow(bucket, feeds_back)
        self.progress.next_bucket += 1

    def end_round(self, feeds_back: bool = True) -> None:
        progress = self.progress
        if progress.phase is Phase.SENDING:
            while progress.next_bucket < len(self.buckets):
                self.send_next(feeds_back)
            progress.phase, progress.reduced = Phase.SENT, list(progress.used)
            if self.settings.sends_in_backward:
                self.post_usage()
            self.sparse.average()
            progress.owes_tables = False
            self.listener.after_round()

    def send_owed(self) -> None:
        """Without overlap, what a backward has left to be sent must not mix with what is to stay local."""
        if self.progress.owes and not self.settings.sends_in_backward:
            self.begin_round()
            self.end_round()
            self.progress.owes = False

    def post_usage(self) -> None:
        if self.agreement.usage is not None:
            self.agreement.usage.post(self.progress.used)
        if self._trial is not None:
            self._trial.note_round(self.progress.used)

    def settle(self, purpose: Purpose, facts: object = None) -> Settled:
        """Brings the ranks in step. All of them must call it."""
        progress = self.progress
        if purpose is not Purpose.DISCARDING:
            self.agreement.check_usable()
        self.end_round()
        progress.owes_tables = self.sparse.are_owed
        # With nothing reduced so far, a round is all but certain, and need not wait for the exchange.
        is_expected = purpose.finishes and progress.phase is not Phase.SENT and not any(progress.reduced)
        if self.settings.communicates and is_expected:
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
        rounds = self.progress.rounds + any(late)
        self.progress.note_settled()
        self.order.restart()
        if self.settings.communicates and rounds:
            for bucket in compress(self.buckets, late):
                self.listener.before_send(bucket)
                self._send(bucket)
            self.replicas.complete(self.buckets, rounds)
            self.wait()
            self._may_have_overflowed = self.settings.wire.error_feedback
        return rounds > 0

    def clear_residuals_of_overflow(self) -> None:
        """After `complete`, on all ranks."""
        if self._may_have_overflowed:
            self._may_have_overflowed = False
            self.clear_residuals_if(self._overflowed())

    def broadcast(self, flat: Tensor) -> None:
        """From the first of the reducing ranks, in turn with the buckets."""
        settings = self.settings
        hops = [(self.transport, settings.bucket_team)]
        if self.replicas.exist:
            hops.append((self.replicas.transport, settings.replica_team))
        for transport, team in hops:
            transport.all_gather(flat, (0, *[len(flat)] * team.size)).wait()

    def gather(self, member: Member, shard: Tensor) -> tuple[Tensor, Pending[None]]:
        """Starts to make one member's whole gradient of each rank's `shard`."""
        numel, start = member.shape.numel(), member.start
        flat = shard.new_empty(numel)
        whole = member.view_in(flat, 0)
        (whole if start is None else flat[start : start + len(shard)]).copy_(shard)
        rows = self.buckets[member.bucket].plan.bounds
        bounds = [min(max(bound - member.offset, 0), numel) for bound in rows]
        return whole, self.transport.all_gather(flat, bounds)

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        if self.settings.wire.error_feedback:
            wait_for(self.buckets)
            clear_residuals_if(condition, self._residuals())

    def scale_residuals(self, factor: Tensor) -> None:
        if not self.settings.wire.error_feedback:
            return
        wait_for(self.buckets)
        if owed := [tensor for residuals in self._residuals() for tensor in residuals.tensors()]:
            kernels.scale_(owed, factor.to(self._device))

    def clear_residuals_of(self, member: Member) -> None:
        """Where a hop regroups the rows, so that the member cannot be found, its neighbours' go too."""
        bucket = self.buckets[member.bucket]
        bucket.wait()
        own_row = bucket.plan.bounds[self.settings.bucket_team.index]
        starts = [0, own_row] if self.transport.algorithm == "direct" else [0]
        hops = [(bucket.residuals, starts)]
        if self.replicas.have_summed(bucket):
            hops.append((bucket.replica_residuals, [bucket.row.start]))
        for residuals, starts in hops:
            for hop, owed in enumerate(residuals.tensors()):
                if hop < len(starts):
                    bucket.zero_member(owed, starts[hop], member.position)
                else:
                    owed.zero_()

    def wait(self) -> None:
        self.transport.reclaim()
        wait_for(self.buckets)

    def close(self) -> None:
        """Needs no other rank, so that it is safe while handling an error that only this one has."""
        try:
            while self.progress.phase is Phase.SENDING and self.progress.next_bucket < len(self.buckets):
                self.send_next()
            job = self.buckets[-1].reduction if self.buckets else None
            if job and streams_of(self._device):  # which must wait before memory is freed
                job.wait()
            elif job:  # a host gives up on a peer that has closed, or never comes
                job.ends_within(CLOSING_PATIENCE_SECONDS)
        finally:
            for transport in (self.transport, self.replicas.transport, *self.shared.transports.values()):
                transport.close()
            self.agreement.close()
            self.sparse.close()

    def _follow_trial(self, is_static: bool | None) -> None:
        if is_static is not None:
            self._trial, self.order.may_warn = None, True
        if is_static:
            self.order.matters = False
            team, neighbours = self.settings.reducing_team, self.agreement.neighbours
            self.agreement.close()
            self.agreement = StaticGraph(
                self.buckets, self.progress, self.members, team, neighbours, pins_used=False
            )

    def _connect(self) -> None:
        """Rehearses each kind of collective on zeros, at each real size.

        NCCL connects what a collective of that size picks on its first use, and blocks the host until all
        ranks have come. During backward, one of them may be waiting for this rank in the model's collectives.
        """
        if self.settings.communicates and self.transport.channel.backend == "nccl":
            for bucket in {(b.plan.bounds, b.members[0].dtype): b for b in self.buckets}.values():
                self._send(bucket, feeds_back=False)
                self.replicas.sum(bucket, feeds_back=False)
                if self.settings.sharded:
                    weights = bucket.result.new_zeros(bucket.plan.numel, dtype=bucket.members[0].dtype)
                    self.transport.all_gather(weights, bucket.plan.bounds).wait()
            self.wait()
            if self.settings.wire.error_feedback:
                self._overflowed()
        for shared, transport in self.shared.transports.items():
            if transport.channel.backend == "nccl":
                self.shared.sum(shared)
        for bucket in self.buckets:
            bucket.reset()

    def _residuals(self) -> list[Residuals]:
        return [each for bucket in self.buckets for each in (bucket.residuals, bucket.replica_residuals)]

    def _send(self, bucket: Bucket, feeds_back: bool = True) -> None:
        settings = self.settings
        bucket.count_round()
        bucket.zero_dropped()
        self.replicas.reopen(bucket)
        if not (settings.sharded or bucket.has_result) and self.transport.sums_in_place(bucket.result):
            bucket.wait()  # for a reduction that was dropped on its way
        # Ranks that each take the norm of the whole must take it in the same way.
        wants_squares = self._may_be_last or not settings.sharded
        bucket.reduction = self.transport.send(
            bucket.pack if feeds_back else functools.partial(bucket.pack, feeds_back=False),
            bucket.plan.bounds,
            bucket.result,
            scatter=settings.sharded,
            scale=settings.scale / (settings.bucket_team.size if settings.average else 1),
            overwrite=not bucket.has_result,
            residuals=bucket.residuals if feeds_back else None,
            squares=wants_squares and not (self.replicas.exist or bucket.members[0].shared_sums),
        )
        bucket.has_result = True

    def _join_round(self) -> None:
        self.begin_round(announced=True)
        # Perhaps no rank has a gradient, as in a norm just after zero(). What is owed would then be lost.
        self.end_round(feeds_back=any(self.progress.used))

    def _overflowed(self) -> Tensor:
        """Whether any shard has a NaN or inf. The finite values of such a step leave huge residuals too."""
        alarm = torch.zeros(1, dtype=self.settings.dtype, device=self._device)
        sums = [(bucket.kept_squares(), bucket.result) for bucket in self.buckets if bucket.has_result]
        if totals := [result.sum().double() if squares is None else squares for squares, result in sums]:
            alarm += torch.stack(totals).sum() * 0
        if self.settings.sharded:
            self.transport.all_reduce(alarm).wait()
        return ~alarm[0].isfinite()
