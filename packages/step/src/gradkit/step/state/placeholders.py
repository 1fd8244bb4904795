"""State before its first update, because torch's checkpoint code loads only into what it finds.

That code fills tensors in place, and with `allow_partial_load` says nothing of those that it leaves. So their
writes are counted from when they were handed out.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradkit.core import CheckpointError
from gradkit.core.internal import CPU, local_tensor, write_count
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards.description import CODES, SCALES, State, rule_entries
from gradkit.step.shards.shard import is_plain, real_view
from gradkit.step.state.shard_tensor import unwrapped

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Placeholders:
    """They go again before an update, so asking for a state dict never changes how training goes on."""

    def __init__(self) -> None:
        self._in_state: list[tuple[str, State, State]] = []  # a parameter's name, its state, what was added
        self._in_groups: list[tuple[Options, Options]] = []  # a group, and what was added
        self._blank = _Writes(compares_values=True)  # of placeholders
        self._real: _Writes | None = None  # of other state, until an update, whose writes are not counted

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(
        self, groups: Sequence[Group], param_groups: Sequence[Options], state: MutableMapping[Any, State]
    ) -> None:
        """Completes the state of every parameter that may be trained. It needs no other rank."""
        for group, options in zip(groups, param_groups, strict=True):
            own = [s for s in group.shards if s.parameter.requires_grad and not s.is_elsewhere]
            new = [shard for shard in own if not rule_entries(state.get(shard.parameter, {}))]
            found, found_options = group.rule.probe(options, [s for s in new if s.parameter.numel()])
            if added := self._insert(options, found_options):
                self._in_groups.append((options, added))
            for shard in own:
                entries = {**state.get(shard.parameter, {}), **found.get(shard, {})}
                for name, entry in group.describe(shard, options, {}, ()).items():  # all that is declared
                    shard.entry_in(entries, name, entry)
                if entries and (added := self._insert(state[shard.parameter], entries)):
                    self._in_state.append((shard.name, state[shard.parameter], added))

    def hand_out(
        self, saved: dict[str, Any], param_groups: Sequence[Options], state: Mapping[Any, State], on_cpu: bool
    ) -> None:
        """Follows the tensors of a state dict, of which some are copies. `on_cpu` makes torch's too."""
        self._real = self._real or _Writes(compares_values=False)
        for group, options in zip(saved["param_groups"], param_groups, strict=True):
            for number, parameter in zip(group["params"], options["params"], strict=True):
                if not (shown := saved["state"].get(number)):
                    continue
                if on_cpu:
                    shown = {name: v.to(CPU) if isinstance(v, Tensor) else v for name, v in shown.items()}
                    saved["state"][number] = shown
                for name, value in shown.items():
                    is_blank = self._blank.is_unwritten(state.get(parameter, {}).get(name))
                    (self._blank if is_blank else self._real).watch(value)

    def filled(self, name: str, values: State) -> State:
        """One parameter's entries without those that a load has left. It refuses half of a rule's state."""
        unfilled = {key for key, value in values.items() if self._blank.is_unwritten(value)}
        step = values.get("step")
        if self._real is not None and self._real.is_written(step) and _has_begun(step):
            # The load has filled state that was in use, so what it left belongs to an older run.
            unfilled |= {key for key, value in values.items() if self._real.is_unwritten(value)}
        if not unfilled:
            return values
        kept = {key: value for key, value in values.items() if key not in unfilled}
        own = rule_entries(values)
        missing = [key for key in own if key in unfilled and not _has_other_form(key, kept)]
        if not missing:
            return kept
        has_values = any(_values_of(own[key]) is not None for key in own.keys() - unfilled)
        is_half_loaded = _has_begun(step) if "step" in kept else has_values
        if is_half_loaded:
            raise CheckpointError(
                f"The load filled some of the optimizer state of {name}, and not {', '.join(missing)}. Build "
                "the optimizer as it was saved, with the same moment_dtype, and load again. "
                "load_state_dict(optimizer.state_dict()) converts it afterwards."
            )
        return {key: value for key, value in kept.items() if key not in own}

    def before_update(self, state: MutableMapping[Any, State]) -> None:
        """Those that `dcp.load` has filled in place are real. The others go."""
        self._real = None
        if not (self._in_state or self._in_groups):
            return
        kept = [self.filled(name, own) for name, own, _ in self._in_state]
        for (_, own, added), real in zip(self._in_state, kept, strict=True):
            is_untouched = self._are_untouched(own, added)
            for name in [name for name in own if name not in real or (is_untouched and name in added)]:
                del own[name]
        for options, added in self._in_groups:
            if self._are_untouched(options, added):
                for name in added:
                    del options[name]
        self._in_state, self._in_groups = [], []
        for parameter in [parameter for parameter, own in state.items() if not own]:
            del state[parameter]  # or torch would not make state again before it loads

    def _insert(self, owner: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
        """Returns those that were new."""
        added = {name: value for name, value in entries.items() if name not in owner}
        owner.update(added)
        for value in added.values():
            self._blank.watch(value)
        return added

    def _are_untouched(self, owner: dict[str, Any], added: dict[str, Any]) -> bool:
        are_there = all(owner.get(name) is value for name, value in added.items())
        return are_there and not any(map(self._blank.is_written, added.values()))


class _Writes:
    """A tensor is known by its memory, since torch's code passes on views.

    Writes through `.data`, NumPy or a collective are not counted. `compares_values` finds those too.
    """

    def __init__(self, compares_values: bool) -> None:
        self._compares_values, self._first = compares_values, WeakIdKeyDictionary()

    def watch(self, value: object) -> None:
        if (values := _values_of(value)) is not None and values.untyped_storage() not in self._first:
            self._first[values.untyped_storage()] = self._mark_of(values)

    def is_written(self, value: object) -> bool:
        return self._has_changed(value) is True

    def is_unwritten(self, value: object) -> bool:
        return self._has_changed(value) is False

    def _has_changed(self, value: object) -> bool | None:
        values = _values_of(value)
        first = None if values is None else self._first.get(values.untyped_storage())
        if values is None or first is None:
            return None
        return bool(write_count(values) != first[0] or self._mark_of(values) != first)

    def _mark_of(self, values: Tensor) -> tuple[int, ...]:
        if not self._compares_values:
            return (write_count(values),)
        real = real_view(values.detach())
        words = real.view(_INTEGERS[real.itemsize])
        return write_count(values), *map(int, (words.sum(dtype=words.dtype), words.amax()))


def _values_of(value: Any) -> Tensor | None:
    """None where there is nothing to fill, or writes are not counted."""
    if not is_plain(unwrapped(value)):
        return None
    local = local_tensor(unwrapped(value))
    return local if local.numel() and not (local.is_inference() or local.is_meta) else None


def _has_begun(step: Any) -> bool:
    return bool(torch.as_tensor(step).any())


def _has_other_form(key: Any, entries: State) -> bool:
    """torch's broadcast adds a moment, as it was saved, beside the one that it finds."""
    moment = str(key).removesuffix(CODES).removesuffix(SCALES)
    return moment + CODES in entries if moment == key else moment in entries
