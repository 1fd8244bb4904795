"""Muon's work on each element of this rank's shards, before and after the orthogonalisation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import Descent, Momenta, PreparedMuon
from gradkit.step.rules.muon.exchange import Directions
from gradkit.step.rules.rule import FactorAndSkip, Options, Rule, Work
from gradkit.step.shards.description import CODES, MASTERS, SCALES

MOMENTUM, STEP = "momentum_buffer", "step"

Calls = defaultdict[object, PreparedMuon]


class Passes(NamedTuple):
    rule: Rule
    options: Options
    work: Work
    positions: Sequence[int | None]  # in `work`, of each of an exchange's parameters that has a gradient
    pending: FactorAndSkip
    calls: Calls

    def push(self, directions: Directions) -> None:
        for index, direction in directions.items():
            if self.positions[index] is None:
                direction.zero_()
        for call, work, state, own in self._by_kind(directions):
            momenta, origins = (
                state.get(MOMENTUM) or state[MOMENTUM + CODES],
                [s.random_offset for s in work.shards],
            )
            tensors = Momenta(
                work.grads, momenta, state.get(MOMENTUM + SCALES), own, state.get(STEP), origins
            )
            momentum, scalars = float(self.options["momentum"]), self.pending.on(own[0].device)
            call.push_momenta(tensors, momentum, self.options["nesterov"], scalars)

    def descend(self, directions: Directions) -> None:
        for call, work, state, own in self._by_kind(directions):
            masters = next((state[name] for name in MASTERS.values() if name in state), None)
            tensors = Descent(
                work.weights, masters, own, state.get(STEP), [s.random_offset for s in work.shards]
            )
            lr, scalars = self.options["lr"], self.pending.on(own[0].device)
            lr = lr.to(own[0].device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
            call.descend(tensors, lr, float(self.options["weight_decay"]), scalars.skip)
            if steps := tensors.steps:
                kernels.cast_scale_accumulate_(steps, [steps[0].new_ones(())] * len(steps), scalars.advance)

    def _by_kind(
        self, directions: Directions
    ) -> Iterator[tuple[PreparedMuon, Work, Mapping[str, list[Tensor]], list[Tensor]]]:
        work, kinds = self.work, dict[object, dict[int, Tensor]]()
        for index, direction in directions.items():
            if (at := self.positions[index]) is not None:
                kinds.setdefault((work.weights[at].dtype, work.grads[at].dtype), {})[at] = direction
        for kind, own in kinds.items():
            alike = Work._make([column[at] for at in own] for column in work)
            declared = self.rule.declare(self.options, alike.weights[0].dtype)
            state = {name: alike.column(name, entry) for name, entry in declared.items()}
            yield self.calls[id(directions), kind], alike, state, list(own.values())
