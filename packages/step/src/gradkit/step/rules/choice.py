"""Which rule an optimizer, or its class, stands for."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import local_tensor
from gradkit.step.rules.inner import options_of
from gradkit.step.rules.rule import Options, Rule
from gradkit.step.rules.standalone import RuleOptimizer
from gradkit.step.rules.wrapped import Wrapped
from gradkit.step.state.formats import MOMENT_DTYPE, formats_of

OptimizerFactory = Callable[..., Optimizer]


def rule_for(
    factory: OptimizerFactory, arguments: Options, group: Options, elementwise: bool, has_masters: bool
) -> tuple[Rule, Options]:
    """The rule of a group in the composed step, and its default options."""
    arguments = {**arguments, **accepted_by(factory, options_of(group), by_name_only=True)}

    def build(tensors: list[Tensor]) -> Optimizer:
        return _checked(factory(tensors, **arguments))

    # Empty stand-ins show what the factory makes, and let it refuse the group on every rank alike.
    device = local_tensor(group["params"][0]).device if group["params"] else None
    dims = sorted({parameter.dim() for parameter in group["params"]}) or [2]
    example = build([torch.zeros((0,) * dim, device=device, requires_grad=True) for dim in dims])
    own = vars(type(example)).get("_rule_class")  # not inherited: a subclass may have changed the rule
    if not own and isinstance(example, RuleOptimizer) and formats_of(example.defaults)[0] != torch.float32:
        raise ArgumentError(
            f"{type(example).__name__} is a subclass, so it runs on fp32 masters. Drop master_dtype, or use "
            "the class that it comes from."
        )
    if own and not has_masters:
        raise ArgumentError(
            f"This optimizer_class hides the master_dtype of {type(example).__name__}. Pass the class, "
            "or a functools.partial of it."
        )
    if not own and MOMENT_DTYPE in group and MOMENT_DTYPE not in example.defaults:
        raise ArgumentError(f"{type(example).__name__} has no moment_dtype. Drop it, or use FusedAdamW.")
    rule = own() if own else Wrapped(example, build, elementwise, has_masters)
    return rule, options_of(example.param_groups[0])


def rule_of(optimizer: Optimizer, composed_of: str | None = None) -> Rule:
    """Describes an optimizer that runs by itself, or one that hides a composed group with a rule so named."""
    if isinstance(optimizer, RuleOptimizer):
        rule = optimizer._rule_class()
        rule.name = rule.name if "_rule_class" in vars(type(optimizer)) else type(optimizer).__name__
        return rule
    wrapped = Wrapped(optimizer, None, has_masters=composed_of is not None)
    wrapped.name = composed_of or wrapped.name
    return wrapped


def accepted_by(factory: OptimizerFactory, options: Options, *, by_name_only: bool = False) -> Options:
    """The options that a class or factory has an argument for."""
    parameters = inspect.signature(factory).parameters
    takes_any = not by_name_only and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {key: value for key, value in options.items() if takes_any or key in parameters}


def _checked(built: Any) -> Optimizer:
    if not isinstance(built, Optimizer) or len(built.param_groups) != 1:
        raise ArgumentError(
            f"optimizer_class must make a torch optimizer with one group, but made {built!r}. "
            "Give ComposedOptimizer the groups."
        )
    closure = inspect.signature(built.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(
            f"{type(built).__name__} evaluates the loss again within a step, which would bypass the "
            "stages and buffers. Use it on its own."
        )
    return built
