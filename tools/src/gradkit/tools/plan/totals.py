"""A set-up's cost over all that a rank holds: dense weights, experts and frozen ones."""

from collections.abc import Iterator
from dataclasses import replace

from gradkit.tools.choices import ReductionPath, WireName
from gradkit.tools.plan import fsdp
from gradkit.tools.plan.buffers import Buffers
from gradkit.tools.plan.cost import Cost
from gradkit.tools.plan.job import FSDP2, WEIGHT_BYTES, Job, SetUp


def on_every_path(set_up: SetUp) -> Iterator[SetUp]:
    """And on every wire."""
    for path in ReductionPath:
        yield from (set_up._replace(path=path.value, wire=wire) for wire in WireName)
    yield from (set_up._replace(path=FSDP2, wire=wire, compact_sums=False) for wire in fsdp.WIRES)


def cost_of(job: Job, set_up: SetUp) -> Cost:
    if set_up.path == FSDP2:
        return sum((fsdp.fsdp_cost(part, set_up) for part in _parts(job)), Cost())
    frozen = WEIGHT_BYTES * sum(p.numel for p in job.parameters if not p.is_trained)
    costs = (Buffers(part, set_up).cost() for part in _parts(job) if part.trained)
    return sum(costs, Cost(weights=frozen, set_up=frozen))


def _parts(job: Job) -> Iterator[Job]:
    """Experts have buffers or units of their own, over the ranks that hold the same ones."""
    among_experts = replace(
        job,
        data_parallel=job.data_parallel.split(job.expert_ranks)[1],
        shards=max(1, job.shards // job.expert_ranks),
    )
    for part, are_experts in ((job, False), (among_experts, True)):
        by_layer = ([p for p in layer if bool(p.experts) == are_experts] for layer in job.layers)
        if layers := list(filter(None, by_layer)):
            yield replace(part, layers=layers)
