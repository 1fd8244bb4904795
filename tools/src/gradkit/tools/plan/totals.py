"""A row for each path and wire, over all that a rank holds: dense weights, experts and frozen ones."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from gradkit.tools.choices import ReductionPath, WireName
from gradkit.tools.plan import fsdp
from gradkit.tools.plan.costs import WEIGHT_BYTES, Cost, Setting, cost_of, split
from gradkit.tools.plan.model import Layer

STORED = ("weights", "gradients", "optimizer", "staging", "communicators")
SENT = ("sent_inside_hosts", "sent_between_hosts")


def rows(
    setting: Setting, layers: Sequence[Layer], expert_ranks: int, device_bytes: int | None
) -> Iterator[dict[str, Any]]:
    """Experts have buffers or units of their own, over the ranks that hold the same ones."""
    among_experts = replace(
        setting,
        data_parallel=split(setting.data_parallel, expert_ranks)[1],
        shards=max(1, setting.shards // expert_ranks),
    )
    kinds = []
    for each, are_experts in ((setting, False), (among_experts, True)):
        by_layer = ([p for p in layer if bool(p.experts) == are_experts] for layer in layers)
        if own := list(filter(None, by_layer)):
            kinds.append((each, own))
    frozen = WEIGHT_BYTES * sum(p.numel for layer in layers for p in layer if not p.is_trained)
    trained = [(each, [p.numel for layer in own for p in layer if p.is_trained]) for each, own in kinds]
    for path in ReductionPath:
        for wire in WireName:
            costs = [cost_of(each, numels, path, wire) for each, numels in trained if numels]
            yield _added(costs, frozen, device_bytes)
    for wire in fsdp.WIRES:
        yield _added([fsdp.fsdp_cost(each, own, wire) for each, own in kinds], 0, device_bytes)


def _added(costs: Sequence[Cost], frozen: int, device_bytes: int | None) -> dict[str, Any]:
    row = asdict(costs[0]) | {
        name: sum(getattr(c, name) for c in costs) for name in ("buckets", *STORED, *SENT)
    }
    row["padding"] = max(cost.padding for cost in costs)
    row["weights"] += frozen
    row["total"] = sum(row[name] for name in STORED)
    return row | {"fits": None if device_bytes is None else row["total"] <= device_bytes}
