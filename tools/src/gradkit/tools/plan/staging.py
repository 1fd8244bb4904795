"""The memory that the transport keeps for what is on its way."""

import functools
from collections import deque
from collections.abc import Sequence

import torch

from gradkit.core import Wire
from gradkit.core.internal import ALGORITHMS, BUCKETS_IN_FLIGHT, Pool, payload_bytes
from gradkit.tools.plan.job import WEIGHT_BYTES, RankGroup
from gradkit.tools.plan.network import algorithm_of

SUM_BYTES = 4


def payloads_bytes(
    backend: str, wire: Wire, group: RankGroup, rehearsed: Sequence[int], numels: Sequence[int], rounds: int
) -> int:
    """For buckets of these sizes, after those that set-up has sent."""
    first, payloads = (tuple(payload_bytes(wire, numel) for numel in each) for each in (rehearsed, numels))
    starts_on_node = group.nodes == 1 or ALGORITHMS[algorithm_of(backend, wire, group)].sums_by_node
    if backend == "gloo" and starts_on_node:  # in shared memory, an area is reused as soon as it is free
        return max(sum(payloads[at : at + BUCKETS_IN_FLIGHT]) for at in range(len(payloads)))
    return _after_taking_turns(first, payloads, rounds)


@functools.cache
def _after_taking_turns(rehearsed: tuple[int, ...], payloads: tuple[int, ...], rounds: int) -> int:
    """Plays steps on the real pool. Its areas take turns, and each grows to the largest payload it meets."""
    pool, in_flight = Pool(torch.device("meta")), deque[torch.Tensor]()
    rounds = min(rounds, BUCKETS_IN_FLIGHT + rounds % BUCKETS_IN_FLIGHT)  # more would repeat those turns
    for step in filter(None, [rehearsed, *[payloads * rounds] * BUCKETS_IN_FLIGHT]):
        while in_flight:
            pool.give(in_flight.popleft())
        for nbytes in step:
            if len(in_flight) == BUCKETS_IN_FLIGHT:
                pool.give(in_flight.popleft())
            in_flight.append(pool.take(nbytes))
    return sum(map(len, in_flight))


def scratch_bytes(backend: str, wire: Wire, group: RankGroup, numel: int, is_sharded: bool) -> int:
    """The areas for the largest bucket. It is all-reduced, or else scattered and its weights gathered."""
    kind, payload = ALGORITHMS[algorithm_of(backend, wire, group)], payload_bytes(wire, numel)
    if not kind.receives_rows:
        return payload // group.ranks if is_sharded else 0
    own_sum = 0 if is_sharded else SUM_BYTES * numel // group.ranks
    if kind.sums_by_node:
        regrouped = max(payload, WEIGHT_BYTES * numel * is_sharded)
        node_sums = SUM_BYTES * numel // group.per_node
        # Both levels share an inbox. Inside a node, gloo takes as much for a copy in shared memory instead.
        across = _inbox(backend, RankGroup(group.nodes, 1), payload // group.per_node)
        return own_sum + regrouped + node_sums + payload + (across if backend == "gloo" else 0)
    return own_sum + _inbox(backend, group, payload)


def _inbox(backend: str, group: RankGroup, payload: int) -> int:
    """A CPU leaves its own row where it is, and through shared memory the others' too."""
    if backend != "gloo":
        return payload
    return 0 if group.nodes == 1 else payload - payload // group.ranks
