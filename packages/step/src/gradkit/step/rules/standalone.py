"""A rule as a torch optimizer of its own, on `.grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import plain_gradients, store_of, values_of
from gradkit.step.binding import check_apart
from gradkit.step.capture import GraphGuard
from gradkit.step.loose import complete_gradients
from gradkit.step.plan import Plan
from gradkit.step.rules.rule import Decided, Group, Rule
from gradkit.step.shard import check_devices, shards_of
from gradkit.step.state.dicts import load_state_dict, present
from gradkit.step.state.placeholders import Placeholders
from gradkit.step.step_on_zeros import optimizer_step
from gradkit.step.torch_private import check_can_keep_state, wanted_export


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
            plan.update(self.param_groups, self.state, gradients, Decided())
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. A group that cannot be updated is refused."""
        check_can_keep_state()
        super().add_param_group(param_group)
        try:
            check_devices(param_group)
            self._rule_class().check(param_group, param_group["params"])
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
            self._plan = Plan(groups)
        return self._plan


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Like a torch optimizer, it reads the whole `.grad` of a parameter that has buffers."""
    loose = iter(complete_gradients([p for p in parameters if store_of(p) is None]))
    return [
        next(loose).local if store_of(p) is None else None if p.grad is None else values_of(p.grad).local
        for p in parameters
    ]


def run_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
