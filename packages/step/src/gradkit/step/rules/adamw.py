"""AdamW in one pass over each weight."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.kernels.internal import LeanTensors, PreparedAdamW
from gradkit.step.rules.rule import FactorAndSkip, Options, Rule, Update, Work
from gradkit.step.shards.description import (
    CODES,
    FORMAT_OPTIONS,
    MASTERS,
    SCALES,
    Description,
    Entry,
    Extent,
    State,
    check_formats,
    check_state,
    coded_moments,
    formats_of,
    is_lean,
    master_entries,
    moment_entries,
    rule_entries,
)
from gradkit.step.shards.shard import Shard, real_view

_MEAN, _VARIANCE, _PEAK, _STEP = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"
_MOMENTS = _MEAN, _VARIANCE, _PEAK
_DTYPE, _RANDOM_OFFSET = attrgetter("dtype"), attrgetter("random_offset")


class AdamW(Rule):
    name = "AdamW"
    on_device = True
    unsaved_options = FORMAT_OPTIONS

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        check_formats(options, {parameter.dtype for parameter in parameters})

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        master_dtype, moment_dtype = formats_of(options)
        entries = {_STEP: Entry(Extent.TENSOR, torch.float32)}
        for name in _MOMENTS[: 3 if options.get("amsgrad") else 2]:
            entries |= moment_entries(name, dtype, moment_dtype, is_signed=name == _MEAN)
        return {**entries, **master_entries(dtype, master_dtype)}

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        names = {*rule_entries(saved), *coded_moments(saved)}
        coupled = options.get("weight_decay") and not options.get("decoupled_weight_decay", True)
        are_integers = getattr(saved.get(_MEAN), "dtype", None) == torch.int8  # codes without their scales
        if coupled or are_integers or (names and not {_STEP, _MEAN, _VARIANCE} <= names):
            raise ArgumentError(
                f"The saved state of {shard.name}, {sorted(saved)}, is not AdamW's. "
                "Use the class that saved it."
            )
        return saved

    def prepare(self, shards: Sequence[Shard]) -> Update:
        calls: dict[object, PreparedAdamW] = {}

        def update(options: Options, work: Work, pending: FactorAndSkip) -> None:
            # Most steps are as the last, which the kernel's own check finds sooner than sorting would.
            formats = formats_of(options)
            call = calls.get((None, formats, work.weights[0].dtype) if work.shards else None)
            if call and self._launch(call.repeat, options, work, pending, Work.stored):
                return
            for kind, alike in _by_kind(work).items():
                check_formats(options, [dtype := alike.weights[0].dtype])
                declared = self.declare(options, dtype)
                for shard, state in zip(alike.shards, alike.states, strict=True):
                    check_state(shard.name, state, declared, _MEAN, dtype)
                call = calls.setdefault((kind, formats, dtype), PreparedAdamW(lean=is_lean(options, dtype)))
                self._launch(call, options, alike, pending, Work.column)

        return update

    def _launch(
        self,
        call: Callable[..., Any],
        options: Options,
        work: Work,
        pending: FactorAndSkip,
        read: Callable[[Work, str, Entry], list[Tensor]],
    ) -> Any:
        dtype, device = work.weights[0].dtype, work.weights[0].device
        state = {name: read(work, name, entry) for name, entry in self.declare(options, dtype).items()}
        steps, weights, grads = state.pop(_STEP), work.weights, work.grads
        if dtype.is_complex and read is Work.column:
            weights, grads = list(map(real_view, weights)), list(map(real_view, grads))
            state = {name: list(map(real_view, column)) for name, column in state.items()}
        lr, (beta1, beta2) = options["lr"], map(float, options["betas"])
        lr = lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
        means, variances, peaks = (state.get(name) or state.get(name + CODES) for name in _MOMENTS)
        masters = next((state[name] for name in MASTERS.values() if name in state), None)
        columns: Any = weights, grads, means, variances, steps, masters, peaks
        tensors = kernels.AdamWTensors(*columns)
        if is_lean(options, dtype):
            scales = [state.get(name + SCALES) for name in _MOMENTS]
            tensors = LeanTensors(
                **vars(tensors), origins=list(map(_RANDOM_OFFSET, work.shards)), scales=scales
            )
        return call(
            tensors,
            kernels.AdamWSettings(
                lr, beta1, beta2, options["eps"], options["weight_decay"], options["maximize"]
            ),
            pending.on(device),
        )


def _by_kind(work: Work) -> dict[object, Work]:
    """The shards that can share a launch."""
    traits: list[list[Any]] = [
        list(map(_DTYPE, work.weights)),
        list(map(_DTYPE, work.grads)),
        list(map(Tensor.get_device, work.weights)),
    ]
    if work.shards and all(trait.count(trait[0]) == len(trait) for trait in traits):
        return {None: work}
    kinds = list(zip(*traits, strict=True))
    return {kind: work.where([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)}
