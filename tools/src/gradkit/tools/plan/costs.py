"""What one rank stores and sends in a step, for a bf16 model with fp32 gradients and AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradkit.core import Wire
from gradkit.core.internal import ALGORITHMS, BUCKETS_IN_FLIGHT, as_wire, default_algorithm, payload_bytes
from gradkit.grad_buffers.internal import Footprint, default_bucket_bytes, plan_buckets
from gradkit.step.internal import AdamW, bytes_per_element
from gradkit.tools.choices import MasterName, MomentName, ReductionPath, WireName

WEIGHT_BYTES, GRADIENT_BYTES = 2, 4
# NCCL is reported to take 3.3 GB on each of 8 H100s for an all-to-all, with 32 channels to each of 7 peers.
# A ring is taken to need as much as one such peer, and a peer on another node 2 channels.
NCCL_PEER_BYTES = 3_300_000_000 // 7
NCCL_REMOTE_PEER_BYTES = NCCL_PEER_BYTES // 16


class RankGroup(NamedTuple):
    """Ranks that communicate, and how they lie on nodes."""

    ranks: int
    per_node: int

    @property
    def nodes(self) -> int:
        return self.ranks // self.per_node


@dataclass(frozen=True)
class Setting:
    data_parallel: RankGroup
    shards: int  # for HSDP
    microbatches: int
    backend: str
    bucket_bytes: int | None
    state_bytes: float  # of the optimizer, for each element


@dataclass(frozen=True)
class Cost:
    path: str
    wire: str
    algorithm: str
    buckets: int
    padding: float  # as a share of the parameters
    weights: int
    gradients: int  # error feedback included
    optimizer: int
    staging: int
    communicators: int  # the back end's own memory for the buffers' ones
    sent_inside_hosts: int  # the mean over the ranks
    sent_between_hosts: int


def state_bytes(master: MasterName, moment: MomentName, has_average: bool) -> float:
    options = {"master_dtype": master.dtype, "moment_dtype": moment.dtype}
    return bytes_per_element(AdamW().declare(options, torch.bfloat16)) + 4 * has_average


def cost_of(setting: Setting, numels: Sequence[int], path: ReductionPath, wire_name: WireName) -> Cost:
    wire, everyone = as_wire(wire_name.dtype, torch.float32), setting.data_parallel
    is_hsdp = path is ReductionPath.hsdp and setting.shards > 1  # with one shard it is a plain all-reduce
    team, replicas = split(everyone, setting.shards if is_hsdp else everyone.ranks)
    nbytes = setting.bucket_bytes or default_bucket_bytes(
        "cpu" if setting.backend == "gloo" else "cuda", team.ranks
    )
    plans = plan_buckets([Footprint(n) for n in numels], team.ranks, nbytes // GRADIENT_BYTES, wire.block)
    numel, padded = sum(numels), sum(plan.numel for plan in plans)
    is_zero = is_hsdp or path in (ReductionPath.zero1, ReductionPath.zero2)
    sharded, shard = is_zero and team.ranks > 1, padded // team.ranks
    algorithm = _algorithm(setting.backend, wire, team)

    # An all-reduce is a reduce-scatter and a gather, and each of those sends as much as the other.
    reductions = setting.microbatches if path is ReductionPath.zero2 else 1
    passes = [(team, payload_bytes(wire, padded))] * reductions
    passes += [(team, padded * WEIGHT_BYTES if sharded else payload_bytes(wire, padded))]
    passes += [(replicas, payload_bytes(wire, shard))] * 2
    sent = [sent_bytes(_algorithm(setting.backend, wire, group), group, size) for group, size in passes]

    accumulates = path is not ReductionPath.zero2 and (setting.microbatches > 1 or wire.error_feedback)
    gradient_elements = shard if sharded else padded
    if sharded and accumulates:
        gradient_elements += padded
    if wire.error_feedback and team.ranks > 1:  # each hop keeps a residual of what it sends
        gradient_elements += padded if sharded else padded + shard
        if ALGORITHMS[algorithm].sums_by_node:
            gradient_elements += padded // team.per_node
        if replicas.ranks > 1:
            gradient_elements += shard + shard // replicas.ranks
    largest = sorted((plan.numel for plan in plans), reverse=True)
    return Cost(
        path=path.value,
        wire=wire_name.value,
        algorithm=algorithm,
        buckets=len(plans),
        padding=padded / numel - 1,
        weights=WEIGHT_BYTES * (padded if sharded else numel),
        gradients=GRADIENT_BYTES * gradient_elements,
        optimizer=round(setting.state_bytes * (min(shard, numel) if sharded else numel)),
        staging=_staging(largest[:BUCKETS_IN_FLIGHT], wire, algorithm, team),
        communicators=sum(
            communicator_bytes(setting.backend, _algorithm(setting.backend, wire, group), group)
            for group in (team, replicas)
        ),
        sent_inside_hosts=round(sum(inside for inside, _ in sent)),
        sent_between_hosts=round(sum(between for _, between in sent)),
    )


def split(everyone: RankGroup, shards: int) -> tuple[RankGroup, RankGroup]:
    """Consecutive ranks shard, and the rest replicate."""
    together = min(shards, everyone.per_node)
    return RankGroup(shards, together), RankGroup(everyone.ranks // shards, everyone.per_node // together)


def _algorithm(backend: str, wire: Wire, group: RankGroup) -> str:
    return default_algorithm(backend, wire, [group.per_node] * group.nodes)


def sent_bytes(algorithm: str, group: RankGroup, nbytes: int) -> tuple[float, float]:
    """Bytes inside and between nodes for one reduce-scatter or gather of a whole tensor of `nbytes`."""
    between = ALGORITHMS[algorithm].bytes_between_nodes(nbytes, group.nodes, group.per_node)
    return nbytes * (group.ranks - 1) / group.ranks - between, between


def communicator_bytes(backend: str, algorithm: str, group: RankGroup) -> int:
    if backend != "nccl" or group.ranks == 1:
        return 0
    peers = ALGORITHMS[algorithm].connections(group.nodes, group.per_node)
    return sum((1 + near) * NCCL_PEER_BYTES + far * NCCL_REMOTE_PEER_BYTES for near, far in peers)


def _staging(largest: Sequence[int], wire: Wire, algorithm: str, team: RankGroup) -> int:
    """An estimate: the payloads in flight, and the receiver's areas for the largest bucket."""
    if team.ranks == 1:
        return 0
    kind, payloads = ALGORITHMS[algorithm], [payload_bytes(wire, numel) for numel in largest]
    inbox = payloads[0] // (1 if kind.receives_rows else team.ranks)
    regrouping = payloads[0] + GRADIENT_BYTES * largest[0] // team.per_node if kind.sums_by_node else 0
    return sum(payloads) + inbox + regrouping
