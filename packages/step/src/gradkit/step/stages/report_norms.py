"""Per-group norms in the report."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import Parameters, distinct_tensors
from gradkit.kernels.internal import is_capturing
from gradkit.norms.internal import checked_order
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing

CHUNK_ELEMENTS = 1 << 25


@asks_before_writing
class ReportNorms:
    """Every `every` steps, reports "grad_norm/NAME", "weight_norm/NAME" and "update_norm/NAME" by group.

    Gradient norms are as scaled where the stage stands, and share the step's collective. The others are taken
    after the update, in one more. Update norms keep a copy of this rank's masters; `updates=False` spares it.
    """

    def __init__(
        self,
        groups: Mapping[str, Parameters],
        every: int = 1,
        norm_type: float | str = 2.0,
        *,
        updates: bool = True,
    ) -> None:
        if every < 1:
            raise ArgumentError(f"every must be 1 or more, not {every}.")
        self._groups = {name: distinct_tensors(group) for name, group in groups.items()}
        self._members = {parameter for group in self._groups.values() for parameter in group}
        self._every, self._norm_type, self._updates = every, norm_type, updates
        self._steps = 0
        self._names: list[str] | None = None
        self._before: dict[Tensor, Tensor] = {}
        self._grads: Gradients | None = None

    def prepare(self, grads: Gradients) -> None:
        if self._is_due:
            self._names = self._names or grads.all_names(self._groups)
            grads.expect_norms(self._groups, self._norm_type, names=self._names)

    def __call__(self, grads: Gradients) -> None:
        if not self._is_due:
            return
        self._grads = grads
        _report(grads, "grad_norm", grads.norms(self._groups, self._norm_type, names=self._names))
        if self._updates:
            for parameter, weight in self._weights(grads):
                if parameter not in self._before or self._before[parameter].shape != weight.shape:
                    self._before[parameter] = torch.empty_like(weight)
                self._before[parameter].copy_(weight)

    def after_step(self, skipped: Tensor) -> None:
        grads, self._grads = self._grads, None
        self._steps += 1
        if grads is None:
            return
        order = checked_order(self._norm_type)
        measured: dict[str, dict[Tensor, Tensor]] = {"weight_norm": {}}
        if self._updates:
            measured["update_norm"] = {}
        for weights in _in_chunks(self._weights(grads)):
            measured["weight_norm"] |= _norm_of_each(weights, order)
            if self._updates:
                updates = {p: self._before[p].sub_(now) for p, now in weights.items()}
                measured["update_norm"] |= _norm_of_each(updates, order)
        order = order or 1.0  # counts add up
        for norms in measured.values():
            grads.expect_norms(self._groups, order, names=self._names or [], of=norms)
        for kind, norms in measured.items():
            _report(grads, kind, grads.norms(self._groups, order, names=self._names, of=norms))

    def discard(self) -> None:
        self._grads = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = int(state["steps"])

    @property
    def _is_due(self) -> bool:
        return (self._steps + 1) % self._every == 0 or is_capturing()  # a replay cannot count

    def _weights(self, grads: Gradients) -> Iterator[tuple[Tensor, Tensor]]:
        return ((parameter, weight) for parameter, weight in grads.weights() if parameter in self._members)


def _in_chunks(weights: Iterable[tuple[Tensor, Tensor]]) -> Iterator[dict[Tensor, Tensor]]:
    """A narrow or offloaded master is read as an fp32 copy, and all of those may not fit the device."""
    chunk, elements = dict[Tensor, Tensor](), 0
    for parameter, weight in weights:
        if chunk and (elements >= CHUNK_ELEMENTS or weight.device != next(iter(chunk.values())).device):
            yield chunk
            chunk, elements = {}, 0
        if weight.numel():
            chunk[parameter], elements = weight, elements + weight.numel()
    if chunk:
        yield chunk


def _norm_of_each(tensors: dict[Tensor, Tensor], order: float) -> dict[Tensor, Tensor]:
    sums = kernels.power_sums([[tensor] for tensor in tensors.values()], order)
    return dict(zip(tensors, kernels.norm_from_power_sums(sums, order).unbind(), strict=True))


def _report(grads: Gradients, kind: str, norms: Mapping[str, Tensor]) -> None:
    for name, norm in norms.items():
        grads.report(f"{kind}/{name}", norm)
