"""The composed optimizer's state dict: torch's, plus a record of the shard, the classes and the stages."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import gather_objects, is_dtensor, local_tensor, world_rank, wrapped_like
from gradkit.step.fused_adamw import check_adamw_state
from gradkit.step.loading import load_uncast, restored_state
from gradkit.step.part import Part, State
from gradkit.step.stages.sequence import StageSequence
from gradkit.step.updaters import Updater

FORMAT = 1

_SAME_RULE = {"FusedAdamW": "AdamW"}


def own_record(
    groups: Sequence[Sequence[Part]], updaters: Sequence[Updater], stages: StageSequence, whole: bool
) -> dict[str, Any]:
    parts = [part for group in groups for part in group]
    return {
        "format": FORMAT,
        "rank": world_rank(),
        "extents": [None if whole else part.extent for part in parts],
        "slices": [[] if whole and is_dtensor(part.parameter) else part.slice_coordinates for part in parts],
        "optimizers": [updater.name for updater in updaters],
        "stages": stages.state_dict(),
    }


def load_state(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    groups: Sequence[Sequence[Part]],
    updaters: Sequence[Updater],
    stages: StageSequence,
) -> None:
    record = state_dict.get("gradkit")
    if record is not None:
        check_record(record, updaters)
    updater_of = {part: updater for updater, group in zip(updaters, groups, strict=True) for part in group}
    number_of = {part: number for number, part in enumerate(updater_of)}

    def restore(part: Part, group: dict[str, Any], saved: State, _: int) -> State:
        is_cut = record is not None and _is_own_shard(part, record, number_of[part])
        if updater_of[part].fused:
            check_adamw_state(part, group, saved)
        on_device = updater_of[part].fused or bool(group.get("capturable") or group.get("fused"))
        return restored_state(part, saved, steps_on_device=on_device, is_cut=is_cut)

    stages_before = copy.deepcopy(stages.state_dict())
    try:
        if record is not None:
            stages.load_state_dict(record["stages"])
        load_uncast(optimizer, state_dict, groups, restore)
    except Exception:
        stages.load_state_dict(stages_before)
        raise
    for updater in updaters:
        updater.forget()


def check_record(record: Mapping[str, Any], updaters: Sequence[Updater]) -> None:
    if record["format"] > FORMAT:
        raise ArgumentError(
            f"This state has format {record['format']}, and this gradkit reads up to {FORMAT}. Upgrade it."
        )
    ours = [updater.name for updater in updaters]
    if [_SAME_RULE.get(n, n) for n in record["optimizers"]] != [_SAME_RULE.get(n, n) for n in ours]:
        raise ArgumentError(
            f"The saved groups use {record['optimizers']}, and these {ours}. Build the same groups."
        )


def _is_own_shard(part: Part, record: Mapping[str, Any], number: int) -> bool:
    """True for this rank's shard, and False for the whole. Anything else is refused."""
    extent = record["extents"][number]
    if extent is None and is_dtensor(part.parameter) and not record["slices"][number]:
        return False
    if (extent is not None and list(extent) != part.extent) or list(
        record["slices"][number]
    ) != part.slice_coordinates:
        raise ArgumentError(
            f"This state holds rank {record['rank']}'s shard of {part.name}, and rank {world_rank()} "
            "updates another one. Load each rank's own, or save with "
            "consolidate_state_dict() or save_checkpoint()."
        )
    return extent is not None


@torch.no_grad()
def consolidated_state(
    groups: Sequence[Sequence[Part]], state: Mapping[Any, State], to: int | None
) -> dict[int, State] | None:
    """The state with the buffers' shards joined, on the CPU, keyed as torch's state dict is."""
    keeps = to is None or to == world_rank()
    whole = {}
    for number, part in enumerate(part for group in groups for part in group):
        own = {
            key: _on_cpu(value, gather=not part.sharded)
            for key, value in state.get(part.parameter, {}).items()
        }
        if part.sharded and part.store:
            own = _joined(part, gather_objects(part.store.settings.shard_team, (part.start, own)))
            own = {key: _across_slices(part, value) for key, value in own.items()}
        if own and keeps:
            whole[number] = own
    return whole if keeps else None


def _across_slices(part: Part, value: Any) -> Any:
    local = local_tensor(part.parameter)
    if not (
        is_dtensor(part.parameter)
        and isinstance(value, Tensor)
        and value.dim()
        and value.shape == local.shape
    ):
        return value
    return _on_cpu(wrapped_like(part.parameter, value.to(local.device)), gather=True)


def _on_cpu(value: Any, gather: bool) -> Any:
    value = value.full_tensor() if gather and is_dtensor(value) else value
    return (
        local_tensor(value).detach().to("cpu", copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
    )


def _joined(part: Part, shards: list[tuple[int | None, State]]) -> State:
    held = [(start, state) for start, state in shards if state]
    if not held or held[0][0] is None:
        return held[0][1] if held else {}
    return {
        key: part.whole_from(torch.cat([state[key] for _, state in held]))
        if isinstance(value, Tensor) and value.dim()
        else value
        for key, value in held[0][1].items()
    }
