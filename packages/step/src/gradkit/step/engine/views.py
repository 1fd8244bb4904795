"""What a stage sees of one shard, and taking back its writes when the step is skipped."""

from collections import UserDict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import Gradient, attach_layout, local_tensor, write_count
from gradkit.step.engine.plan import Plan
from gradkit.step.rules.rule import Options
from gradkit.step.shards.description import CODES, SCALES, Entry, State, coded_moments, rule_entries, wide
from gradkit.step.shards.host_tensor import fetched, store
from gradkit.step.shards.int8_moments import decoded
from gradkit.step.shards.shard import Shard, precise_weight

Declared = Mapping[str, tuple[str, Entry]]  # by a stage's own name for an entry: its key, and its description

_WHERE_TO_WRITE = "Weights are changed through shard.weight, and only in after_update(shards)."


class StageAccess:
    """The tensors that stages get, before the update or after that of one batch, and undoing their writes."""

    def __init__(self, *, can_undo: bool, after_update: bool = False, factor: float | Tensor = 1.0) -> None:
        self.after_update, self.factor, self._can_undo = after_update, factor, can_undo
        self.weights: dict[Shard, Tensor] = {}  # the new ones, which may be written
        self.old_weights: dict[Shard, Tensor] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._shown: list[tuple[str, Tensor, int]] = []
        self._fetched: dict[int, tuple[Tensor, Tensor]] = {}  # offloaded state, and its copy on the device

    def on_device(self, state: Tensor, device: torch.device) -> Tensor:
        """Offloaded state that a stage may write. It stays on the device until `put_back`."""
        if id(state) not in self._fetched:
            self._fetched[id(state)] = state, fetched(state, device)
        return self._fetched[id(state)][1]

    def put_back(self) -> None:
        for state, copy in self._fetched.values():
            store(state, copy)

    def to_write(self, tensor: Tensor) -> Tensor:
        if self._can_undo and id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.clone()
        return tensor

    def to_read(self, what: str, copy: Tensor) -> Tensor:
        """A copy that is only to be read. A write to it would be lost, or mislead the next stage."""
        if not copy.is_inference():
            self._shown.append((what, copy, write_count(copy)))
        return copy

    def end_stage(self) -> None:
        shown, self._shown = self._shown, []
        for what, copy, writes in shown:
            if write_count(copy) != writes:
                raise StateError(f"A stage wrote to {what}. {_WHERE_TO_WRITE}")

    def undo_if(self, condition: Tensor | None) -> None:
        if condition is not None:
            for tensor, before in self._copies.values():
                torch.where(condition.to(tensor.device), before, tensor, out=tensor)


class _StageState(UserDict[str, Tensor]):
    """However an entry is assigned, the values are copied into it."""

    def __init__(self, entries: dict[str, Tensor]) -> None:
        self.data = entries

    def __setitem__(self, name: str, values: Tensor) -> None:
        self[name].copy_(values)

    def __missing__(self, name: str) -> Tensor:
        raise StateError(
            f"The stage has no state {name!r}. Declare it: element_state = {{{name!r}: torch.float32}}."
        )


class ShardView:
    """This rank's share of one parameter, as a stage sees it. Use it only until the stage returns.

    Its tensors are plain ones of one shape: that of the local weight, or a flat run of its memory.

    Attributes:
        parameter: The model's own.
        name: Its name in the module or the optimizer, or else its position.
        start: Where in the local weight's memory the flat run starts. None if the shard is all of it.
        layout: Its `cuts` say which ranks hold other elements: each has a process `group`, and the `dim`
            that it divides, or None.
        options: Those of its parameter group, such as `options["lr"]`.
    """

    def __init__(
        self,
        shard: Shard,
        gradient: Gradient,
        options: Options,
        state: State,
        declared: Declared,
        access: StageAccess,
    ) -> None:
        self.parameter, self.name, self.start = shard.parameter, shard.name, shard.start
        self.layout, self.options = gradient.layout, MappingProxyType(options)
        self._shard, self._local, self._state = shard, gradient.local, state
        self._declared, self._access = declared, access

    @property
    def grad(self) -> Any:
        """The gradient as scaled when it was listed, or None. It carries its layout."""
        return self._grad

    @grad.setter
    def grad(self, values: Tensor) -> None:
        self._grad.copy_(values)

    @property
    def weight(self) -> Tensor:
        """The weights in fp32 or wider. Only in `after_update` are they the new ones, and writable."""
        shard, access = self._shard, self._access
        if shard not in access.weights:
            weight = self._precise().to(wide(self.parameter.dtype), copy=not access.after_update)
            if not access.after_update:
                return access.to_read(
                    f"the weight of {self.name} before the update", self._carrying_layout(weight)
                )
            access.weights[shard] = access.to_write(self._carrying_layout(weight))
        return access.weights[shard]

    @weight.setter
    def weight(self, values: Tensor) -> None:
        if not self._access.after_update:
            raise StateError(_WHERE_TO_WRITE)
        self.weight.copy_(values)

    @property
    def new_weight(self) -> Tensor:
        """In `after_update`, `weight` for a stage that only reads it. That saves writing it back."""
        if not self._access.after_update:
            raise StateError("new_weight is for after_update(shards). Before the update, read shard.weight.")
        weight = self._access.weights.get(self._shard)
        weight = self._precise().to(wide(self.parameter.dtype)) if weight is None else weight
        return self._access.to_read(f"the new_weight of {self.name}", self._carrying_layout(weight))

    @property
    def old_weight(self) -> Tensor:
        """In `after_update`, the weights before it, to read, if the stage has `needs_old_weights = True`."""
        if self._shard not in self._access.old_weights:
            raise StateError(
                "old_weight is for after_update(shards) of a stage with needs_old_weights = True."
            )
        old = self._carrying_layout(self._access.old_weights[self._shard])
        return self._access.to_read(f"the old_weight of {self.name}", old)

    @property
    def state(self) -> MutableMapping[str, Tensor]:
        """The entries that the stage declares in `element_state`. They start at zero, and are writable."""
        state = {} if self._shard.is_elsewhere else self._state
        entries = {name: self._shard.entry_in(state, *entry) for name, entry in self._declared.items()}
        if self._shard.offloads:
            device = self._shard.weight.device
            entries = {name: self._access.on_device(values, device) for name, values in entries.items()}
        return _StageState({name: self._access.to_write(values) for name, values in entries.items()})

    @property
    def rule_state(self) -> Mapping[str, Any]:
        """The optimizer's state, such as `rule_state["exp_avg"]`, to read. An update creates it.

        8-bit moments are shown as fp32 copies.
        """
        entries = rule_entries(self._state).items()
        local = {k: local_tensor(v) if isinstance(v, Tensor) else v for k, v in entries}
        if self._shard.offloads:
            device = self._shard.weight.device
            local = {k: fetched(v, device) if isinstance(v, Tensor) else v for k, v in local.items()}
        for name in coded_moments(list(local)):
            local[name] = decoded(local.pop(name + CODES), local.pop(name + SCALES))
        return MappingProxyType(local)

    def _precise(self) -> Tensor:
        return precise_weight(self._shard, self._state)

    @cached_property
    def _grad(self) -> Any:
        local, factor = self._local, self._access.factor
        if local is not None and (isinstance(factor, Tensor) or factor != 1):
            local = local.to(wide(local.dtype)) * factor  # the rule applied it in passing
        return None if local is None else self._carrying_layout(local)

    def _carrying_layout(self, local: Tensor) -> Tensor:
        view = local if local.is_sparse else local.detach()
        attach_layout(view, self.layout)
        return view


class Viewer(NamedTuple):
    """Makes the views of a plan's shards."""

    plan: Plan
    param_groups: Sequence[Options]
    state: MutableMapping[Any, State]

    def options_of(self, index: int) -> Options:
        return self.param_groups[self.plan.group_numbers[index]]

    def views(
        self, indices: Iterable[int], gradients: Sequence[Gradient], declared: Declared, access: StageAccess
    ) -> list[ShardView]:
        views = []
        for index in indices:
            shard, options = self.plan.shards[index], self.options_of(index)
            views.append(
                ShardView(shard, gradients[index], options, self.state[shard.parameter], declared, access)
            )
        return views
