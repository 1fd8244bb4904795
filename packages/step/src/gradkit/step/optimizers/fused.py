"""A user's function as a torch optimizer."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from typing import Any

import torch

from gradkit.core import ArgumentError
from gradkit.kernels.internal import Formula
from gradkit.step.optimizers.base import RuleOptimizer
from gradkit.step.rules.rule import STEP
from gradkit.step.rules.traced import UsersRule
from gradkit.step.shards.description import FORMAT_OPTIONS, MASTER, OFFLOAD_STATE, check_formats

_GROUPS_OWN = {"params", "param_names", "optimizer_class", "elementwise", OFFLOAD_STATE, *FORMAT_OPTIONS}
_STEPS_OWN = {"stages", "mesh", "pipeline"}


def fused_optimizer(
    state: Sequence[str] = (), squares: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], type[Any]]:
    """Turns `function(weight, grad, *state, **options)` into a fused `torch.optim.Optimizer` class.

    The function treats each element on its own, and returns the new weight and the new state. Its
    keyword-only arguments are the options of the groups, except `step`, which counts the updates from 1. The
    class also takes `master_dtype` and `moment_dtype`, as `FusedAdamW` does, and keeps the `function`.

    Args:
        state: The names of the entries of each parameter's state, which start at zero.
        squares: Those that are means of squares, and so never negative. Narrow formats store them otherwise.

    >>> @fused_optimizer(state=["exp_avg"])
    ... def Signum(weight, grad, exp_avg, *, lr=0.5, beta=0.9):
    ...     exp_avg = exp_avg.lerp(grad, 1 - beta)
    ...     return weight - lr * exp_avg.sign(), exp_avg
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, -4.0])
    >>> Signum([weight]).step()
    >>> weight.detach()
    tensor([-0.5000,  0.5000])
    """
    state, squares = _names("state", state), _names("squares", squares)
    for name in state:
        if name in (STEP, MASTER) or "." in name or state.count(name) > 1:
            raise ArgumentError(
                f"state cannot have {name!r}. Give each entry a name of its own, with no dot, other than "
                "'master' and 'step'. For the count of updates, give the function a keyword-only `step`."
            )
    if strangers := [name for name in squares if name not in state]:
        raise ArgumentError(f"squares has {strangers[0]!r}, and state does not. List it in both.")

    def make_class(function: Callable[..., Any]) -> type[Any]:
        _check_arguments(function, state)
        return _class_for(Formula(function, state, squares))

    return make_class


def formula_of(kind: object) -> Formula | None:
    """That of a class which `fused_optimizer` has made."""
    rule = vars(kind).get("_rule_class") if isinstance(kind, type) else None
    return getattr(rule, "own_formula", None)


def _names(what: str, given: Any) -> list[str]:
    names: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else [None]
    )
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f'{what} must be a list of names, as in @fused_optimizer({what}=["v"]), not {given!r}.'
        )
    return names


def _check_arguments(function: Callable[..., Any], state: Sequence[str]) -> None:
    if not inspect.isfunction(function):
        raise ArgumentError(f"fused_optimizer takes a function, not {function!r}. Wrap it in a def.")
    name, parameters = function.__name__, inspect.signature(function).parameters
    tensors = [key for key, each in parameters.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    kinds = {each.kind for each in parameters.values()}
    takes_more = Parameter.VAR_POSITIONAL in kinds and len(tensors) < 2 + len(state)
    if (len(tensors) != 2 + len(state) and not takes_more) or Parameter.VAR_KEYWORD in kinds:
        raise ArgumentError(
            f"{name} takes {inspect.signature(function)}. With this state, it must take "
            f"({', '.join(['weight', 'grad', *state])}, *, ...), with each option by name after the star."
        )
    if {*tensors[2:]} == {*state} and tensors[2:] != state:
        raise ArgumentError(f"{name} takes {tensors[2:]}, and state lists {state}. Put them in one order.")
    if taken := sorted((_GROUPS_OWN | _STEPS_OWN) & (parameters.keys() - tensors)):
        raise ArgumentError(f"{name} has an option {taken[0]}, which is one of gradkit's own. Rename it.")


def _class_for(formula: Formula) -> type[Any]:
    signature = _signature_for(formula)

    class Rule(UsersRule):
        name, own_formula, checked = formula.name, formula, set()

    class Fused(RuleOptimizer):
        _rule_class, function = Rule, staticmethod(formula.function)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            try:
                given = signature.bind(self, *args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"{formula.name}() {error}. Its options are {list(formula.options)}."
                ) from None
            given.apply_defaults()
            _, (_, params), *options = given.arguments.items()
            check_formats(dict(options))
            super().__init__(params, dict(options))

    vars(Fused.__init__)["__signature__"] = signature
    # With the function's name and place, pickle finds the class.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Fused, attribute, getattr(formula.function, attribute))
    return Fused


def _signature_for(formula: Formula) -> inspect.Signature:
    """As in torch, options may come by position too, if Python allows their order."""
    options = list(formula.options.values())
    has_default = [each.default is not each.empty for each in options]
    if has_default == sorted(has_default):
        options = [each.replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for each in options]
    first = (
        Parameter("_self", Parameter.POSITIONAL_ONLY),
        Parameter("params", Parameter.POSITIONAL_OR_KEYWORD),
    )
    formats = [Parameter(name, Parameter.KEYWORD_ONLY, default=torch.float32) for name in FORMAT_OPTIONS]
    return inspect.Signature([*first, *options, *formats])
