"""Making a composed optimizer of one that is built already, and putting it in that one's place."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.kernels.internal import untraced
from gradkit.step.optimizers.adamw import FusedAdamW
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.optimizers.muon import Muon
from gradkit.step.optimizers.torchs import FusedAdam, FusedSGD
from gradkit.step.rules.choice import OptimizerFactory, Prebuilt, accepted_by, own_rule
from gradkit.step.rules.foreign.methods import as_itself, cover, has_own_zero_grad
from gradkit.step.rules.foreign.rule import instances_of
from gradkit.step.shards.description import (
    MASTER_DTYPE,
    MASTERS,
    MOMENT_DTYPE,
    NARROW,
    OFFLOAD_STATE,
    check_formats,
)
from gradkit.step.shards.shard import is_plain
from gradkit.step.state.shard_tensor import refusal_to_write
from gradkit.step.torch_private import (
    has_patched_step,
    hidden_from_schedulers,
    inner_schedulers,
    mark_as_stepped,
    share_state_dict_hooks,
)

_SUCCESSOR = "_gradkit_successor"

_FORWARDED = ("add_param_group", "train", "eval", "zero_grad", "state_dict", "load_state_dict")
_REPLACEMENTS: dict[type, OptimizerFactory] = {
    torch.optim.AdamW: FusedAdamW,
    torch.optim.Adam: FusedAdam,
    torch.optim.SGD: FusedSGD,
    torch.optim.Muon: Muon,
}


def state_options(
    master_dtype: torch.dtype | None, moment_dtype: torch.dtype, offload_state: bool
) -> dict[str, Any]:
    """Those that differ from the defaults."""
    check_formats(formats := {MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})
    options: dict[str, Any] = {name: dtype for name, dtype in formats.items() if dtype != torch.float32}
    return options if offload_state is False else {**options, OFFLOAD_STATE: offload_state}


def successor_of(optimizer: Optimizer) -> Optimizer:
    """The composed one that has taken it over, or else itself."""
    successor = getattr(optimizer, _SUCCESSOR, None)
    return optimizer if successor is None else _owning(successor, optimizer)


def composed_like(
    optimizer: Optimizer, model: nn.Module, own_options: Mapping[str, Any]
) -> ComposedOptimizer:
    """The same rule on copies of the groups. `optimizer` stays as it is until `hand_over`."""
    if isinstance(built := successor_of(optimizer), ComposedOptimizer):
        arguments = {**built.gradkit_engine.arguments, OFFLOAD_STATE: built.gradkit_engine.offloads}
        if unmet := [k for k, v in own_options.items() if arguments.get(k, torch.float32) != v]:
            raise ArgumentError(f"This ComposedOptimizer is built already. Build it with that {unmet[0]}.")
        return built
    _check_masters_were_not_cast(optimizer)
    kind = type(optimizer)
    ours = kind if own_rule(kind) else _REPLACEMENTS.get(kind)
    reason = ours and _why_not_replaced(optimizer, model)
    if reason and (unmet := sorted(own_options.keys() - {MASTER_DTYPE})):
        raise ArgumentError(f"This {kind.__name__} is not fused, since {reason}. Drop {unmet[0]}.")
    factory = ours if ours and not reason else Prebuilt(optimizer)
    if MOMENT_DTYPE in own_options and not accepted_by(factory, {MOMENT_DTYPE: None}, by_name_only=True):
        raise ArgumentError(
            f"{kind.__name__} has no moment_dtype. Drop it, or write its rule with fused_optimizer."
        )
    inherited = {name: optimizer.defaults.get(name, ...) for name in own_options}
    groups = [
        {k: v for k, v in g.items() if k not in inherited or v != inherited[k]}
        for g in optimizer.param_groups
    ]
    return ComposedOptimizer(groups, factory, **{**accepted_by(factory, optimizer.defaults), **own_options})


def hand_over(old: Optimizer, new: ComposedOptimizer) -> ComposedOptimizer:
    """Returns what the script gets. A scheduler may stay with the old one, or come to it later."""
    if successor_of(old) is new:
        return new
    groups = [dict(group) for group in new.param_groups]  # with the very tensors that a user may fill
    engine = new.gradkit_engine
    kept = next((each for each in instances_of(engine.binding.rules) if each.optimizer is old), None)
    if old.state and kept is None:
        with as_itself(old):
            saved = old.state_dict()
        new.load_state_dict(saved)
    # Whoever kept the old one or one of its groups, say to set a rate by hand, still reaches those in use.
    for number, (group, options) in enumerate(zip(new.param_groups, groups, strict=True)):
        in_use = old.param_groups[number] if type(group) is dict else group
        in_use.clear()
        in_use.update(options)
        old.param_groups[number] = in_use
    new.param_groups = old.param_groups
    if kept is not None:
        engine.take_over(kept, engine.plan().groups, new.param_groups)
        engine.kept = None if kept.is_torchs else kept
        if has_own_zero_grad(old):
            vars(new)["zero_grad"] = _own_zero_grad(old, new)
    else:
        old.state.clear()
        old.state = new.state
        engine.theirs.insert(0, weakref.ref(old))
    mark_as_stepped(old)
    share_state_dict_hooks(old, new)
    forwarded = {name: getattr(new, name) for name in _FORWARDED if hasattr(old, name)}
    if engine.is_sharded:
        forwarded["__getstate__"] = refusal_to_write  # which would pickle this rank's share of the state
    cover(old, {**forwarded, "step": _refusal(type(old).__name__), _SUCCESSOR: new})
    return _owning(new, old)


def redirect(schedulers: Iterable[Any], optimizer: Optimizer) -> None:
    """A framework may check that its schedulers drive its optimizer."""
    for scheduler in schedulers:
        scheduler.optimizer = optimizer
        redirect(inner_schedulers(scheduler), optimizer)


def _why_not_replaced(optimizer: Optimizer, model: nn.Module) -> str | None:
    if has_patched_step(optimizer):
        return "its step was replaced"
    if type(optimizer) not in (torch.optim.Adam, torch.optim.SGD):
        return None
    if not all(is_plain(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        return "some weights are of a class that kernels cannot write"
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    if type(optimizer) is torch.optim.SGD and any(table.sparse for table in tables):
        return "the model has a sparse table, of which torch's updates only some rows"
    return None


def _check_masters_were_not_cast(optimizer: Optimizer) -> None:
    """torch's `load_state_dict` casts all state to the dtype of its weight."""
    for parameter, state in optimizer.state.items():
        if getattr(parameter, "dtype", None) not in NARROW or not isinstance(state, Mapping):
            continue
        if any(getattr(state.get(name), "dtype", None) == parameter.dtype for name in MASTERS.values()):
            raise ArgumentError(
                f"This {type(optimizer).__name__} has loaded a state that gradkit saved, and torch has "
                f"rounded its masters and moments to {parameter.dtype}. Call compose() first, and load the "
                "state into the optimizer that it returns."
            )


def _owning(successor: ComposedOptimizer, old: Optimizer) -> ComposedOptimizer:
    """The successor once more, with the very same attributes, as an object that keeps the old one alive.

    A script may keep either optimizer, and each needs the other. So this owns the old one, which owns its
    successor, and all are freed as soon as the script drops them, with no collection.
    """
    engine = successor.gradkit_engine
    owner: ComposedOptimizer | None = engine.handed_out() if engine.handed_out else None
    if owner is None:
        owner = object.__new__(type(successor))
        owner.__dict__ = vars(successor)
        # A callback lives as long as its referent, which so owns what the shared attributes must not.
        engine.handed_out = weakref.ref(owner, lambda _: old)
    return owner


def _own_zero_grad(old: Optimizer, new: ComposedOptimizer) -> Callable[..., None]:
    references: list[Any] = [weakref.ref(old), weakref.ref(new)]

    @untraced
    def zero_grad(*args: Any, **kwargs: Any) -> None:
        old, new = (reference() for reference in references)
        with as_itself(old):
            new.gradkit_engine.zero_grad(instead=lambda: old.zero_grad(*args, **kwargs))

    vars(zero_grad)["__signature__"] = inspect.signature(old.zero_grad)  # frameworks look for `set_to_none`
    return zero_grad


def _refusal(name: str) -> Callable[..., Any]:
    def step(*_: object, **__: object) -> None:
        raise StateError(
            f"A ComposedOptimizer has taken over this {name} and its state. Step the one that compose() "
            "returned or that the trainer has, or build a new one."
        )

    return hidden_from_schedulers(step)
