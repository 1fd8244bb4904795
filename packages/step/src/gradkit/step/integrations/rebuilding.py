"""Making a composed optimizer of one that is built already, and putting it in that one's place."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.step.optimizer import ComposedOptimizer
from gradkit.step.rules.adamw import FusedAdamW
from gradkit.step.rules.choice import OptimizerFactory, accepted_by
from gradkit.step.rules.muon.rule import Muon
from gradkit.step.state.formats import MASTER_DTYPE, MOMENT_DTYPE, check_formats
from gradkit.step.torch_private import has_step_hooks, inner_schedulers, mark_as_stepped

SUCCESSOR = "_gradkit_successor"

# These keep settings as attributes, and nothing about their parameters. Of other classes that is not known.
_COPYABLE = ("bitsandbytes.optim.", "torchao.optim.adam")

_FORWARDED = ("train", "eval", "zero_grad", "state_dict", "load_state_dict")
_OURS: dict[type, OptimizerFactory] = {torch.optim.AdamW: FusedAdamW, torch.optim.Muon: Muon}


def own_formats(master_dtype: torch.dtype | None, moment_dtype: torch.dtype) -> dict[str, Any]:
    """Those that differ from the defaults."""
    check_formats(formats := {MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})
    return {name: dtype for name, dtype in formats.items() if dtype != torch.float32}


def successor_of(optimizer: Optimizer) -> Optimizer:
    """The composed one that has taken it over, or else itself."""
    return getattr(optimizer, SUCCESSOR, optimizer)


def composed_like(optimizer: Optimizer, own_options: Mapping[str, Any]) -> ComposedOptimizer:
    """The same rule on the same groups."""
    if isinstance(built := successor_of(optimizer), ComposedOptimizer):
        if unmet := [k for k, v in own_options.items() if built._arguments.get(k, torch.float32) != v]:
            raise ArgumentError(f"This ComposedOptimizer is built already. Build it with that {unmet[0]}.")
        return built
    kind = type(optimizer)
    hidden = [name for name in list(inspect.signature(kind).parameters)[1:] if name not in optimizer.defaults]
    is_copyable = kind.__module__.startswith(_COPYABLE)
    if has_step_hooks(optimizer) or (hidden and not is_copyable):
        lost = "its step hooks" if has_step_hooks(optimizer) else f"its settings {hidden}"
        raise ArgumentError(
            f"Rebuilding this {kind.__name__} would lose {lost}. Pass a ComposedOptimizer "
            "that you built with them, or choose another optimizer."
        )
    factory = _copier_of(optimizer) if is_copyable else _OURS.get(kind, kind)
    if MOMENT_DTYPE in own_options and not accepted_by(factory, {MOMENT_DTYPE: None}, by_name_only=True):
        raise ArgumentError(f"{kind.__name__} has no moment_dtype. Drop it, or train with AdamW.")
    inherited = {name: optimizer.defaults.get(name, ...) for name in own_options}
    groups = [
        {k: v for k, v in g.items() if k not in inherited or v != inherited[k]}
        for g in optimizer.param_groups
    ]
    return ComposedOptimizer(groups, factory, **{**accepted_by(factory, optimizer.defaults), **own_options})


def _copier_of(optimizer: Optimizer) -> OptimizerFactory:
    kind = type(optimizer)
    # A scheduler puts a `step` there, which is bound to the original.
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}

    def build(params: list[torch.Tensor], **defaults: Any) -> Optimizer:
        built = kind.__new__(kind)
        vars(built).update(attributes)
        Optimizer.__init__(built, params, defaults)
        return built

    return build


def hand_over(old: Optimizer, new: ComposedOptimizer) -> None:
    """A scheduler may stay with the old one, or come to it later."""
    if successor_of(old) is new:
        return
    groups = [dict(group) for group in new.param_groups]  # with the very tensors that a user may fill
    if old.state:
        new.load_state_dict(old.state_dict())
    # A scheduler marks its optimizer's step when it is built, and warns about one without the mark.
    for group in new.param_groups:
        group.update(lr=0.0, initial_lr=0.0)  # it would write into a tensor
    torch.optim.lr_scheduler.LambdaLR(new, lambda _: 1.0)
    for group, before in zip(new.param_groups, groups, strict=True):
        group.clear()
        group.update(before)
    mark_as_stepped(old)
    # Whoever kept the old one, say to set a learning rate by hand, still reaches the groups in use.
    old.param_groups = new.param_groups
    new.register_load_state_dict_post_hook(lambda loaded: setattr(old, "param_groups", loaded.param_groups))
    vars(old).update({name: getattr(new, name) for name in _FORWARDED if hasattr(old, name)})
    old.state.clear()
    setattr(old, SUCCESSOR, new)
    old.register_step_pre_hook(_refuse_step)


def redirect(schedulers: Iterable[Any], optimizer: Optimizer) -> None:
    """A framework may check that its schedulers drive its optimizer."""
    for scheduler in schedulers:
        scheduler.optimizer = optimizer
        redirect(inner_schedulers(scheduler), optimizer)


def _refuse_step(optimizer: Optimizer, *_: object) -> None:
    raise StateError(
        f"A ComposedOptimizer has taken over this {type(optimizer).__name__} and its state. Step the "
        "one that compose() returned or that the trainer has, or build a new one."
    )
