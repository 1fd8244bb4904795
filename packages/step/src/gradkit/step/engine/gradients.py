"""The gradients of one step, from the end of the reduction through the stages to the update."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.clip.internal import scale_gradients_
from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import (
    Axes,
    Gradient,
    MeshLike,
    Parameters,
    Values,
    distinct_tensors,
    local_tensor,
)
from gradkit.kernels.internal import never_traced, refuse_capture
from gradkit.norms.internal import DOUBLE, agreed_names, check_declared, checked_order, sending_order
from gradkit.step.engine.after_update import AfterUpdate, AfterUpdates
from gradkit.step.engine.requests import Requests, sums_around_reduction
from gradkit.step.engine.topology import Topology
from gradkit.step.engine.views import Declared, ShardView, StageAccess, Viewer
from gradkit.step.rules.rule import FactorAndSkip
from gradkit.step.shards.replicas import weights_by_replica
from gradkit.step.shards.shard import Shard, precise_weight
from gradkit.step.torch_private import gathered_copies

_ALL = "all"


class Gradients:
    """What a stage is given: the gradients of one step, as one logical vector.

    Reading methods may communicate, so every rank must make the same calls. None makes the host wait.

    `scale` and `skip_if` only record, and the update applies them in passing.
    """

    def __init__(self, viewer: Viewer, gradients: Sequence[Gradient], topology: Topology) -> None:
        self._viewer, self._plan, self._gradients, self._topology = viewer, viewer.plan, gradients, topology
        self._factor: float | Tensor = 1.0
        self._skip: Tensor | None = None
        self._stale_residuals: Tensor | None = None
        self._report: dict[str, Tensor] = {}
        self._requests, self._access = Requests(topology), StageAccess(can_undo=True)
        self._declared: Declared = {}  # the state of the running stage
        self._dtype = torch.float32 if self._plan.dtypes().isdisjoint(DOUBLE) else torch.float64
        self._factor_of_grad_norm: float | Tensor | None = None
        # What `norms_around_reduction` lack of the factors, if a stage wants them, and whether that is final.
        self._unscaling: float | Tensor | None = None
        self._is_unscaled = False
        self._are_exposed = False  # to the running stage, which may then write to them
        self._may_write_unasked = False  # as a user's stage may, through `.grad`
        self._write_counts: list[int] | None = None  # from before such a stage, until they are compared
        self.expect_norm()

    @property
    def device(self) -> torch.device:
        """Where norms, sums and reports live."""
        return self._topology.device

    @property
    def skipping(self) -> Tensor:
        """Whether a stage so far has asked to skip the step."""
        return self._scalar(False, torch.bool) if self._skip is None else self._skip

    def scale(self, factor: float | Tensor) -> None:
        """Multiplies the gradients by a factor that is the same on every rank."""
        factor = self._scalar(factor, torch.float64) if isinstance(factor, Tensor) else float(factor)
        self._factor = self._factor * factor

    def skip_if(self, condition: bool | Tensor) -> None:
        """Leaves weights and optimizer state as they are if the condition, the same on every rank, holds."""
        if condition is not False:
            self._skip = self._either(self._skip, condition)

    def clear_residuals_if(self, condition: bool | Tensor) -> None:
        """Drops what an int8 wire still owes, because the next gradients will have another scale."""
        self._stale_residuals = self._either(self._stale_residuals, condition)

    def report(self, name: str, value: float | Tensor) -> None:
        """Puts a number in the optimizer's `report`."""
        plain = torch.as_tensor(value, device="cpu").dtype if not isinstance(value, Tensor) else value.dtype
        self._report[name] = self._scalar(value, plain).clone()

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
        return dict(zip(sending_order(names), norms.unbind(), strict=True))

    def norms_around_reduction(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a stage with `needs_norms_around_reduction = True`: `(before, after, count)`, in fp64.

        The gradient is the sum of `count` contributions, one from each rank for each backward that
        communicated. `before` is the L2 norm of all of them side by side, and `after` that of their sum. Both
        are unscaled as far as the stages have come, and never clipped. They leave out what is tied, partial,
        or not in buffers that reduce over all data-parallel ranks. They share the step's collective.
        """
        if self._unscaling is None:
            raise StateError("Only a stage with needs_norms_around_reduction = True gets those norms.")
        norms, counts = self._requests.measured()
        factor = self._unscaling if self._is_unscaled else self._unscaling * self._factor
        before, after = (norms * factor).abs().unbind()
        return before, after, counts[0]

    def watch_backward(self, hook: Callable[[str, Tensor], object]) -> object:
        """Calls `hook(name, gradient)` on each gradient that autograd makes here, before any reduction.

        That lasts from now until the result is dropped. The hook must not write to the gradient.
        """
        return _BackwardHooks(self._plan.shards, hook)

    def replicas(self) -> dict[str, list[tuple[str, Tensor]]]:
        """The names and local values of the model's weights, to be read only, under labels.

        Ranks that have the same label should have the same bits under it, in the same order.
        """
        return weights_by_replica(self._plan.shards, self._topology.participants)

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
        views = self.shards(every=True)
        return iter([(view.parameter, view.grad) for view in views if view.grad is not None])

    def shards(self, *, every: bool = False) -> list[ShardView]:
        """Applies the pending factor, and returns the shards that this rank is about to update.

        With `every`, it lists all parameters, also those with no gradient or with no elements on this rank.
        """
        self._expose_gradients()
        indices = [
            index
            for index, shard in enumerate(self._plan.shards)
            if every or not (shard.is_elsewhere or self._gradients[index].local is None)
        ]
        return self._viewer.views(indices, self._gradients, self._declared, self._access)

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `(parameter, the elements that this rank updates)`, in fp32 or wider, to be read only."""
        for shard in self._plan.shards:
            state = self._viewer.state[shard.parameter]
            is_trained = shard.parameter.requires_grad or state  # a frozen one is not worth a copy
            yield shard.parameter, precise_weight(shard, state) if is_trained else shard.weight.detach()

    def _scalar(self, value: float | Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=dtype, device=self.device)
        if value.numel() != 1:
            raise ArgumentError(
                f"A stage passed a tensor of shape {tuple(value.shape)} where one number belongs."
            )
        if value.requires_grad or value.dim():
            value = value.detach().reshape(())
        fits = value.dtype == dtype and value.device == self.device  # each operation costs microseconds
        return value if fits else value.to(self.device, dtype, non_blocking=value.is_cpu)

    def _either(self, so_far: Tensor | None, condition: bool | Tensor) -> Tensor:
        return self._scalar(condition, torch.bool) | (False if so_far is None else so_far)

    def _expose_gradients(self) -> None:
        self._report_grad_norm()
        for buffers in self._plan.buffers:
            buffers.widen()
        self._gradients = self._plan.relisted(self._gradients)
        self._apply_factor()
        self._are_exposed = True

    def _forget_if_exposed(self) -> None:
        # This follows the calls alone, never which gradients a rank has, so all ranks measure again together.
        if self._are_exposed:
            self._requests.forget_norms()

    def _forget_if_written(self) -> None:
        self._forget_if_exposed()
        counts, direct = self._write_counts, self._plan.direct_writes
        if counts is None:
            return
        if self._requests.has_norms and direct.happened_since(counts, self._topology.participants.teams):
            self._report_grad_norm()
            self._requests.forget_norms()
        self._write_counts = direct.counts() if self._may_write_unasked else None

    def _expect_norm(self, norm_type: float | str) -> tuple[Any, ...]:
        key = (checked_order(norm_type), _ALL)
        own = weakref.proxy(self)  # a request that is never answered must not form a cycle
        self._requests.expect_norms(key, key[0], lambda: [own._gradients])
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
            [places.get(id(p)) for p in distinct_tensors(groups.get(name, []))]
            for name in sending_order(names)
        ]

        own = weakref.proxy(self)

        def measured() -> list[list[Values]]:
            values: Sequence[Values] = own._gradients
            if of is not None:
                values = [Values(owner, of.get(owner), layout, start) for owner, _, layout, start in values]
            return [[values[index] for index in group if index is not None] for group in members]

        # The key must repeat on all ranks or on none, so it does not look at this rank's members.
        key = (checked_order(norm_type), id(groups), id(of))
        self._requests.expect_norms(key, key[0], measured, keep=(groups, of), of_gradients=of is None)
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
        if self._unscaling is not None and not self._is_unscaled:
            self._unscaling = self._unscaling * factor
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
    """With what only the engine does to them: running the stages, and the update."""

    share_left_by_clips: Tensor | None = None  # of the norm, if error feedback has to follow it
    _scalers_skip: Tensor | None = None

    @property
    def pending_factor(self) -> float | Tensor:
        """What the gradients' memory still lacks."""
        return self._factor

    def is_skipped_by_a_stage(self) -> bool:
        """The host waits for it, if any may have asked. A GradScaler's skip does not count."""
        return self._skip is not self._scalers_skip and bool(self.skipping) and not self._scalers_skip

    def take_scripts_factor(self, may_defer: bool) -> None:
        """One by which the script has scaled all the gradients waits for the update, as a stage's does."""
        plan = self._plan
        only = plan.only_buffers(self._gradients) if may_defer else None
        for buffers, numbers in plan.numbers.items():
            self.scale(buffers.open_to_step(numbers, takes_factor=only is not None))
        if only is None or not only.are_unaltered:
            self._gradients = plan.relisted(self._gradients)  # applying a factor may have moved them
        elif self._topology.is_only(only):
            has_all = len(plan.numbers[only]) == len(only.members)
            self._requests.note_unaltered(
                not only.is_sharded, (2.0, _ALL), only.known_norm if has_all else None
            )

    def unscale(self, scale: Tensor | None, overflows: Tensor | None) -> None:
        if scale is not None:
            self.scale(1 / scale.double())
        if overflows is not None:
            self.skip_if(overflows > 0)
            self._scalers_skip = self._skip

    def run(self, stage: Callable[[Gradients], object], declared: Declared, may_write_unasked: bool) -> None:
        self._declared, self._may_write_unasked = declared, may_write_unasked
        direct = self._plan.direct_writes
        if self._may_write_unasked:
            self._write_counts, grads = self._write_counts or direct.counts(), direct.grads()
            stage(self)
            direct.check_same(grads)
        else:
            stage(self)
        self._access.end_stage()
        self._forget_if_exposed()
        self._declared, self._are_exposed = {}, False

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
        skip, (plan, param_groups, state) = self._skip, self._viewer
        self._access.undo_if(skip)
        self._access.put_back()
        if not plan.on_device:  # then the host has to look at the flag, and the factor costs a pass
            if skip is not None:
                refuse_capture("A replay could not skip this optimizer's update. Use FusedAdamW.")
            if skip is not None and skip:
                plan.update(param_groups, state, [None] * len(plan.shards), FactorAndSkip(skip=skip))
                return
            self.run(Gradients._expose_gradients, {}, may_write_unasked=False)
        pending = FactorAndSkip(self._factor, skip if plan.on_device else None)
        watch = AfterUpdates(hooks, self._viewer, self._gradients, pending) if hooks else None
        plan.update(param_groups, state, plan.locals_of(self._gradients), pending, watch)

    def take_back(self) -> None:
        """Undoes what stages wrote to their state, after an error."""
        self._access.undo_if(self._scalar(True, torch.bool))
        self._access.put_back()


class _BackwardHooks:
    """They see each gradient before buffers, DDP or FSDP2 take it, and are removed when this object goes."""

    def __init__(self, shards: Sequence[Shard], hook: Callable[[str, Tensor], object]) -> None:
        copies = gathered_copies([shard.parameter for shard in shards])
        for shard in shards:
            if (leaf := copies.get(id(shard.parameter), shard.parameter)).requires_grad:
                weakref.finalize(self, leaf.register_hook(_showing(shard.name, hook)).remove)


def _showing(name: str, hook: Callable[[str, Tensor], object]) -> Callable[[Tensor | None], None]:
    def show(gradient: Tensor | None) -> None:
        if gradient is not None:
            hook(name, local_tensor(gradient).detach())

    return never_traced(show)
