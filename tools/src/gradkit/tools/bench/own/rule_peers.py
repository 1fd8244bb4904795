"""A rule's function on fp32 masters and state, as someone without gradkit would best run it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.tools.bench.own.contest import compiled
from gradkit.tools.bench.own.hoisting import split_at_step
from gradkit.tools.bench.own.rule_check import PlainRule


class EagerRule:
    def __init__(self, rule: PlainRule, weights: Sequence[Tensor]) -> None:
        self._rule, self._weights = rule, weights
        self._step = torch.zeros((), dtype=torch.float64)  # a number would be compiled again at each step
        self.state = {weight: self._new_state(weight) for weight in weights}

    @torch.no_grad()
    def step(self) -> None:
        self._step += 1
        for weight, state in self.state.items():
            assert weight.grad is not None
            master, moments = state.get("master", weight), [state[name] for name in self._rule.moments]
            new = self._rule([master, weight.grad.float(), *moments], self._step)
            # The results become the state, which saves a copy of each, unless something else writes to one.
            taken = {weight.data_ptr(), weight.grad.data_ptr()}
            for name, value in zip(("master", *self._rule.moments), new, strict=True):
                if name in state:
                    state[name] = value.clone() if value.data_ptr() in taken else value
                    taken.add(value.data_ptr())
            weight.copy_(new[0])

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        state = {name: torch.zeros_like(weight, dtype=torch.float32) for name in self._rule.moments}
        return state if weight.dtype == torch.float32 else {"master": weight.detach().float(), **state}


class CompiledRule(EagerRule):
    """It writes in place, which the compiler makes one pass that allocates nothing."""

    def __init__(self, rule: PlainRule, weights: Sequence[Tensor]) -> None:
        super().__init__(rule, weights)
        self._tensors = [(weight.detach(), weight.grad, state) for weight, state in self.state.items()]
        self._scalars, self._for_each_element = split_at_step(rule, weights[0].device)
        self._compiled_update = compiled(self._update)

    def step(self) -> None:
        self._step += 1
        self._compiled_update(self._scalars(self._step))

    def _update(self, scalars: list[Tensor]) -> None:
        for weight, grad, state in self._tensors:
            assert grad is not None
            targets = [state.get("master", weight), *(state[name] for name in self._rule.moments)]
            # Copies let the function return or change its arguments, and stay in registers. torch 2.13 drops
            # a `clone` here even if the original is then overwritten, so each is negated twice instead.
            master, *moments = (target.neg().neg() for target in targets)
            new = self._for_each_element(*scalars, master, grad.to(torch.float32, copy=True), *moments)
            for target, value in zip(targets, new, strict=True):
                target.copy_(value)
            if "master" in state:
                weight.copy_(new[0])
