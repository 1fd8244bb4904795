"""The model's weights between steps: gathering them after a change, and swapping other values in."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.graph import increment_version

from gradkit.core import StateError
from gradkit.core.internal import CPU, local_tensor
from gradkit.grad_buffers.internal import Buffers
from gradkit.kernels.internal import never_traced
from gradkit.step.engine.views import Declared
from gradkit.step.rules.rule import shards_in
from gradkit.step.shards.shard import Shard, buffers_among
from gradkit.step.state.consolidation import gather_on_cpu
from gradkit.step.torch_private import drop_gathered_copies

if TYPE_CHECKING:
    from gradkit.step.engine.engine import Engine


class Weights:
    """What a stage's `bind_weights` is given, to reach the model's weights between steps."""

    def __init__(self, optimizer: Any, declared: Declared) -> None:
        engine: Engine = optimizer.gradkit_engine
        self._engine, self._declared = weakref.ref(engine), declared
        shards = shards_in(engine.groups_of_state())
        if not _modules_of(shards):
            engine.models.seek(shard.parameter for shard in shards)

    @contextmanager
    @never_traced
    def replaced_by(self, name: str, model: nn.Module | None = None) -> Iterator[None]:
        """Inside, the weights are that entry of the stage's `element_state`, wherever it exists.

        All ranks must enter it. The weights wait on the CPU, so leaving it needs no other rank. That also
        gives the model its buffers and extra state back. Name it if the optimizer has not been given it.
        """
        if name not in self._declared:
            raise StateError(f"The stage has no state {name!r}. Declare it in element_state.")
        if (engine := self._engine()) is None:
            raise StateError("The optimizer that held this stage's state is gone. Keep a reference to it.")
        key, state = self._declared[name][0], engine.optimizer.state
        engine.saving.placeholders.before_update(state)
        every = shards_in(engine.groups_of_state())
        shards = [shard for shard in every if shard.team is not None or key in state.get(shard.parameter, ())]
        with changing_weights(shards, gathers=False):
            kept = [local_tensor(shard.parameter).to(CPU, copy=True) for shard in shards]
        were_replaced, engine.are_weights_replaced = engine.are_weights_replaced, True
        try:
            with changing_weights(shards):
                for shard in shards:
                    if key in (own := state.get(shard.parameter, {})):
                        shard.weight.copy_(local_tensor(own[key]))
            with ExitStack() as undo:
                for buffers in buffers_among(every):
                    undo.enter_context(buffers.module_buffers.preserved())
                named = [] if model is None else [model]
                undo.enter_context(engine.models.preserved([*_modules_of(every), *named]))
                yield
        finally:
            engine.are_weights_replaced = were_replaced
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
            if gathers:
                _gather(shards, found)
            increment_version(parameters := [shard.parameter for shard in shards])
            drop_gathered_copies(parameters)
            torch.clear_autocast_cache()  # which ignores versions


def _modules_of(shards: Sequence[Shard]) -> list[Any]:
    return [module for buffers in buffers_among(shards) for module in buffers.modules()]


def _gather(shards: Sequence[Shard], open_buffers: Sequence[Buffers]) -> None:
    for buffers in open_buffers:
        for bucket in range(len(buffers.weights.row_lengths)):
            buffers.weights.gather(bucket)
        buffers.weights.wait()
    for shard in shards:
        if shard.team is None or shard.buffers is not None:
            continue
        # Its buffers have closed, as when a framework evaluates at the end.
        if held := [each for each in gather_on_cpu(shard.team, shard.weight.detach(), None) if each.numel()]:
            local_tensor(shard.parameter).copy_(
                held[0] if len(held) == 1 else shard.whole_from(torch.cat(held))
            )
