"""What a stage is given: the step's gradients, as one logical vector."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.clip.internal import scale_gradients_
from gradkit.core import StateError
from gradkit.core.internal import (
    Axes,
    Gradient,
    MeshLike,
    Parameters,
    Values,
    distinct_tensors,
)
from gradkit.norms.internal import DOUBLE, agreed_names, check_declared, checked_order, wire_order
from gradkit.step.backward_hooks import BackwardHooks
from gradkit.step.decisions import Decisions
from gradkit.step.masters import precise_weight
from gradkit.step.plan import Plan
from gradkit.step.replicas import weights_by_replica
from gradkit.step.requests import Requests
from gradkit.step.rules.rule import Options
from gradkit.step.state.description import State
from gradkit.step.topology import Topology
from gradkit.step.views import Declared, Loans, ShardView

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
        state: MutableMapping[Any, State],
    ) -> None:
        super().__init__(topology.device)
        self._plan, self._gradients, self._topology = plan, gradients, topology
        self._param_groups, self._state = param_groups, state
        self._requests, self._loans = Requests(topology), Loans(revocable=True)
        self._declared: Declared = {}  # the state of the running stage
        self._dtype = torch.float32 if plan.dtypes().isdisjoint(DOUBLE) else torch.float64
        self._factor_of_grad_norm: float | Tensor | None = None
        # What `norms_around_reduction` lack of the factors, if a stage wants them, and whether that is final.
        self._unscaling: float | Tensor | None = None
        self._is_unscaled = False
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
        return BackwardHooks(self._plan.shards, hook)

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
            [places.get(id(p)) for p in distinct_tensors(groups.get(name, []))] for name in wire_order(names)
        ]

        own = weakref.proxy(self)

        def measured() -> list[list[Values]]:
            values: Sequence[Values] = own._gradients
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
