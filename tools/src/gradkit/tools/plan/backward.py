"""Autograd's gradients on their way into the buckets, as the buffers' intake treats them."""

from collections.abc import Sequence
from typing import NamedTuple

from gradkit.grad_buffers.internal import EARLY_BUCKETS, Footprint, plan_buckets
from gradkit.tools.plan.job import WEIGHT_BYTES, Job
from gradkit.tools.plan.model import Parameter, backward_order


class Bucket(NamedTuple):
    members: list[Parameter]
    numel: int  # with padding


class Backward(NamedTuple):
    held: int  # the most bytes of autograd's gradients at once
    accumulated: int  # the elements of buckets that were full too long before their turn to wait for it


def buckets_of(job: Job, ranks: int, capacity: int, block: int) -> list[Bucket]:
    trained = job.trained
    plans = plan_buckets([Footprint(p.numel) for p in trained], ranks, capacity, block)
    return [Bucket([trained[index] for index in plan.members], plan.numel) for plan in plans]


def tied_bytes(parameters: Sequence[Parameter]) -> tuple[int, int]:
    """The head's gradient waits all through backward. At its end come the embedding's, and their sum."""
    sizes = [WEIGHT_BYTES * p.numel for p in parameters if p.is_tied and p.is_trained]
    return sum(sizes), 2 * max(sizes, default=0)


def follow_backward(job: Job, buckets: Sequence[Bucket], sends: bool, may_accumulate: bool) -> Backward:
    """A bucket holds its gradients until it is full, and then until it is sent or accumulated."""
    index_of = {id(p): index for index, bucket in enumerate(buckets) for p in bucket.members}
    awaited, held = [len(bucket.members) for bucket in buckets], dict[int, int]()
    waiting, summing = tied_bytes(job.trained)
    peak = accumulated = next_to_send = 0
    for p in (p for layer in reversed(job.layers) for p in backward_order(layer) if p.is_trained):
        index, nbytes = index_of[id(p)], WEIGHT_BYTES * p.numel
        held[index], waiting = held.get(index, 0) + nbytes, waiting - nbytes * p.is_tied
        peak = max(peak, sum(held.values()) + waiting + summing * p.is_tied)
        awaited[index] -= 1
        while sends and next_to_send < len(buckets) and not awaited[next_to_send]:
            held.pop(next_to_send, None)
            next_to_send += 1
        is_soon_sent = sends and index - next_to_send <= EARLY_BUCKETS
        if not awaited[index] and may_accumulate and not is_soon_sent:
            del held[index]
            accumulated += buckets[index].numel
    return Backward(peak, accumulated)
