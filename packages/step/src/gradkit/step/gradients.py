"""What a stage is given: the step's gradients, as one logical vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.clip.internal import scale_gradients_
from gradkit.core.internal import (
    Axes,
    Gradient,
    Layout,
    MeshLike,
    Parameters,
    attach_layout,
    distinct_tensors,
)
from gradkit.norms.internal import DOUBLE, agreed_names, check_declared, checked_order, wire_order
from gradkit.step.decisions import Decisions
from gradkit.step.exchange import Exchange
from gradkit.step.part import Part, State
from gradkit.step.topology import Topology

_ALL = "all"


class Gradients(Decisions):
    """What a stage is given: the gradients of one step, as one logical vector.

    Reading methods may communicate, so every rank must make the same calls. None makes the host wait.

    `scale` and `skip_if` only record, and the update applies them in passing.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        gradients: Sequence[Gradient],
        topology: Topology,
        state: Mapping[Any, State],
    ) -> None:
        super().__init__(topology.device)
        self._parts, self._gradients, self._topology, self._state = parts, list(gradients), topology, state
        self._exchange = Exchange(topology)
        self._dtype = (
            torch.float64 if any(part.parameter.dtype in DOUBLE for part in parts) else torch.float32
        )
        self._factor_of_grad_norm: float | Tensor | None = None
        self._lent = False  # whether the running stage may write to the gradients
        self.expect_norm()

    def norm(self, norm_type: float | str = 2.0) -> Tensor:
        """The global norm, as scaled so far."""
        self._forget_if_lent()
        return self._scaled_norms(self._expect_norm(norm_type), self._factor)[0]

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
        self._forget_if_lent()
        key = self._expect_norms(groups, norm_type, names, of)
        norms = self._scaled_norms(key, self._factor if of is None else 1.0)
        self._exchange.forget(key)  # asked again, the same mappings may hold something else
        return dict(zip(wire_order(names), norms.unbind(), strict=True))

    def all_names(self, names: Iterable[str]) -> list[str]:
        """The names of all ranks, where pipeline stages have different groups. The hosts exchange them."""
        return agreed_names(names, None, self._topology.participants)

    def sum(self, value: Tensor | float, *, over: Axes | MeshLike | None = None) -> Tensor:
        """The fp64 sum of a small tensor or a number over the data-parallel ranks, or those of `over`."""
        return self._exchange.sum(value, self._topology.data_parallel(over))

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
        self._exchange.expect_sum(value)

    def tensors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Applies the pending factor, and yields `(parameter, local gradient)` for those that have one.

        The gradients carry their layouts and may be changed in place.
        """
        return iter(
            [(g.owner, _with_layout(g.local, g.layout)) for g in self.shards() if g.local is not None]
        )

    def shards(self) -> list[Gradient]:
        """As `tensors`, with more detail: `(owner, local, layout, start)` for every parameter.

        `local` is None where there is no gradient. With `start`, it is a flat run of the owner's memory.
        """
        self._report_grad_norm()
        self._apply_factor()
        self._lent = True
        return list(self._gradients)

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `(parameter, the elements that this rank updates)`, in fp32 or wider, to be read only."""
        for part in self._parts:
            is_trained = part.parameter.requires_grad and part.weight.numel()
            yield (
                part.parameter,
                part.precise_weight(self._state[part.parameter]) if is_trained else part.weight,
            )

    def _forget_if_lent(self) -> None:
        # This follows the calls alone, never which gradients a rank has, so all ranks measure again together.
        if self._lent:
            self._exchange.forget_norms()

    def _expect_norm(self, norm_type: float | str) -> tuple[Any, ...]:
        key = (checked_order(norm_type), _ALL)
        self._exchange.expect_norms(key, key[0], lambda: [self._gradients])
        return key

    def _expect_norms(
        self,
        groups: Mapping[str, Parameters],
        norm_type: float | str,
        names: list[str],
        of: Mapping[Tensor, Tensor] | None,
    ) -> tuple[Any, ...]:
        check_declared(groups, names)
        places = {id(part.parameter): index for index, part in enumerate(self._parts)}
        members = [
            [places.get(id(p)) for p in distinct_tensors(groups.get(name, []))] for name in wire_order(names)
        ]

        def measured() -> list[list[Gradient]]:
            gradients = (
                self._gradients
                if of is None
                else [g._replace(local=of.get(g.owner)) for g in self._gradients]
            )
            return [[gradients[index] for index in group if index is not None] for group in members]

        # The key must repeat on all ranks or on none, so it does not look at this rank's members.
        key = (checked_order(norm_type), id(groups), id(of))
        self._exchange.expect_norms(key, key[0], measured, keep=(groups, of), of_gradients=of is None)
        return key

    def _scaled_norms(self, key: tuple[Any, ...], factor: float | Tensor) -> Tensor:
        norms = self._exchange.norms(key)
        return (
            norms if key[0] == 0 else norms * (factor.abs() if isinstance(factor, Tensor) else abs(factor))
        ).to(self._dtype)

    def _apply_factor(self) -> None:
        factor, self._factor = self._factor, 1.0
        if not isinstance(factor, Tensor) and factor == 1:
            return
        factor, in_place = self._scalar(factor, torch.float64), []
        for index, (part, gradient) in enumerate(zip(self._parts, self._gradients, strict=True)):
            local = gradient.local
            if local is None or local.element_size() > 2:
                in_place.append(gradient)
            else:  # unscaling would underflow fp16, and round bf16 once more
                dense = local.layout is torch.strided
                wide = part.widened(local, factor.to(local.device)) if dense else local.float() * factor
                self._gradients[index] = gradient._replace(local=wide)
        scale_gradients_(in_place, factor)

    def _report_grad_norm(self) -> None:
        factor, self._factor_of_grad_norm = self._factor_of_grad_norm, None
        if factor is not None:
            self._report["grad_norm"] = self._scaled_norms(self._expect_norm(2.0), factor)[0]


def _with_layout(local: Tensor, layout: Layout) -> Tensor:
    view = local if local.is_sparse else local.detach()
    attach_layout(view, layout)
    return view


class StepGradients(Gradients):
    """The optimizer's side of what the stages recorded."""

    def end_stage(self) -> None:
        self._forget_if_lent()
        self._lent = False

    def mark_grad_norm(self) -> None:
        """The norm as scaled now is the one to report. It is taken when needed, to share a collective."""
        self._factor_of_grad_norm = self._factor

    def conclude(self) -> tuple[dict[str, Tensor], Tensor]:
        """The report, and whether error feedback must start afresh."""
        self._report_grad_norm()
        self._report["skipped"] = self.skipping
        return self._report, self._either(self._stale_residuals, ~self._report["grad_norm"].isfinite())

    def pending(self) -> tuple[list[Gradient], float | Tensor, Tensor | None]:
        """The gradients, the factor still to be applied to them, and the skip flag."""
        return self._gradients, self._factor, self._skip
