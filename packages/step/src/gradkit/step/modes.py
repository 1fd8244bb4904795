"""`train()` and `eval()`, which move the weights of schedule-free optimizers."""

from collections.abc import MutableMapping, Sequence
from typing import Any

from gradkit.step.rules.foreign.rule import parts_by_instance
from gradkit.step.rules.rule import Group, Options
from gradkit.step.state.description import State
from gradkit.step.weights import changing_weights


def switch_mode(
    mode: str, groups: Sequence[Group], param_groups: Sequence[Options], state: MutableMapping[Any, State]
) -> None:
    with changing_weights([shard for group in groups if group.rule.has_modes for shard in group.shards]):
        for instance, parts in parts_by_instance(groups, param_groups).items():
            if instance.has_modes:
                with instance.running(parts, state):
                    getattr(instance.optimizer, mode)()
