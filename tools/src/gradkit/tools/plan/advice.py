"""Choosing the few set-ups that fit a device and are worth reading about."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from gradkit.tools.choices import MasterName, MomentName, WireName
from gradkit.tools.plan.cost import Cost
from gradkit.tools.plan.job import FSDP2, Job, SetUp
from gradkit.tools.plan.totals import cost_of

MOST_SHOWN = 4
# Masters and moments, from the widest. Training without a master is only for those who ask.
FORMATS = [
    (MasterName.fp32, MomentName.fp32),
    (MasterName.int16, MomentName.fp32),
    (MasterName.int16, MomentName.bf16),
    (MasterName.int8, MomentName.int8),
]


class Limits(NamedTuple):
    """In bytes."""

    device: int
    activations: int  # to be left free on it
    host: int | None  # of a node

    def device_holds(self, cost: Cost) -> bool:
        return cost.needs(self.activations) <= self.device


class Choice(NamedTuple):
    set_up: SetUp
    cost: Cost


def choices(job: Job, fixed: Mapping[str, Any]) -> list[Choice]:
    """All that have the `fixed` options, the least costly first."""
    found = [Choice(each, cost_of(job, each)) for each in dict.fromkeys(_set_ups(job, fixed))]
    return sorted(found, key=_dearest_first)


def _dearest_first(choice: Choice) -> tuple[int, ...]:
    set_up, cost = choice
    traffic = cost.sent_between_hosts, cost.sent_inside_hosts
    return set_up.offload_state, list(MomentName).index(set_up.moment_dtype), *traffic, set_up.compact_sums


def fitting(job: Job, among: list[Choice], limits: Limits) -> list[Choice]:
    return [
        choice
        for choice in among
        if limits.device_holds(choice.cost)
        and (limits.host is None or choice.cost.host * job.ranks_per_host <= limits.host)
    ]


def few_of(fits: list[Choice], device: int) -> list[Choice]:
    """Each must gain clearly on all cheaper ones: a tenth of the device, or a third of their host memory."""
    shown: list[Choice] = []
    for choice in fits:
        if len(shown) < MOST_SHOWN and all(_gains_on(each.cost, choice.cost, device) for each in shown):
            shown.append(choice)
    return shown


def _gains_on(cheaper: Cost, cost: Cost, device: int) -> bool:
    return cost.total <= cheaper.total - device / 10 or cost.host < cheaper.host * 2 / 3


def _set_ups(job: Job, fixed: Mapping[str, Any]) -> Iterator[SetUp]:
    """A narrow wire is for speed, so all keep the default. HSDP stores and sends more than ZeRO-1."""
    paths = ["replicate", "zero1", "zero2", FSDP2] if job.data_parallel.ranks > 1 else ["replicate"]
    offloads = [False, True] if job.device_type != "cpu" else [False]
    for path, formats, compact, offload in product(paths, FORMATS, [False, True], offloads):
        set_up = SetUp(path, WireName.full, *formats, compact, offload)._replace(**fixed)
        if not (path == FSDP2 and set_up.compact_sums):
            yield set_up
