"""What gradkit's optimizers share, and a rule as a torch optimizer of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import local_tensor, plain_gradients, store_of, values_of
from gradkit.kernels.internal import never_traced
from gradkit.step.engine.binding import check_apart
from gradkit.step.engine.capture import GraphGuard
from gradkit.step.engine.engine import run_closure
from gradkit.step.engine.offload import settle
from gradkit.step.engine.plan import Plan
from gradkit.step.engine.unbuffered import complete_gradients
from gradkit.step.rules.rule import FactorAndSkip, Group, Rule, check_offload
from gradkit.step.shards.shard import check_devices, shards_of
from gradkit.step.state.dicts import load_state_dict, present
from gradkit.step.state.placeholders import Placeholders
from gradkit.step.torch_private import (
    check_can_keep_state,
    hidden_from_schedulers,
    is_view,
    mark_as_stepped,
    wanted_export,
)

F = TypeVar("F", bound=Callable[..., object])


def optimizer_step(step: F) -> F:
    """An optimizer's `step` with torch's step hooks around it, and neither of them traced.

    torch's checkpoint code, and torchtitan's, make an optimizer's state appear by a step on zeros. Only the
    ranks that have no state take it, so it must not communicate, reach a hook or count as an update. It calls
    the optimizer's `_step_on_zeros` instead.
    """
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def step_or_make_state(optimizer: Any, *args: Any, **kwargs: Any) -> object:
        passes_no_closure = args == (None,) or kwargs.get("closure", ...) is None
        if passes_no_closure and _is_on_zeros(optimizer):
            return optimizer._step_on_zeros()
        mark_as_stepped(optimizer)
        is_outermost = type(optimizer).step is untraced_step  # torch hooks a subclass's own step
        return (hooked if is_outermost else step)(optimizer, *args, **kwargs)

    untraced_step = never_traced(step_or_make_state)
    vars(untraced_step)["hooked"] = True  # or torch would wrap it again
    return cast(F, hidden_from_schedulers(untraced_step))


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _is_on_zeros(optimizer: Optimizer) -> bool:
    """The values are read last, since that may wait for the device."""
    if not all(_is_zero_on_host(group.get("lr", 0.0)) for group in optimizer.param_groups):
        return False
    parameters = with_gradients(optimizer)
    if not parameters or any(optimizer.state.get(parameter) for parameter in parameters):
        return False
    grads = [local_tensor(cast(Tensor, parameter.grad)) for parameter in parameters]
    return all(map(_is_fresh, grads)) and not any(not grad.is_meta and grad.any() for grad in grads)


def _is_zero_on_host(rate: Any) -> bool:
    return bool((not isinstance(rate, Tensor) or rate.is_cpu) and rate == 0)


def _is_fresh(grad: Tensor) -> bool:
    """Whether `zeros_like` may have made it. What buffers put in `.grad` is a view, or of another class."""
    return type(grad) in (Tensor, nn.Parameter) and grad.layout is torch.strided and not is_view(grad)


class RuleOptimizer(torch.optim.Optimizer):
    """A subclass names its rule, and `ComposedOptimizer` then runs that rule itself."""

    _rule_class: type[Rule]
    _plan: Plan | None = None  # torch leaves it out of copies

    @functools.cached_property
    def _placeholders(self) -> Placeholders:
        return Placeholders()

    @functools.cached_property
    def _graph_guard(self) -> GraphGuard:
        return GraphGuard()

    @optimizer_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` did."""
        loss = run_closure(closure)
        self._placeholders.before_update(self.state)
        with torch.no_grad():
            plan = self._current_plan()
            self._graph_guard.before_step(plan.groups, self.param_groups)
            gradients = plain_gradients(plan.parameters) or _gradients(plan.parameters)
            plan.update(self.param_groups, self.state, gradients, FactorAndSkip())
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. A group that cannot be updated is refused."""
        check_can_keep_state()
        super().add_param_group(param_group)
        try:
            check_devices(param_group)
            self._rule_class().check(param_group, param_group["params"])
            check_offload(self._rule_class(), param_group)
        except ArgumentError:
            self.param_groups.pop()
            raise
        self._graph_guard.retire_graphs()

    def state_dict(self) -> dict[str, Any]:
        """As in torch. It also loads into this class's counterpart there."""
        export = wanted_export()

        def complete(_: object, saved: dict[str, Any]) -> None:
            present(saved, [self._rule_class()] * len(self.param_groups), export is not None)
            if export is not None:
                self._placeholders.hand_out(saved, self.param_groups, self.state, export.on_cpu)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state or that of its counterpart in torch, in the formats of this optimizer."""
        load_state_dict(self, state_dict, self._current_plan().groups, None, self._placeholders)
        self._placeholders = Placeholders()
        self._graph_guard.retire_graphs()

    def _step_on_zeros(self) -> None:
        self._placeholders.add(self._current_plan().groups, self.param_groups, self.state)

    def _current_plan(self) -> Plan:
        if self._plan is None or not self._plan.is_current(self.param_groups):
            groups = [
                Group(self._rule_class(), shards_of(group, number, finds_buffers=False))
                for number, group in enumerate(self.param_groups)
            ]
            check_apart(groups)
            settle(groups, self.param_groups, self.state)
            self._plan = Plan(groups)
        return self._plan


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Like a torch optimizer, it reads the whole `.grad` of a parameter that has buffers."""
    unbuffered = iter(complete_gradients([p for p in parameters if store_of(p) is None]))
    gradients = []
    for parameter in parameters:
        if store_of(parameter) is None:
            gradients.append(next(unbuffered).local)
        else:
            gradients.append(None if parameter.grad is None else values_of(parameter.grad).local)
    return gradients
