"""State dicts: torch's, plus the composed optimizer's record of the shard, the rules and the stages."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import CPU, gather_objects, is_dtensor, local_tensor, world_rank, wrapped_like
from gradkit.kernels.internal import FLOATS_AND_COMPLEX
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shard import Shard
from gradkit.step.state.description import MASTER, NARROW, Extent, State
from gradkit.step.state.loading import restored, saved_in_memory
from gradkit.step.torch_private import copied_to

FORMAT = 2
RECORD = "gradkit"

Record = Mapping[str, Any]


def own_record(groups: Sequence[Group], stages: Mapping[str, Any], whole: bool) -> dict[str, Any]:
    shards = [shard for group in groups for shard in group.shards]
    return {
        "format": FORMAT,
        "rank": world_rank(),
        "extents": [None if whole else shard.extent for shard in shards],
        "slices": [[] if whole and is_dtensor(s.parameter) else s.slice_coordinates for s in shards],
        "optimizers": [group.rule.name for group in groups],
        "dtypes": [str(g.rule.arithmetic(s.parameter.dtype)) for g in groups for s in g.shards],
        "stages": stages,
    }


def check_record(record: Record, groups: Sequence[Group]) -> None:
    if record["format"] > FORMAT:
        raise ArgumentError(
            f"This state has format {record['format']}, and this gradkit reads up to {FORMAT}. Upgrade it."
        )
    theirs = [
        {"FusedAdamW": "AdamW"}.get(name, name) for name in record["optimizers"]
    ]  # as format 1 named it
    if theirs != (ours := [group.rule.name for group in groups]):
        raise ArgumentError(f"The saved groups use {theirs}, and these {ours}. Build the same groups.")


def load_state_dict(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    groups: Sequence[Group],
    record: Record | None,
) -> None:
    """torch's, hooks included, without its cast to the weights' dtype. An error changes nothing."""
    state: dict[Tensor, State] = {}

    def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        theirs, ours = (
            [len(each["params"]) for each in saved["param_groups"]],
            [len(g.shards) for g in groups],
        )
        if theirs != ours:
            raise ArgumentError(
                f"The saved groups have {theirs} parameters and these {ours}. Build the same groups."
            )
        merged = [
            {**old, **new} for old, new in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        ]
        members = (
            (group, options, shard, key)
            for group, options in zip(groups, merged, strict=True)
            for shard, key in zip(group.shards, options["params"], strict=True)
        )
        for number, (group, options, shard, key) in enumerate(members):
            values = saved["state"].get(key, {})
            is_cut = record is not None and _is_own_shard(shard, record, number)
            group.rule.check_saved(shard, options, values)
            source = saved_in_memory(shard, values, _arithmetic(record, number, values), is_cut)
            if own := restored(group, shard, options, source):
                state[shard.parameter] = own
        return {"state": {}, "param_groups": merged}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state.update(state), prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)


def _arithmetic(record: Record | None, number: int, values: State) -> frozenset[torch.dtype]:
    """The dtypes that the saving optimizer may have computed in. State in any other was its own choice."""
    if record is not None and "dtypes" in record:
        return frozenset(dtype for dtype in FLOATS_AND_COMPLEX if str(dtype) == record["dtypes"][number])
    return FLOATS_AND_COMPLEX if record is None and MASTER not in values else FLOATS_AND_COMPLEX - NARROW


def _is_own_shard(shard: Shard, record: Record, number: int) -> bool:
    """True for this rank's shard, and False for the whole. Anything else is refused."""
    extent, coordinates = record["extents"][number], list(record["slices"][number])
    if extent is None and is_dtensor(shard.parameter) and not coordinates:
        return False
    if (extent is not None and list(extent) != shard.extent) or coordinates != shard.slice_coordinates:
        raise ArgumentError(
            f"This state holds rank {record['rank']}'s shard of {shard.name}, and rank {world_rank()} "
            "updates another one. Load each rank's own, or save with "
            "consolidate_state_dict() or save_checkpoint()."
        )
    return extent is not None


@torch.no_grad()
def consolidated_state(
    groups: Sequence[Group], param_groups: Sequence[Options], state: Mapping[Any, State], to: int | None
) -> dict[int, State] | None:
    """The state with the buffers' shards joined, on the CPU, keyed as torch's state dict is."""
    keeps, whole = to is None or to == world_rank(), {}
    members = (
        (g, options, shard) for g, options in zip(groups, param_groups, strict=True) for shard in g.shards
    )
    for number, (group, options, shard) in enumerate(members):
        live = state.get(shard.parameter, {})
        own = {name: _on_cpu(value, gather=shard.team is None) for name, value in live.items()}
        if shard.team is not None:
            entries = group.describe(shard, options, live, shard.shaped_alike(live))
            own = _joined(
                shard, gather_objects(shard.team, (shard.start, own, {n: entries[n].extent for n in own}))
            )
        if own and keeps:
            whole[number] = own
    return whole if keeps else None


def _joined(shard: Shard, gathered: list[tuple[int | None, State, dict[str, Extent]]]) -> State:
    held = [each for each in gathered if each[1]]
    start, joined, extents = held[0] if held else (None, {}, {})
    for name in dict.fromkeys(name for _, state, _ in held for name in state):
        if start is not None and {theirs.get(name) for *_, theirs in held} not in (
            {Extent.ELEMENT},
            {Extent.TENSOR},
        ):
            raise ArgumentError(
                f"Each rank's {name} of {shard.name} belongs to its own shard, so they cannot be joined. "
                "Save each rank's state_dict(), or build the buffers with split='tensors'."
            )
        if extents[name] is Extent.ELEMENT:
            local = (
                joined[name]
                if start is None
                else shard.whole_from(torch.cat([state[name] for _, state, _ in held]))
            )
            on_device = local.to(shard.weight.device) if is_dtensor(shard.parameter) else local
            joined[name] = _on_cpu(wrapped_like(shard.parameter, on_device), gather=True)
    return joined


def _on_cpu(value: Any, gather: bool) -> Any:
    if is_dtensor(value):
        value = value.full_tensor() if gather else local_tensor(value)
    return copied_to(value, CPU)
