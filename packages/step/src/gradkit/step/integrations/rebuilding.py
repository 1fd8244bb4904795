"""Making a composed optimizer of one that a framework has built, and putting it in that one's place."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.step.optimizer import ComposedOptimizer
from gradkit.step.rules.adamw import FusedAdamW
from gradkit.step.rules.choice import OptimizerFactory, accepted_by
from gradkit.step.state.formats import MOMENT_DTYPE
from gradkit.step.torch_private import has_step_hooks, inner_schedulers

SUCCESSOR = "_gradkit_successor"

# These keep settings as attributes, and nothing about their parameters. Of other classes that is not known.
_COPYABLE = ("bitsandbytes.optim.", "torchao.optim.adam")


def composed_like(optimizer: Optimizer, own_options: Mapping[str, Any]) -> ComposedOptimizer:
    """The same rule on the same groups."""
    kind = type(optimizer)
    hidden = [name for name in list(inspect.signature(kind).parameters)[1:] if name not in optimizer.defaults]
    is_copyable = kind.__module__.startswith(_COPYABLE)
    if has_step_hooks(optimizer) or (hidden and not is_copyable):
        lost = "its step hooks" if has_step_hooks(optimizer) else f"its settings {hidden}"
        raise ArgumentError(
            f"Rebuilding this {kind.__name__} would lose {lost}. Give the framework a ComposedOptimizer "
            "that you built with them, or choose another optimizer."
        )
    factory = _copier_of(optimizer) if is_copyable else FusedAdamW if kind is torch.optim.AdamW else kind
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


def hand_over(old: Optimizer, new: ComposedOptimizer, schedulers: Iterable[Any]) -> None:
    # A scheduler marks its optimizer's step when it is built, and warns about one without the mark.
    groups = [dict(group) for group in new.param_groups]
    torch.optim.lr_scheduler.LambdaLR(new, lambda _: 1.0)
    for group, before in zip(new.param_groups, groups, strict=True):
        group.clear()
        group.update(before)
    if old.state:
        new.load_state_dict(old.state_dict())
    pending = list(schedulers)
    while pending:
        scheduler = pending.pop()
        scheduler.optimizer = new
        pending += inner_schedulers(scheduler)
    # Whoever kept the old one, say to set a learning rate by hand, still reaches the groups in use.
    old.param_groups = new.param_groups
    new.register_load_state_dict_post_hook(lambda loaded: setattr(old, "param_groups", loaded.param_groups))
    vars(old).update({mode: getattr(new, mode) for mode in ("train", "eval") if hasattr(old, mode)})
    old.state.clear()
    setattr(old, SUCCESSOR, new)
    old.register_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: Optimizer, *_: object) -> None:
    raise StateError(
        f"A ComposedOptimizer has taken over this {type(optimizer).__name__} and its state. Step the "
        "trainer's optimizer, or build a new one."
    )
