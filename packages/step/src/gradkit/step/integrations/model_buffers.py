"""The buffers of `compose`: they serve all of a model's optimizers, and all else that those train."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import (
    REPLICATED,
    MeshLike,
    Team,
    layout_of,
    local_tensor,
    named_parameters,
    store_of,
)
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.internal import (
    Chosen,
    buffers_of,
    ddps_in,
    default_bucket_bytes,
    is_cut_along,
    reduce_for,
)
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.shards.shard import Shard


class ModelBuffers(GradBuffers):
    """Parameters that come later, or lie on another device, get further buffers, which go with these."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: ComposedOptimizer,
        mesh: MeshLike | None,
        options: Mapping[str, Any],
        inside: Mapping[str, Tensor],
        outside: Mapping[str, Tensor],
    ) -> None:
        self._model, self._mesh, self._options = weakref.ref(model), mesh, options
        named, tables = {**inside, **outside}, _sparse_tables(model, optimizer, options)
        self._tables = [parameter for parameter in named.values() if id(parameter) in tables]
        self._wanted = Chosen(named, self._tables, list(outside.values()))
        self._further: list[ModelBuffers] = []
        options = {"split": _split_for(optimizer), **options, **_precision_for(named.values(), options)}
        super().__init__(model, mesh, **options)
        del self._wanted  # its parameters own these buffers

    @classmethod
    def of(
        cls,
        model: nn.Module,
        optimizer: ComposedOptimizer,
        mesh: MeshLike | None,
        options: Mapping[str, Any],
        undo: ExitStack,
    ) -> "ModelBuffers":
        """Those of an earlier `compose`, or new ones. `undo` closes any that are built."""
        named = named_parameters(model)
        stores = dict.fromkeys(filter(None, map(buffers_of, named.values())))
        earlier = [store.owner for store in stores if isinstance(store.owner, ModelBuffers)]
        for each in earlier:
            each._check_options(options)
        served = {id(p) for each in earlier for p in each._tables}
        served |= {id(p) for p in named.values() if (store := buffers_of(p)) and store.owner in earlier}
        missing = {name: p for name, p in named.items() if id(p) not in served}
        if earlier and not any(p.requires_grad for p in missing.values()):
            buffers = earlier[0]
        else:
            devices = {_device_of(p) for p in missing.values() if p.requires_grad}
            outside = {
                name: p for name, p in _outside(named, optimizer).items() if {_device_of(p)} == devices
            }
            buffers = cls(model, optimizer, mesh, options, missing, outside)
            undo.callback(buffers.close)
        for further in buffers._cover(optimizer):
            undo.callback(further.close)
        return buffers

    def serve(self, model: nn.Module, optimizer: ComposedOptimizer) -> None:
        """Once nothing can be refused any more."""
        for ddp in ddps_in(model):
            for store in dict.fromkeys(filter(None, map(buffers_of, ddp.parameters()))):
                reduce_for(ddp, store.owner)
            for buffers in self._all():
                reduce_for(ddp, buffers)
        optimizer.buffers, callbacks = self, optimizer.gradkit_engine.callbacks
        callbacks.after_new_group, callbacks.check_unbuffered = self._serve_new_groups, self._check_unbuffered

    def finish(self) -> None:
        for buffers in self._all():
            GradBuffers.finish(buffers)

    def zero(self) -> None:
        for buffers in self._all():
            GradBuffers.zero(buffers)

    def close(self) -> None:
        with ExitStack() as closing:
            for buffers in self._all():
                closing.callback(GradBuffers.close, buffers)

    def _all(self) -> list["ModelBuffers"]:
        return [self, *(further for further in self._further if further._store is not None)]

    def _model_or_empty(self) -> nn.Module:
        """A container may have been made only for the call."""
        model = self._model()
        return nn.Module() if model is None else model

    def _serve_new_groups(self, optimizer: ComposedOptimizer) -> None:
        if self._store is not None and self._cover(optimizer):
            self.serve(self._model_or_empty(), optimizer)

    def _check_unbuffered(self, shards: Iterable[Shard]) -> None:
        """One that is frozen again by the time of the step shows only by its gradient."""
        if self._store is None or self._store.reducing_team.size == 1:
            return
        for shard in shards:
            grad = None if shard.buffers or shard.parameter.requires_grad else shard.parameter.grad
            if grad is not None and grad.layout is torch.strided and local_tensor(grad).any():
                raise StateError(
                    f"{shard.name} was frozen when compose() was called, so nothing reduces its gradient. "
                    "Unfreeze it for that call, and freeze it again afterwards."
                )

    def _cover(self, optimizer: ComposedOptimizer) -> list["ModelBuffers"]:
        """Builds further ones for what has none yet."""
        model = self._model_or_empty()
        named = named_parameters(model)
        known = {id(p) for each in self._all() for p in (*each._tables, *each._passed_over)}
        by_device: dict[torch.device, tuple[dict[str, Tensor], dict[str, Tensor]]] = {}
        sides: list[Mapping[str, Tensor]] = [named, _outside(named, optimizer)]
        for side, parameters in enumerate(sides):
            for name, parameter in parameters.items():
                if parameter.requires_grad and store_of(parameter) is None and id(parameter) not in known:
                    by_device.setdefault(_device_of(parameter), ({}, {}))[side][name] = parameter
        options = {**self._options, "broadcast_buffers": False}
        for inside, outside in by_device.values():
            self._further.append(ModelBuffers(model, optimizer, self._mesh, options, inside, outside))
        return self._further[len(self._further) - len(by_device) :]

    def _choose(self, named: dict[str, Tensor], reducing: Team) -> Chosen:
        # Whatever has sharded one of those over these ranks, such as FSDP2, also reduces it.
        self._passed_over = [p for p in self._wanted.outside if is_cut_along(layout_of(p), reducing)]
        ids = set(map(id, self._passed_over))
        return self._wanted._replace(named={n: p for n, p in self._wanted.named.items() if id(p) not in ids})

    def _check_options(self, options: Mapping[str, Any]) -> None:
        for name in ("zero_stage", *options):
            if (own := self._options.get(name)) != options.get(name):
                raise ArgumentError(
                    f"This model has the buffers of an earlier compose(), which got {name}={own or 0!r}. All "
                    "its optimizers share them, so pass the same, or close() that optimizer's `buffers`."
                )


@contextmanager
def unfrozen_if_all_are_frozen(optimizer: ComposedOptimizer) -> Iterator[None]:
    """Such an optimizer is for a later phase, as in a GAN. Only a pipeline's stage may never have one."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    is_for_later = optimizer.gradkit_engine.pipeline is None and not any(p.requires_grad for p in parameters)
    with ExitStack() as undo:
        if is_for_later:
            for parameter in parameters:
                undo.callback(parameter.requires_grad_, False)
                parameter.requires_grad_(parameter.is_floating_point())
        yield


def _device_of(parameter: Tensor) -> torch.device:
    return local_tensor(parameter).device


def _outside(named: Mapping[str, Tensor], optimizer: ComposedOptimizer) -> dict[str, Tensor]:
    """What the optimizer trains outside the model, unless other buffers have its gradient."""
    inside = set(map(id, named.values()))
    return {
        f"{shard.name} (outside the model)": shard.parameter
        for group in optimizer.gradkit_engine.groups_of_state()
        for shard in group.shards
        if id(shard.parameter) not in inside and not (shard.buffers or hasattr(shard.parameter, "main_grad"))
    }


def _sparse_tables(model: nn.Module, optimizer: ComposedOptimizer, options: Mapping[str, Any]) -> set[int]:
    """The ids of those whose optimizer updates rows, or is yet to come. Any other takes a dense gradient."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    is_sparse = {id(table.weight): table.sparse and table.weight.requires_grad for table in tables}
    # A weight that is tied to another kind of layer has a dense gradient anyway.
    others = (module for module in model.modules() if not getattr(module, "sparse", False))
    tied = {id(parameter) for module in others for parameter in module.parameters(recurse=False)}
    # Only buckets can be reduced as late as a read of `.grad`, or measured on their way for a stage.
    needs_buckets = not options.get("overlap", True) or optimizer.gradkit_engine.stages.measures_contributions
    for rule, shards, _ in optimizer.gradkit_engine.groups_of_state():
        for parameter in (shard.parameter for shard in shards):
            is_plain = id(parameter) not in tied and layout_of(parameter) == REPLICATED
            may_stay = rule.updates_rows and is_plain and not needs_buckets
            stays = rule.needs_sparse or (may_stay and is_sparse.get(id(parameter), False))
            is_sparse[id(parameter)] = stays and parameter.requires_grad
    return {key for key, flag in is_sparse.items() if flag}


def _precision_for(parameters: Iterable[Tensor], options: Mapping[str, Any]) -> dict[str, Any]:
    """An fp64 model gets fp64 gradients. A few such parameters do not double the memory of the rest."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    wide = sum(parameter.numel() for parameter in trained if parameter.dtype is torch.float64)
    is_chosen = "dtype" in options or options.get("wire") or options.get("compact_sums")
    if is_chosen or 2 * wide <= sum(map(Tensor.numel, trained)):
        return {}
    # As many elements as in fp32, so that each rank's saved shard of the state fits either.
    nbytes = options.get("bucket_bytes")
    nbytes = default_bucket_bytes(_device_of(trained[0]).type, 1) if nbytes is None else nbytes
    return {"dtype": torch.float64, "bucket_bytes": 2 * nbytes}


def _split_for(optimizer: ComposedOptimizer) -> Callable[[Tensor], str]:
    """Whole tensors for the rules and stages that may need them, and for an optimizer that is yet to come."""
    for_stages = bool(optimizer.gradkit_engine.stages.needing_matrices)
    cut = {
        id(shard.parameter)
        for rule, shards, _ in optimizer.gradkit_engine.groups_of_state()
        for shard in shards
        if not (rule.needs_whole or (for_stages and shard.parameter.dim() > 1))
    }
    return lambda parameter: "elements" if id(parameter) in cut else "tensors"
