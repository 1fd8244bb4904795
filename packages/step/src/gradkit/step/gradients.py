"""What a stage is given: the step's gradients, as one logical vector."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from gradkit.clip.internal import scale_gradients_
from gradkit.core.internal import (
    Axes,
    Gradient,
    MeshLike,
    Parameters,
    Values,
    distinct_tensors,
    is_dtensor,
    streams_of,
)
from gradkit.norms.internal import DOUBLE, agreed_names, check_declared, checked_order, wire_order
from gradkit.step.capture import refuse_capture
from gradkit.step.decisions import Decisions
from gradkit.step.masters import precise_weight, write_back
from gradkit.step.plan import DEVICE_BATCH_ELEMENTS, Plan
from gradkit.step.requests import Requests
from gradkit.step.rules.rule import Decided, Options
from gradkit.step.shard import Shard
from gradkit.step.state.description import State, wide
from gradkit.step.topology import Topology
from gradkit.step.views import AfterUpdate, Declared, Loans, ShardView

_ALL = "all"


class Gradients(Decisions):
    """What a stage is given: the gradients of one step, as one logical vector.

    Reading methods may communicate, so every rank must make the same calls. None makes the host wait.

    `scale` and `skip_if` only record, and the update applies them in passing.
    """

    def __init__(
        self,
        plan: Plan,
        gradients: Sequence[Gradient],
        topology: Topology,
        param_groups: Sequence[Options],
        state: Mapping[Any, State],
    ) -> None:
        super().__init__(topology.device)
        self._plan, self._gradients, self._topology = plan, gradients, topology
        self._param_groups, self._state = param_groups, state
        self._requests, self._loans = Requests(topology), Loans(revocable=True)
        self._declared: Declared = {}  # the state of the running stage
        self._dtype = torch.float32 if plan.dtypes().isdisjoint(DOUBLE) else torch.float64
        self._factor_of_grad_norm: float | Tensor | None = None
        self._lent = False  # whether the running stage may write to the gradients
        self._is_foreign = False  # whether it is a user's, which may write to them without asking
        self._write_counts: list[int] | None = None  # from before such a stage, until they are compared
        self.expect_norm()

    def norm(self, norm_type: float | str = 2.0, *, dtype: torch.dtype | None = None) -> Tensor:
        """The global norm, as scaled so far: in fp32 or wider, or in `dtype`.

        In `torch.float64` it is finite whenever narrower gradients are.
        """
        self._forget_if_written()
        return self._scaled_norms(self._expect_norm(norm_type), self._factor, dtype)

    def norms(
        self,
        groups: Mapping[str, Parameters],
        norm_type: float | str = 2.0,
        *,
        names: Iterable[str] | None = None,
        of: Mapping[Tensor, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The global norm of each group of parameters' gradients, as scaled so far.

        `names` is as for `grad_norms`. `of` measures other tensors instead, shaped as in `weights()`.
        """
        names = self.all_names(groups) if names is None else list(names)
        self._forget_if_written()
        key = self._expect_norms(groups, norm_type, names, of)
        norms = self._scaled_norms(key, self._factor if of is None else 1.0)
        self._requests.forget(key)  # asked again, the same mappings may hold something else
        return dict(zip(wire_order(names), norms.unbind(), strict=True))

    def all_names(self, names: Iterable[str]) -> list[str]:
        """The names of all ranks, where pipeline stages have different groups. The hosts exchange them."""
        return agreed_names(names, None, self._topology.participants)

    def sum(self, value: Tensor | float, *, over: Axes | MeshLike | None = None) -> Tensor:
        """The fp64 sum of a small tensor or a number over the data-parallel ranks, or those of `over`."""
        if not self._requests.has_norms:  # they travel with the sum
            self._forget_if_written()
        return self._requests.sum(value, self._topology.data_parallel(over))

    def ranks(self, over: Axes | MeshLike | None = None) -> int:
        """How many ranks `sum` adds up."""
        return self._topology.data_parallel(over).size

    @property
    def averaged(self) -> bool | None:
        """Whether the gradients are a mean over those ranks or a sum. None if no buffers say."""
        return self._topology.averaged

    @property
    def pipeline_stages(self) -> int:
        """How many ranks lie along the pipeline: 1 without one."""
        pipeline = self._topology.participants.pipeline
        return pipeline.size if pipeline else 1

    # In its `prepare`, a stage can say what it will ask for. All of that then travels in one collective.

    def expect_norm(self, norm_type: float | str = 2.0) -> None:
        """Announces a later `norm`. What stages announce in `prepare` travels in one collective."""
        self._expect_norm(norm_type)

    def expect_norms(
        self,
        groups: Mapping[str, Parameters],
        norm_type: float | str = 2.0,
        *,
        names: Iterable[str],
        of: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """For a later `norms` of these very objects."""
        self._expect_norms(groups, norm_type, list(names), of)

    def expect_sum(self, value: Tensor) -> None:
        """For a later `sum` of this very tensor."""
        self._requests.expect_sum(value)

    def tensors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Applies the pending factor, and yields `(parameter, local gradient)` for those that have one.

        The gradients carry their layouts and may be changed in place.
        """
        return iter(
            [(view.parameter, view.grad) for view in self.shards(every=True) if view.grad is not None]
        )

    def shards(self, *, every: bool = False) -> list[ShardView]:
        """Applies the pending factor, and returns the shards that this rank is about to update.

        With `every`, it lists all parameters, also those with no gradient or with no elements on this rank.
        """
        self._lend_gradients()
        shards = self._plan.shards
        chosen = (
            range(len(shards))
            if every
            else self._updated(i for i, s in enumerate(shards) if not s.is_elsewhere)
        )
        return self._views(chosen, self._declared, self._loans, self._gradients)

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `(parameter, the elements that this rank updates)`, in fp32 or wider, to be read only."""
        for shard in self._plan.shards:
            state = self._state[shard.parameter]
            is_trained = shard.parameter.requires_grad or state  # a frozen one is not worth a copy
            yield shard.parameter, precise_weight(shard, state) if is_trained else shard.weight.detach()

    def _updated(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if self._gradients[index].local is not None]

    def _views(
        self, indices: Iterable[int], declared: Declared, loans: Loans, gradients: Sequence[Gradient]
    ) -> list[ShardView]:
        shards, numbers, state = self._plan.shards, self._plan.group_numbers, self._state
        return [
            ShardView(
                shards[i],
                gradients[i],
                self._param_groups[numbers[i]],
                state[shards[i].parameter],
                declared,
                loans,
            )
            for i in indices
        ]

    def _lend_gradients(self) -> None:
        self._report_grad_norm()
        self._apply_factor()
        self._lent = True

    def _forget_if_lent(self) -> None:
        # This follows the calls alone, never which gradients a rank has, so all ranks measure again together.
        if self._lent:
            self._requests.forget_norms()

    def _forget_if_written(self) -> None:
        self._forget_if_lent()
        counts, direct = self._write_counts, self._plan.direct_writes
        if counts is None:
            return
        if self._requests.has_norms and direct.happened_since(counts, self._topology.participants.teams):
            self._report_grad_norm()
            self._requests.forget_norms()
        self._write_counts = direct.counts() if self._is_foreign else None

    def _expect_norm(self, norm_type: float | str) -> tuple[Any, ...]:
        key = (checked_order(norm_type), _ALL)
        self._requests.expect_norms(key, key[0], lambda: [self._gradients])
        return key

    def _expect_norms(
        self,
        groups: Mapping[str, Parameters],
        norm_type: float | str,
        names: list[str],
        of: Mapping[Tensor, Tensor] | None,
    ) -> tuple[Any, ...]:
        check_declared(groups, names)
        places = {id(parameter): index for index, parameter in enumerate(self._plan.parameters)}
        members = [
            [places.get(id(p)) for p in distinct_tensors(groups.get(name, []))] for name in wire_order(names)
        ]

        def measured() -> list[list[Values]]:
            values: Sequence[Values] = self._gradients
            if of is not None:
                values = [Values(owner, of.get(owner), layout, start) for owner, _, layout, start in values]
            return [[values[index] for index in group if index is not None] for group in members]

        # The key must repeat on all ranks or on none, so it does not look at this rank's members.
        key = (checked_order(norm_type), id(groups), id(of))
        self._requests.expect_norms(key, key[0], measured, keep=(groups, of))
        return key

    def _scaled_norms(
        self, key: tuple[Any, ...], factor: float | Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        norms = self._requests.norms(key)
        norms = norms[0] if key[1] is _ALL else norms
        if key[0] != 0 and (isinstance(factor, Tensor) or factor != 1):
            norms = norms * (factor.abs() if isinstance(factor, Tensor) else abs(factor))
        return norms.to(dtype or self._dtype, copy=True)

    def _apply_factor(self) -> None:
        factor, self._factor = self._factor, 1.0
        if not isinstance(factor, Tensor) and factor == 1:
            return
        factor, in_place, widened = self._scalar(factor, torch.float64), [], {}
        for index, (shard, gradient) in enumerate(zip(self._plan.shards, self._gradients, strict=True)):
            local = gradient.local
            if local is None or local.element_size() > 2 or shard.stays_narrow:
                in_place.append(gradient)
            else:  # unscaling would underflow fp16, and round bf16 once more
                dense = local.layout is torch.strided
                wide = shard.widened(local, factor.to(local.device)) if dense else local.float() * factor
                widened[index] = gradient._replace(local=wide)
        if widened:
            self._gradients = [widened.get(index, each) for index, each in enumerate(self._gradients)]
        scale_gradients_(in_place, factor)

    def _report_grad_norm(self) -> None:
        factor, self._factor_of_grad_norm = self._factor_of_grad_norm, None
        if factor is not None:
            self._report["grad_norm"] = self._scaled_norms(self._expect_norm(2.0), factor)


class StepGradients(Gradients):
    """The optimizer's side of what the stages record and write."""

    share_left_by_clips: Tensor | None = None  # of the norm, if error feedback has to follow it

    def run(self, stage: Callable[[Gradients], object], declared: Declared) -> None:
        self._declared, direct = declared, self._plan.direct_writes
        self._is_foreign = not getattr(stage, "__module__", "").startswith("gradkit.")  # ours would ask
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
                refuse_capture(
                    self.device, "A replay could not skip this optimizer's update. Use FusedAdamW."
                )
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
