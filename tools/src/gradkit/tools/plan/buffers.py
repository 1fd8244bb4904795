"""What one rank stores and sends with `GradBuffers`."""

from dataclasses import replace
from itertools import pairwise

import torch

from gradkit.core.internal import ALGORITHMS, as_wire, payload_bytes
from gradkit.grad_buffers.internal import BROADCAST_BYTES, default_bucket_bytes
from gradkit.kernels.internal import compact_bytes
from gradkit.tools.choices import ReductionPath, WireName
from gradkit.tools.plan.backward import buckets_of, follow_backward, tied_bytes
from gradkit.tools.plan.cost import Cost
from gradkit.tools.plan.job import WEIGHT_BYTES, Job, RankGroup, SetUp
from gradkit.tools.plan.network import algorithm_of, communicator_bytes, sent_bytes
from gradkit.tools.plan.staging import SUM_BYTES, payloads_bytes, scratch_bytes
from gradkit.tools.plan.state import batched, largest_batch, state_cost


class Buffers:
    """Those of a job's trained parameters."""

    def __init__(self, job: Job, set_up: SetUp) -> None:
        self._job, self._set_up = job, set_up
        self._wire = as_wire(set_up.wire.dtype, torch.float32)
        path, everyone = ReductionPath(set_up.path), job.data_parallel
        is_hsdp = path is ReductionPath.hsdp and job.shards > 1  # with one shard it is a plain all-reduce
        self._team, self._replicas = everyone.split(job.shards if is_hsdp else everyone.ranks)
        ranks = self._team.ranks
        self._sends = ranks > 1
        self._is_sharded = self._sends and (is_hsdp or path in (ReductionPath.zero1, ReductionPath.zero2))
        self._is_zero2 = self._is_sharded and path is ReductionPath.zero2
        self._rounds = job.microbatches if self._is_zero2 else 1

        nbytes = job.bucket_bytes or default_bucket_bytes(job.device_type, ranks)
        self._buckets = buckets_of(job, ranks, nbytes // SUM_BYTES, self._wire.block)
        self._backward = follow_backward(job, self._buckets, self._sends, may_accumulate=not self._is_zero2)
        self._numel, self._padded = sum(p.numel for p in job.trained), sum(b.numel for b in self._buckets)
        self._largest = max(bucket.numel for bucket in self._buckets)
        # For NCCL, set-up sends a bucket of each size.
        sizes = dict.fromkeys(bucket.numel for bucket in self._buckets)
        self._rehearsed = list(sizes) if job.backend == "nccl" else []
        self._shards = ranks if self._is_sharded else 1

    def cost(self) -> Cost:
        job, groups = self._job, (self._team, self._replicas)
        weights = WEIGHT_BYTES * (self._padded if self._is_sharded else self._numel)
        result = self._sum_bytes(self._padded // self._shards)
        communicators = sum(communicator_bytes(job.backend, self._algorithm_of(g), g) for g in groups)
        sent = [sent_bytes(self._algorithm_of(group), group, nbytes) for group, nbytes in self._passes()]
        cost = self._state() + Cost(
            algorithm=self._algorithm_of(self._team),
            buckets=len(self._buckets),
            padding=self._padded / self._numel - 1,
            weights=weights,
            gradients=result + self._accumulators() + self._residuals(),
            staging=self._staging(self._rounds),
            communicators=communicators,
            autograd=self._backward.held,
            set_up=weights + result + communicators + self._set_up_copies(),
            sent_inside_hosts=round(sum(inside for inside, _ in sent)),
            sent_between_hosts=round(sum(between for _, between in sent)),
        )
        return cost if self._sends or self._set_up.compact_sums else self._keeping(cost)

    def _keeping(self, cost: Cost) -> Cost:
        """One process keeps autograd's tensors as they are, until a second microbatch needs a wider sum."""
        # Set-up makes each bucket's result and frees it, which on a CPU touches no page.
        cost = replace(
            cost, set_up=cost.weights + SUM_BYTES * self._largest * (self._job.device_type != "cpu")
        )
        if self._job.microbatches == 1:
            kept = WEIGHT_BYTES * self._numel
            return replace(cost, gradients=kept, freed=kept, autograd=tied_bytes(self._job.trained)[1])
        # The last bucket to widen has two microbatches beside its sum, once, before there is any state.
        widening = 2 * WEIGHT_BYTES * self._buckets[-1].numel - cost.optimizer - cost.staging
        return replace(cost, autograd=max(cost.autograd, widening))

    def _state(self) -> Cost:
        shards, trained = self._shards, self._job.trained
        largest = max(min(p.numel, b.numel // shards) for b in self._buckets for p in b.members)
        rows = [bucket.numel // shards for bucket in reversed(self._buckets)]
        batch = largest_batch(rows if self._is_sharded else [p.numel for p in trained])
        return state_cost(self._job, self._set_up, min(self._padded // shards, self._numel), largest, batch)

    def _accumulators(self) -> int:
        """Without shards, the result is the accumulator. The int8 wire packs only from one."""
        if self._is_zero2 or not self._is_sharded:
            return 0
        is_whole = self._job.microbatches > 1 or self._wire.error_feedback
        return self._sum_bytes(self._padded if is_whole else self._backward.accumulated)

    def _residuals(self) -> int:
        """Each hop keeps one of what it sends."""
        if not (self._wire.error_feedback and self._sends):
            return 0
        padded, row = self._padded, self._padded // self._team.ranks
        elements = padded if self._is_sharded else padded + row
        if ALGORITHMS[self._algorithm_of(self._team)].sums_by_node:
            elements += padded // self._team.per_node
        if self._replicas.ranks > 1:
            elements += row + row // self._replicas.ranks
        return SUM_BYTES * elements

    def _staging(self, rounds: int) -> int:
        if not self._sends:
            return 0
        backend, wire, largest = self._job.backend, self._wire, self._largest
        total = scratch_bytes(backend, wire, self._team, largest, self._is_sharded)
        sums_in_place = self._travels_as_is and ALGORITHMS[self._algorithm_of(self._team)].sums_in_place
        if self._is_sharded or not sums_in_place:
            numels = [bucket.numel for bucket in self._buckets]
            total += payloads_bytes(backend, wire, self._team, self._rehearsed, numels, rounds)
        if self._is_zero2 and wire.error_feedback:
            total += self._sum_bytes(largest)  # the one accumulator that all buckets borrow
        if self._replicas.ranks > 1:
            row = largest // self._shards
            total += 0 if self._travels_as_is else payload_bytes(wire, row)
            total += scratch_bytes(backend, wire, self._replicas, row, is_sharded=False)
        return total

    def _set_up_copies(self) -> int:
        """ZeRO moves the weights a bucket at a time. Before that, the first rank's are sent in batches."""
        if not self._sends:
            return 0
        sizes = [WEIGHT_BYTES * p.numel for p in self._job.parameters]
        broadcast = max(map(sum, pairwise([0, *batched(sizes, BROADCAST_BYTES)])))
        rehearsal = self._staging(rounds=0) if self._rehearsed else 0
        if self._wire.error_feedback and self._is_sharded and not self._is_zero2:
            rehearsal += self._sum_bytes(sum(self._rehearsed))
        return rehearsal + max(broadcast, WEIGHT_BYTES * self._largest * self._is_sharded)

    def _passes(self) -> list[tuple[RankGroup, int]]:
        """An all-reduce is a reduce-scatter and a gather, and each of those sends as much as the other."""
        whole, row = (payload_bytes(self._wire, self._padded // n) for n in (1, self._team.ranks))
        gathered = WEIGHT_BYTES * self._padded if self._is_sharded else whole
        return [(self._team, whole * self._rounds), (self._team, gathered), (self._replicas, 2 * row)]

    @property
    def _travels_as_is(self) -> bool:
        return self._set_up.wire is WireName.full and not self._set_up.compact_sums

    def _sum_bytes(self, numel: int) -> int:
        return compact_bytes(numel) if self._set_up.compact_sums else SUM_BYTES * numel

    def _algorithm_of(self, group: RankGroup) -> str:
        return algorithm_of(self._job.backend, self._wire, group)
