"""`train()` and `eval()`, which move the weights of schedule-free optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradkit.step.rules.rule import Group, Options
from gradkit.step.state.description import State
from gradkit.step.weights import changing_weights


def switch_mode(
    mode: str, groups: Sequence[Group], param_groups: Sequence[Options], state: Mapping[Any, State]
) -> None:
    moving = [pair for pair in zip(groups, param_groups, strict=True) if pair[0].rule.has_modes]
    with changing_weights([shard for group, _ in moving for shard in group.shards]):
        for (rule, members, _), options in moving:
            rule.switch_mode(mode, options, {s: own for s in members if (own := state.get(s.parameter))})
