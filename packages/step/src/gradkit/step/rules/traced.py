"""A rule that is one pass over each weight, made from a function."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.kernels.internal import (
    Formula,
    Kernel,
    PreparedUpdate,
    UpdateTensors,
    check_trace,
    checked_option,
    traced_kernel,
)
from gradkit.step.rules.rule import STEP, FactorAndSkip, KernelRule, Options, Update, Work
from gradkit.step.shards.description import (
    CODES,
    MASTERS,
    SCALES,
    Entry,
    check_formats,
    formats_of,
    is_lean,
    wide,
)
from gradkit.step.shards.shard import Shard, real_view

_DTYPE, _RANDOM_OFFSET = attrgetter("dtype"), attrgetter("random_offset")


class TracedRule(KernelRule):
    """It takes a complex number for two real ones."""

    @abstractmethod
    def formula(self, options: Options) -> Formula: ...

    def moments(self, options: Options) -> Mapping[str, bool]:
        return self.formula(options).moments

    def counts_steps(self, options: Options) -> bool:
        return self.formula(options).counts_steps

    def kernel(self, options: Options, weight: Tensor) -> Kernel:
        """For weights like this one."""
        formula = self.formula(options)
        return traced_kernel(
            formula, {name: checked_option(name, options[name], weight) for name in formula.options}
        )

    def prepare(self, shards: Sequence[Shard]) -> Update:
        calls: dict[object, PreparedUpdate] = {}

        def update(options: Options, work: Work, pending: FactorAndSkip) -> None:
            # Most steps are as the last, which the kernel's own check finds sooner than sorting would.
            formula = self.formula(options)
            form = formula, formats_of(options)
            call = calls.get((None, form, work.weights[0].dtype) if work.shards else None)
            if call and self._launch(call.repeat, options, work, pending, Work.stored):
                return
            for kind, alike in _by_kind(work).items():
                dtype = alike.weights[0].dtype
                check_formats(options, [dtype])
                self.check_states(options, alike)
                new = PreparedUpdate(list(map(repr, formula.moments)), lean=is_lean(options, dtype))
                self._launch(calls.setdefault((kind, form, dtype), new), options, alike, pending, Work.column)

        return update

    def _launch(
        self,
        call: Callable[..., Any],
        options: Options,
        work: Work,
        pending: FactorAndSkip,
        read: Callable[[Work, str, Entry], list[Tensor]],
    ) -> Any:
        weights, grads, first = work.weights, work.grads, work.weights[0]
        kernel = self.kernel(options, first)
        state = {name: read(work, name, entry) for name, entry in self.declare(options, first.dtype).items()}
        if first.is_complex() and read is Work.column:
            weights, grads = list(map(real_view, weights)), list(map(real_view, grads))
            state = {name: list(map(real_view, column)) for name, column in state.items()}
        offsets = list(map(_RANDOM_OFFSET, work.shards)) if is_lean(options, first.dtype) else ()
        tensors = update_tensors(weights, grads, state, list(self.moments(options)), offsets)
        return call(tensors, kernel, pending.on(first.device))


class UsersRule(TracedRule):
    """`fused_optimizer` makes a subclass for each function."""

    own_formula: Formula
    checked: set[object]  # the programs that agree with the function, alone and with a new group's numbers

    def formula(self, options: Options) -> Formula:
        return self.own_formula

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        super().check(options, parameters)
        for dtype in {parameter.dtype for parameter in parameters} or {torch.float32}:
            if not dtype.is_floating_point:
                raise ArgumentError(
                    f"{self.name} updates real weights, and one is {dtype}. Put it in a group with "
                    "optimizer_class=FusedAdamW, or store torch.view_as_real() of it."
                )
            program, numbers = self.own_formula.bound(options, wide(dtype))
            self._check_once(
                options, wide(dtype), (program, *(n for n in numbers if not isinstance(n, Tensor)))
            )
            self.checked.add(program)

    def updating(
        self, options: Options, work: Work, pending: FactorAndSkip
    ) -> AbstractContextManager[object]:
        """Options that have changed may lead to a branch that is refused."""
        dtype = wide(work.weights[0].dtype) if work.weights else torch.float32
        self._check_once(options, dtype, self.own_formula.bound(options, dtype)[0])
        return nullcontext()

    def _check_once(self, options: Options, dtype: torch.dtype, key: object) -> None:
        if key not in self.checked:
            check_trace(self.own_formula, options, dtype)
            self.checked.add(key)


def update_tensors(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[str, list[Tensor]],
    moments: Sequence[str],
    random_offsets: Sequence[int],
) -> UpdateTensors:
    """`state` has each declared entry of the weights."""
    masters = next((state[name] for name in MASTERS.values() if name in state), None)
    stored = [state.get(name) or state[name + CODES] for name in moments]
    scales = [state[name + SCALES] for name in moments if name + SCALES in state]
    return UpdateTensors(weights, grads, masters, stored, state.get(STEP), scales, random_offsets)


def _by_kind(work: Work) -> dict[object, Work]:
    """The shards that can share a launch. It may run in every step, and `map` runs no Python."""
    traits: list[list[Any]] = [
        list(map(_DTYPE, work.weights)),
        list(map(_DTYPE, work.grads)),
        list(map(Tensor.get_device, work.weights)),
    ]
    if work.shards and all(trait.count(trait[0]) == len(trait) for trait in traits):
        return {None: work}
    kinds = list(zip(*traits, strict=True))
    return {kind: work.where([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)}
