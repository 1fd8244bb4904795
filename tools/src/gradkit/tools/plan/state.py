"""AdamW's state for a rank's shards: where it lives, and what an update and a load take beside it."""

from collections.abc import Iterable, Iterator

import torch

from gradkit.step.internal import DEVICE_BATCH_ELEMENTS, SLOTS, AdamW, bytes_per_element, staging_bytes
from gradkit.tools.choices import MasterName
from gradkit.tools.plan.cost import Cost
from gradkit.tools.plan.job import Job, SetUp

AVERAGE_BYTES = 4


def state_bytes(job: Job, set_up: SetUp) -> float:
    """For each element."""
    options = {"master_dtype": set_up.master_dtype.dtype, "moment_dtype": set_up.moment_dtype.dtype}
    return bytes_per_element(AdamW().declare(options, torch.bfloat16)) + AVERAGE_BYTES * job.has_average


def batched(sizes: Iterable[int], limit: int) -> Iterator[int]:
    """The sums of runs that each just reach the limit."""
    total = 0
    for size in sizes:
        total += size
        if total >= limit:
            yield total
            total = 0
    yield total


def largest_batch(numels: Iterable[int]) -> int:
    """The most elements that the step shows a stage at once."""
    return max(batched(numels, DEVICE_BATCH_ELEMENTS))


def state_cost(job: Job, set_up: SetUp, numel: int, largest: int, batch: int) -> Cost:
    """For `numel` elements. `largest` are those of one shard, and `batch` those that a stage sees at once."""
    size, is_on_gpu = state_bytes(job, set_up), job.device_type != "cpu"
    state = round(size * numel)
    # An average is made from fp32 weights, and a GPU keeps the old one in case the step is skipped.
    copies = (set_up.master_dtype is not MasterName.fp32) + is_on_gpu if job.has_average else 0
    if not (set_up.offload_state and is_on_gpu):
        update = AVERAGE_BYTES * copies * batch
        return Cost(optimizer=state, update=update, loading=round(size * largest), host_loading=state)
    staging = staging_bytes(state)
    update = round(AVERAGE_BYTES * copies * staging / SLOTS / size)
    # The pinned state is one piece of memory, so a dict's load has made all the new before the old goes.
    return Cost(staging=staging, update=update, host=state, host_loading=2 * state)
