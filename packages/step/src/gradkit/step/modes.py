"""`train()` and `eval()`, which move the weights of schedule-free optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gradkit.core.internal import Team, local_tensor
from gradkit.step.plan import buffers_among
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shard import Shard
from gradkit.step.state.consolidation import gather_on_cpu
from gradkit.step.state.description import State


@torch.inference_mode(False)
@torch.no_grad()
def switch_mode(
    mode: str, groups: Sequence[Group], param_groups: Sequence[Options], state: Mapping[Any, State]
) -> None:
    """Each rank moves its shards, and then gets the others'."""
    moving = [pair for pair in zip(groups, param_groups, strict=True) if pair[0].rule.has_modes]
    shards = [shard for group, _ in moving for shard in group.shards]
    for buffers in (found := buffers_among(shards)):
        buffers.weights.adopt()
    try:
        for (rule, members, _), options in moving:
            rule.switch_mode(mode, options, {s: own for s in members if (own := state.get(s.parameter))})
    finally:
        for buffers in found:
            for bucket in range(len(buffers.weights.row_lengths)):
                buffers.weights.gather(bucket)
            buffers.weights.wait()
        for shard in shards:
            if shard.team is not None and shard.buffers is None:  # as when a framework evaluates at the end
                _gather_without_buffers(shard, shard.team)
        increment_version([shard.parameter for shard in shards])


def _gather_without_buffers(shard: Shard, team: Team) -> None:
    held = [each for each in gather_on_cpu(team, shard.weight.detach(), None) if each.numel()]
    if held:
        whole = held[0] if len(held) == 1 else shard.whole_from(torch.cat(held))
        local_tensor(shard.parameter).copy_(whole)
