"""Showing the stages that have `after_update` each batch, between its update and its gather."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from gradkit.core.internal import (
    Gradient,
    is_dtensor,
    streams_of,
)
from gradkit.kernels.internal import Compact
from gradkit.step.engine.plan import DEVICE_BATCH_ELEMENTS
from gradkit.step.engine.views import Declared, ShardView, StageAccess, Viewer
from gradkit.step.rules.rule import FactorAndSkip, Work
from gradkit.step.shards.description import Description, State, wide
from gradkit.step.shards.shard import Shard, precise_weight, write_back

_Views = Callable[[Declared, StageAccess], list[ShardView]]


class AfterUpdate(NamedTuple):
    """A stage's hook, and what it has asked for."""

    hook: Callable[[list[ShardView]], object]
    declared: Declared
    needs_old_weights: bool
    sees_unused: bool
    is_elementwise: bool


class AfterUpdates:
    """The hooks of one step."""

    def __init__(
        self,
        hooks: Sequence[AfterUpdate],
        viewer: Viewer,
        gradients: Sequence[Gradient],
        pending: FactorAndSkip,
    ) -> None:
        self._hooks, self._viewer, self._gradients, self._pending = hooks, viewer, gradients, pending
        self.takes_pieces = all(hook.is_elementwise for hook in hooks)
        self._failures: list[Exception] = []

    @contextmanager
    def __call__(self, batch: list[int]) -> Iterator[None]:
        """Surrounds the update of the shards at these indices."""
        shards, state, gradients = self._viewer.plan.shards, self._viewer.state, self._gradients
        seen = [[index for index in batch if self._is_seen(index, hook)] for hook in self._hooks]
        for hook, own in zip(self._hooks, seen, strict=True):
            for key, entry in hook.declared.values():
                if entry.starts_as_weight:
                    for index in own:
                        shards[index].entry_in(state[shards[index].parameter], key, entry)
        indices = sorted(set[int]().union(*seen))
        old_weights = self._old_weights((shards[index] for index in indices), state)
        if not self._viewer.plan.on_device:  # torch's optimizers may overwrite one, as SGD does for Nesterov
            gradients = list(gradients)
            for index in indices:
                local = gradients[index].local
                if local is not None and not isinstance(local, Compact):  # of which they get a copy
                    gradients[index] = gradients[index]._replace(local=local.clone())
        yield
        if self._failures:
            raise self._failures.pop()
        for chunk in _in_chunks(indices, shards):
            chosen = ([index for index in own if index in chunk] for own in seen)
            views = [partial(self._viewer.views, own, gradients) for own in chosen]
            self._call(views, old_weights, state)

    def entries_seen(self, shard: Shard) -> Description | None:
        index = self._indices[id(shard.parameter)]
        hooks = [hook for hook in self._hooks if self._is_seen(index, hook)]
        return dict(entry for hook in hooks for entry in hook.declared.values()) if hooks else None

    @contextmanager
    def around(self, work: Work) -> Iterator[None]:
        """Surrounds the update of a load of offloaded state."""
        state = {shard.parameter: own for shard, own in zip(work.shards, work.states, strict=True)}
        for shard in work.shards:  # only one on the CPU can still lack an entry
            for key, entry in (self.entries_seen(shard) or {}).items():
                shard.entry_in(state[shard.parameter], key, entry)
        old_weights = self._old_weights(work.shards, state)
        yield

        def views(hook: AfterUpdate, declared: Declared, access: StageAccess) -> list[ShardView]:
            found = []
            for shard, _, grad, own in zip(*work, strict=True):
                if self._is_seen(index := self._indices[id(shard.parameter)], hook):
                    gradient = self._gradients[index]._replace(local=grad)
                    options = self._viewer.options_of(index)
                    found.append(ShardView(shard, gradient, options, own, declared, access))
            return found

        try:
            if not self._failures:
                self._call([partial(views, hook) for hook in self._hooks], old_weights, state)
        except Exception as error:  # it waits for the batch's end, or a weight would stay half updated
            self._failures.append(error)

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {id(parameter): index for index, parameter in enumerate(self._viewer.plan.parameters)}

    def _is_seen(self, index: int, hook: AfterUpdate) -> bool:
        if self._gradients[index].local is not None:
            return True
        parameter = self._viewer.plan.parameters[index]  # one that was always frozen gets no state
        return hook.sees_unused and (parameter.requires_grad or bool(self._viewer.state.get(parameter)))

    def _old_weights(self, shards: Iterable[Shard], state: Mapping[Any, State]) -> dict[Shard, Tensor]:
        old_weights = {}
        if any(hook.needs_old_weights for hook in self._hooks):
            for shard in shards:
                old = precise_weight(shard, state[shard.parameter])
                old_weights[shard] = old.to(wide(old.dtype), copy=True)
        return old_weights

    def _call(
        self, views: Sequence[_Views], old_weights: dict[Shard, Tensor], state: Mapping[Any, State]
    ) -> None:
        """Each hook once, on its views."""
        factor, skip = self._pending.factor, self._pending.skip
        access = StageAccess(can_undo=_may_be_set(skip), after_update=True, factor=factor)
        access.old_weights = old_weights
        try:
            for hook, views_of in zip(self._hooks, views, strict=True):
                hook.hook(views_of(hook.declared, access))
                access.end_stage()
        finally:
            access.undo_if(skip)
            access.put_back()
            write_back(access.weights, state)


def _may_be_set(flag: Tensor | None) -> bool:
    """A CPU can look without waiting, which saves copying all that a stage may write."""
    if type(flag) is Tensor and flag.is_cpu and streams_of(flag.device) is None:
        return bool(flag.tolist())
    return flag is not None


def _in_chunks(indices: list[int], shards: Sequence[Shard]) -> Iterator[set[int]]:
    """Without ZeRO a batch is the whole model. Ranks with slices of the same tensors cut it alike."""
    chunk, elements = set[int](), 0
    for index in indices:
        if elements >= DEVICE_BATCH_ELEMENTS:
            yield chunk
            chunk, elements = set(), 0
        chunk.add(index)
        shard = shards[index]
        is_alike = shard.team is None and (is_dtensor(shard.parameter) or not shard.slice_coordinates)
        elements += shard.parameter.numel() * is_alike
    yield chunk
