"""The optimizer's side of what stages are given: running them, and then the update."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from gradkit.core.internal import (
    is_dtensor,
    streams_of,
)
from gradkit.kernels.internal import refuse_capture
from gradkit.step.around_reduction import sums_around_reduction
from gradkit.step.gradients import Gradients
from gradkit.step.masters import precise_weight, write_back
from gradkit.step.plan import DEVICE_BATCH_ELEMENTS
from gradkit.step.rules.rule import Decided
from gradkit.step.shard import Shard
from gradkit.step.state.description import wide
from gradkit.step.views import AfterUpdate, Declared, Loans


class StepGradients(Gradients):
    share_left_by_clips: Tensor | None = None  # of the norm, if error feedback has to follow it
    _scalers_skip: Tensor | None = None

    @property
    def pending_factor(self) -> float | Tensor:
        """What the gradients' memory still lacks."""
        return self._factor

    def is_skipped_by_a_stage(self) -> bool:
        """The host waits for it, if any may have asked. A GradScaler's skip does not count."""
        return self._skip is not self._scalers_skip and bool(self.skipping) and not self._scalers_skip

    @property
    def were_clamped(self) -> bool:
        """By the script, through `.grad`."""
        return any(buffers.was_clamped(numbers) for buffers, numbers in self._plan.numbers.items())

    @property
    def were_clipped(self) -> bool:
        """Likewise, by value or by a factor."""
        return any(buffers.was_clipped(numbers) for buffers, numbers in self._plan.numbers.items())

    def take_scripts_factor(self, may_defer: bool) -> None:
        """One by which the script has scaled all the gradients waits for the update, as a stage's does."""
        plan = self._plan
        takes_factor = may_defer and len(plan.buffers) == 1 and not plan.loose
        for buffers, numbers in plan.numbers.items():
            self.scale(buffers.lend_to_step(numbers, takes_factor))

    def unscale(self, scale: Tensor | None, overflows: Tensor | None) -> None:
        if scale is not None:
            self.scale(1 / scale.double())
        if overflows is not None:
            self.skip_if(overflows > 0)
            self._scalers_skip = self._skip

    def run(self, stage: Callable[[Gradients], object], declared: Declared) -> None:
        self._declared, direct = declared, self._plan.direct_writes
        self._is_foreign = is_foreign(stage)
        if self._is_foreign:
            self._write_counts, grads = self._write_counts or direct.counts(), direct.grads()
            stage(self)
            direct.check_same(grads)
        else:
            stage(self)
        self._loans.end_stage()
        self._forget_if_lent()
        self._declared, self._lent = {}, False

    def mark_grad_norm(self) -> None:
        """The norm as scaled now is the one to report. It is taken when needed, to share a collective."""
        self._forget_if_written()
        self._factor_of_grad_norm = self._factor
        if self._unscaling is not None:
            self._unscaling, self._is_unscaled = self._unscaling * self._factor, True

    def expect_norms_around_reduction(self) -> None:
        """Before any stage, since one may write to the gradients."""
        self._unscaling = next((buffers.around_reduction().factor for buffers in self._plan.buffers), 1.0)
        self._requests.expect_measured(sums_around_reduction(self._topology))

    def conclude(self, after_clips: bool) -> dict[str, Tensor]:
        """The report, to which stages may still add."""
        self._report_grad_norm()
        if after_clips and any(buffers.has_residuals for buffers in self._plan.buffers):
            # What the wire still owes of a spike must not reach the next step unclipped.
            share = self.norm(dtype=torch.float64) / self._report["grad_norm"]
            self.share_left_by_clips = share.nan_to_num(1.0).clamp_(max=1.0)
        self._report["skipped"] = self.skipping
        return self._report

    def has_stale_residuals(self) -> Tensor:
        """Whether error feedback must start afresh."""
        return self._either(self._stale_residuals, self.skipping | ~self._report["grad_norm"].isfinite())

    def update(self, hooks: Sequence[AfterUpdate]) -> None:
        """Runs the plan, with the stages' `after_update` hooks on each batch."""
        skip, plan = self._skip, self._plan
        self._loans.revoke_if(skip)
        if not plan.on_device:  # then the host has to look at the flag, and the factor costs a pass
            if skip is not None:
                refuse_capture("A replay could not skip this optimizer's update. Use FusedAdamW.")
            if skip is not None and skip:
                plan.update(self._param_groups, self._state, [None] * len(plan.shards), Decided(skip=skip))
                return
            self.run(Gradients._lend_gradients, {})
        decided = Decided(self._factor, skip if plan.on_device else None)
        plan.update(
            self._param_groups,
            self._state,
            plan.locals_of(self._gradients),
            decided,
            functools.partial(self._watch, hooks, decided) if hooks else None,
        )

    @contextmanager
    def _watch(self, hooks: Sequence[AfterUpdate], decided: Decided, indices: list[int]) -> Iterator[None]:
        shards, state, gradients = self._plan.shards, self._state, cast(Any, self._gradients)
        updated = set(self._updated(indices))
        seen = [[i for i in indices if i in updated or self._is_seen_unused(i, hook)] for hook in hooks]
        for hook, own in zip(hooks, seen, strict=True):
            for key, entry in hook.declared.values():
                for shard in (shards[i] for i in own if entry.starts_as_weight):
                    shard.entry_in(state[shard.parameter], key, entry)
        indices, old_weights = sorted(set[int]().union(*seen)), {}
        for shard in (shards[i] for i in indices if any(hook.needs_old_weights for hook in hooks)):
            old = precise_weight(shard, state[shard.parameter])
            old_weights[shard] = old.to(wide(old.dtype), copy=True)
        if not self._plan.on_device:  # torch's optimizers may overwrite a gradient, as SGD does for Nesterov
            gradients = {i: gradients[i] for i in indices}
            gradients |= {i: gradients[i]._replace(local=gradients[i].local.clone()) for i in updated}
        yield
        for chunk in _in_chunks(indices, shards):
            loans = Loans(revocable=_may_be_set(decided.skip), after_update=True, factor=decided.factor)
            loans.old_weights = old_weights
            try:
                for hook, own in zip(hooks, seen, strict=True):
                    hook.hook(self._views(filter(chunk.__contains__, own), hook.declared, loans, gradients))
                    loans.end_stage()
            finally:
                loans.revoke_if(decided.skip)
                write_back(loans.weights, state)

    def _is_seen_unused(self, index: int, hook: AfterUpdate) -> bool:
        """A parameter that was always frozen gets no state."""
        parameter = self._plan.parameters[index]
        return hook.sees_unused and (parameter.requires_grad or bool(self._state.get(parameter)))

    def take_back(self) -> None:
        """Undoes what stages wrote to their state, after an error."""
        self._loans.revoke_if(self._scalar(True, torch.bool))


def is_foreign(stage: object) -> bool:
    """Whether it may use `.grad` without asking."""
    return not getattr(stage, "__module__", "").startswith("gradkit.")


def _may_be_set(flag: Tensor | None) -> bool:
    """A CPU can look without waiting, which saves copying all that a stage may write."""
    if type(flag) is Tensor and flag.is_cpu and streams_of(flag.device) is None:
        return bool(flag.tolist())
    return flag is not None


def _in_chunks(indices: list[int], shards: Sequence[Shard]) -> Iterator[set[int]]:
    """Without ZeRO a batch is the whole model. Ranks with slices of the same tensors cut it alike."""
    chunk, elements = set[int](), 0
    for index in indices:
        if elements >= DEVICE_BATCH_ELEMENTS:
            yield chunk
            chunk, elements = set(), 0
        chunk.add(index)
        shard = shards[index]
        is_alike = shard.team is None and (is_dtensor(shard.parameter) or not shard.slice_coordinates)
        elements += shard.parameter.numel() * is_alike
    yield chunk
