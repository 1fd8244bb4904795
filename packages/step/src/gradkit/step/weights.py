"""The model's weights between steps: gathering them after a change, and swapping other values in."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version

from gradkit.core import StateError
from gradkit.core.internal import CPU, Team, local_tensor
from gradkit.kernels.internal import never_traced
from gradkit.step.plan import buffers_among
from gradkit.step.shard import Shard
from gradkit.step.state.consolidation import gather_on_cpu
from gradkit.step.torch_private import drop_gathered_copies
from gradkit.step.views import Declared


class Weights:
    """What a stage's `bind_weights` is given, to reach the model's weights between steps."""

    def __init__(self, optimizer: Any, declared: Declared) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._declared = declared
        if not _modules_of([shard for group in optimizer._groups_of_state() for shard in group.shards]):
            optimizer._models.seek(p for group in optimizer.param_groups for p in group["params"])

    @contextmanager
    @never_traced
    def replaced_by(self, name: str, model: nn.Module | None = None) -> Iterator[None]:
        """Inside, the weights are that entry of the stage's `element_state`, wherever it exists.

        All ranks must enter it. The weights wait on the CPU, so leaving it needs no other rank. That also
        gives the model its buffers and extra state back. Name it if the optimizer has not been given it.
        """
        if name not in self._declared:
            raise StateError(f"The stage has no state {name!r}. Declare it in element_state.")
        if (optimizer := self._optimizer()) is None:
            raise StateError("The optimizer that held this stage's state is gone. Keep a reference to it.")
        key, state, binding = self._declared[name][0], optimizer.state, optimizer._binding
        optimizer._placeholders.before_update(state)
        every = [shard for group in optimizer._groups_of_state() for shard in group.shards]
        shards = [shard for shard in every if shard.team is not None or key in state.get(shard.parameter, ())]
        with changing_weights(shards, gathers=False):
            kept = [local_tensor(shard.parameter).to(CPU, copy=True) for shard in shards]
        were_replaced, binding.are_weights_replaced = binding.are_weights_replaced, True
        try:
            with changing_weights(shards):
                for shard in shards:
                    if key in (own := state.get(shard.parameter, {})):
                        shard.weight.copy_(local_tensor(own[key]))
            with ExitStack() as undo:
                for buffers in buffers_among(every):
                    undo.enter_context(buffers.module_buffers.preserved())
                named = [] if model is None else [model]
                undo.enter_context(optimizer._models.preserved([*_modules_of(every), *named]))
                yield
        finally:
            binding.are_weights_replaced = were_replaced
            with changing_weights(shards, gathers=False):
                for shard, values in zip(shards, kept, strict=True):
                    local_tensor(shard.parameter).copy_(values)


@contextmanager
def changing_weights(shards: Sequence[Shard], gathers: bool = True) -> Iterator[None]:
    """Inside, each rank writes its shards. Afterwards it gets the others'."""
    with torch.inference_mode(False), torch.no_grad():
        for buffers in (found := [each for each in buffers_among(shards) if not each.closed]):
            buffers.weights.adopt()
        try:
            yield
        finally:
            for buffers in found if gathers else ():
                for bucket in range(len(buffers.weights.row_lengths)):
                    buffers.weights.gather(bucket)
                buffers.weights.wait()
            for shard in shards if gathers else ():
                # The buffers may have closed, as when a framework evaluates at the end.
                if shard.team is not None and shard.buffers is None:
                    _gather_without_buffers(shard, shard.team)
            increment_version(parameters := [shard.parameter for shard in shards])
            drop_gathered_copies(parameters)
            torch.clear_autocast_cache()  # which ignores versions


def _modules_of(shards: Sequence[Shard]) -> list[Any]:
    return [module for buffers in buffers_among(shards) for module in buffers.modules()]


def _gather_without_buffers(shard: Shard, team: Team) -> None:
    held = [each for each in gather_on_cpu(team, shard.weight.detach(), None) if each.numel()]
    if held:
        whole = held[0] if len(held) == 1 else shard.whole_from(torch.cat(held))
        local_tensor(shard.parameter).copy_(whole)
