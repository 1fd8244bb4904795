"""State before its first update, because torch's checkpoint code loads only into what it finds."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core.internal import local_tensor, write_count
from gradkit.step.rules.rule import Group, Options
from gradkit.step.state.description import State, rule_entries


class Placeholders:
    """They go again before an update, so asking for a state dict never changes how training goes on."""

    def __init__(self) -> None:
        self._added: list[tuple[dict[str, Any], dict[str, Any], list[int]]] = []  # to a state or a group

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(
        self, groups: Sequence[Group], param_groups: Sequence[Options], state: MutableMapping[Any, State]
    ) -> None:
        """Completes the state of every parameter that may be trained. It needs no other rank."""
        for (rule, shards, stage_entries), options in zip(groups, param_groups, strict=True):
            own = [shard for shard in shards if shard.parameter.requires_grad and not shard.is_elsewhere]
            new = [shard for shard in own if not rule_entries(state.get(shard.parameter, {}))]
            found, found_options = rule.probe(options, [shard for shard in new if shard.parameter.numel()])
            self._insert(options, found_options)
            for shard in own:
                entries = {**state.get(shard.parameter, {}), **found.get(shard, {})}
                declared = {**rule.declare(options, shard.parameter.dtype), **(stage_entries or {})}
                for entry in declared.items():
                    shard.entry_in(entries, *entry)
                if entries:
                    self._insert(state[shard.parameter], entries)

    def remove_unwritten(self, state: MutableMapping[Any, State]) -> None:
        """`dcp.load` fills them in place, and then they are real."""
        added, self._added = self._added, []
        for owner, entries, writes in added:
            if all(owner.get(name) is entries[name] for name in entries) and _writes(entries) == writes:
                for name in entries:
                    del owner[name]
        for parameter in [parameter for parameter, own in state.items() if not own] if added else ():
            del state[parameter]  # or torch would not make state again before it loads

    def _insert(self, owner: dict[str, Any], entries: dict[str, Any]) -> None:
        if new := {name: value for name, value in entries.items() if name not in owner}:
            owner.update(new)
            self._added.append((owner, new, _writes(new)))


def _writes(entries: dict[str, Any]) -> list[int]:
    return [write_count(local_tensor(value)) for value in entries.values() if isinstance(value, Tensor)]
