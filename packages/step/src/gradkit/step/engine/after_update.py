"""Showing the stages that have `after_update` each batch, between its update and its gather."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from gradkit.core.internal import (
    Gradient,
    is_dtensor,
    streams_of,
)
from gradkit.step.engine.plan import DEVICE_BATCH_ELEMENTS
from gradkit.step.engine.views import Declared, ShardView, StageAccess, Viewer
from gradkit.step.rules.rule import FactorAndSkip
from gradkit.step.shards.description import wide
from gradkit.step.shards.shard import Shard, precise_weight, write_back


class AfterUpdate(NamedTuple):
    """A stage's hook, and what it has asked for."""

    hook: Callable[[list[ShardView]], object]
    declared: Declared
    needs_old_weights: bool
    sees_unused: bool


@contextmanager
def calling_after(
    hooks: Sequence[AfterUpdate],
    viewer: Viewer,
    gradients: Sequence[Gradient],
    pending: FactorAndSkip,
    batch: list[int],
) -> Iterator[None]:
    """Surrounds the update of the shards at the indices `batch`."""
    shards, state = viewer.plan.shards, viewer.state

    def is_seen(index: int, hook: AfterUpdate) -> bool:
        parameter = shards[index].parameter  # one that was always frozen gets no state
        if gradients[index].local is not None:
            return True
        return hook.sees_unused and (parameter.requires_grad or bool(state.get(parameter)))

    seen = [[index for index in batch if is_seen(index, hook)] for hook in hooks]
    for hook, own in zip(hooks, seen, strict=True):
        for key, entry in hook.declared.values():
            if entry.starts_as_weight:
                for index in own:
                    shards[index].entry_in(state[shards[index].parameter], key, entry)
    indices, old_weights = sorted(set[int]().union(*seen)), {}
    if any(hook.needs_old_weights for hook in hooks):
        for index in indices:
            old = precise_weight(shards[index], state[shards[index].parameter])
            old_weights[shards[index]] = old.to(wide(old.dtype), copy=True)
    if not viewer.plan.on_device:  # torch's optimizers may overwrite a gradient, as SGD does for Nesterov
        gradients = list(gradients)
        for index in indices:
            if (local := gradients[index].local) is not None:
                gradients[index] = gradients[index]._replace(local=local.clone())
    yield
    for chunk in _in_chunks(indices, shards):
        access = StageAccess(can_undo=_may_be_set(pending.skip), after_update=True, factor=pending.factor)
        access.old_weights = old_weights
        try:
            for hook, own in zip(hooks, seen, strict=True):
                hook.hook(viewer.views([i for i in own if i in chunk], gradients, hook.declared, access))
                access.end_stage()
        finally:
            access.undo_if(pending.skip)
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
