"""The composed step: finish the reduction, run the stages, update, and gather the weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import MeshLike, Participants, Pipeline, gradient_of, store_of
from gradkit.grad_buffers.internal import Store
from gradkit.step.collect import complete_gradients, discard_loose_gradient
from gradkit.step.fused_adamw import FusedAdamW, run_closure
from gradkit.step.gradients import StepGradients
from gradkit.step.loading import parts_of, restored_state
from gradkit.step.part import Part, State
from gradkit.step.stages.sequence import Stage, StageSequence
from gradkit.step.state_dicts import consolidated_state, load_state, own_record
from gradkit.step.topology import Topology
from gradkit.step.torch_private import SeesGradScaler, never_compiled
from gradkit.step.update import Group, update_weights
from gradkit.step.updaters import OptimizerFactory, Updater, accepted_by


class ComposedOptimizer(SeesGradScaler, torch.optim.Optimizer):
    """Runs `stages` on the gradients, then updates this rank's part of each weight with `optimizer_class`.

    It finds each parameter's `GradBuffers`, if any, and otherwise reads `.grad`. 16-bit weights get fp32
    masters, and weights that were changed from outside are adopted. `step()` always consumes the gradients.

    Args:
        params: As for any torch optimizer, or a module. A group may have its own `optimizer_class` and
            `elementwise`, and takes only those of `defaults` that its class has.
        optimizer_class: A torch optimizer that needs no closure, or a function that makes one from
            `(params, **options)`.
        stages: Callables `stage(grads)`, run in order.
        mesh, pipeline: As for `gradkit.norms.total_norm`.
        elementwise: Declares that the optimizer treats each element on its own, so that it may run on shards.

    Attributes:
        report: "grad_norm" (L2, unscaled, before clipping), "skipped", and what stages add: 0-d tensors of
            the last step.

    >>> from gradkit.step import ClipNorm
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = ComposedOptimizer([weight], torch.optim.SGD, stages=[ClipNorm(1.0)], lr=1.0)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.detach(), optimizer.report["grad_norm"]
    (tensor([-0.6000, -0.8000]), tensor(5.))
    """

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        optimizer_class: OptimizerFactory = FusedAdamW,
        *,
        stages: Iterable[Stage] = (),
        mesh: MeshLike | None = None,
        pipeline: Pipeline | None = None,
        elementwise: bool = False,
        **defaults: Any,
    ) -> None:
        if mesh is not None:
            Participants.find((), mesh, pipeline)
        self.report: dict[str, Tensor] = {}
        self._stages, self._mesh, self._pipeline = StageSequence(stages), mesh, pipeline
        self._factory, self._arguments, self._elementwise = optimizer_class, defaults, elementwise
        self._updaters: list[Updater] = []
        self._parts: list[list[Part]] = []
        self._consolidated: dict[int, State] | None = None
        params = params.named_parameters() if isinstance(params, torch.nn.Module) else params
        if (mesh is not None or pipeline is not None) and not isinstance(params, Tensor):
            params = list(params) or [{"params": []}]  # a pipeline stage with no weights still takes part
        super().__init__(params, {})
        self.defaults = dict(self._updaters[0].defaults)  # schedulers look here for momentum or betas

    @property
    def stages(self) -> Sequence[Stage]:
        """The stages, in the order that they run."""
        return self._stages.stages

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The group may name its own `optimizer_class` and `elementwise`."""
        if not isinstance(param_group, dict):
            raise ArgumentError(f"A parameter group is a dict, not {type(param_group).__name__}.")
        # torch keeps the caller's dict. A class must stay out of ours, so that `weights_only` can load it.
        group = dict(param_group) if param_group.keys() & {"optimizer_class", "elementwise"} else param_group
        factory = group.pop("optimizer_class", self._factory)
        elementwise = group.pop("elementwise", self._elementwise and factory is self._factory)
        arguments = self._arguments if factory is self._factory else accepted_by(factory, self._arguments)
        shown, self.defaults, count = self.defaults, {}, len(self.param_groups)
        try:
            super().add_param_group(group)
            self._updaters.append(Updater(factory, arguments, group, elementwise))
            group.update({**self._updaters[-1].defaults, **group})
            self._bind()
        except Exception:
            del self.param_groups[count:], self._updaters[count:]
            raise
        finally:
            self.defaults = shown

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs the stages, updates the weights and consumes the gradients. All ranks must call it."""
        loss = run_closure(closure)
        with torch.no_grad():
            parts = [part for group in self._current_parts() for part in group]
            stores = _stores(parts)
            gradients = complete_gradients([part.parameter for part in parts])
            for store in stores:
                store.weights.adopt()
            topology = Topology(gradients, stores, self._mesh, self._pipeline)
            grads = StepGradients(parts, gradients, topology, self.state)
            self._stages.run(grads)
            report, stale_residuals = grads.conclude()
            update_weights(
                list(map(Group, self.param_groups, self._updaters, self._parts)), grads, self.state, stores
            )
            self.report, self._consolidated = report, None
            for store in stores:
                store.clear_residuals_if(stale_residuals)
                store.zero()
            for part in parts:
                if part.store is None:
                    discard_loose_gradient(part.parameter)
            self._stages.after_step(report["skipped"])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards pending gradients. A step has already consumed its own."""
        parts = [part for group in self._current_parts() for part in group]
        dropped = [store.zero() for store in _stores(parts)]
        dropped += [gradient_of(part.parameter).local is not None for part in parts if part.store is None]
        if any(dropped):  # or what stages were told is for a backward that is still to come
            self._stages.discard()
        if not set_to_none:
            super().zero_grad(set_to_none=False)
        for part in parts:
            if part.store is None and (set_to_none or part.parameter.grad is None):
                discard_loose_gradient(part.parameter)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with a record of which shard that is. It never communicates.

        From `consolidate_state_dict()` until the next step, it is the whole state.
        """

        def complete(_: object, saved: dict[str, Any]) -> None:
            whole = self._consolidated is not None
            saved["state"] = (
                dict(self._consolidated or {}) if whole else {k: v for k, v in saved["state"].items() if v}
            )
            saved["gradkit"] = own_record(self._current_parts(), self._updaters, self._stages, whole)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def consolidate_state_dict(self, to: int | None = None) -> dict[str, Any] | None:
        """Returns the whole state, on the CPU of every rank or only of rank `to`.

        All ranks must call it. The result loads on any number of ranks.
        """
        self._consolidated = consolidated_state(self._current_parts(), self.state, to)
        return None if self._consolidated is None else self.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this rank's own shard, a consolidated state, or that of the plain torch optimizer."""
        parts = self._current_parts()
        load_state(self, state_dict, parts, self._updaters, self._stages)
        self._consolidated = None
        for store in _stores([part for group in parts for part in group]):
            store.clear_residuals_if(True)

    def __getstate__(self) -> dict[str, Any]:
        raise StateError("A ComposedOptimizer is tied to its buffers and cannot be copied. Use state_dict().")

    def _before_grad_scaler(self) -> None:
        if any(store_of(parameter) for group in self.param_groups for parameter in group["params"]):
            raise StateError(
                "GradScaler unscales `.grad`, which gradient buffers drain. Use the LossScale stage "
                "instead, or bf16, which needs no scaling."
            )

    def _current_parts(self) -> list[list[Part]]:
        """The parts, found again if buffers have come or gone, as when a framework builds them late."""
        unchanged = len(self._parts) == len(self.param_groups) and all(
            len(parts) == len(group["params"])
            and all(
                part.parameter is p and part.store is store_of(p)
                for part, p in zip(parts, group["params"], strict=True)
            )
            for parts, group in zip(self._parts, self.param_groups, strict=True)
        )
        if not unchanged:
            self._bind()
        return self._parts

    def _bind(self) -> None:
        if len(self._updaters) != len(self.param_groups):
            raise StateError("param_groups was given or lost a group directly. Use add_param_group().")
        groups = parts_of(self.param_groups)
        parts = [part for group in groups for part in group]
        for updater, group in zip(self._updaters, groups, strict=True):
            updater.check(group)
        for store in _stores(parts):
            self._claim(store)
        before = {id(part.parameter): part for group in self._parts for part in group}
        for part in parts:
            old = before.get(id(part.parameter), part)
            if old.extent not in (None, part.extent) and any(self.state.values()):
                raise StateError(
                    f"The buffers of {part.name} now shard it differently from its optimizer state. Call "
                    "consolidate_state_dict() before changing them, and load that into a new optimizer."
                )
        for store in _stores(parts):
            store.optimizers.add(self)
            store.weights.adopt()
        for part in parts:  # buffers that came late take their share of the state so far
            if before.get(id(part.parameter), part).extent != part.extent and part.parameter in self.state:
                self.state[part.parameter] = restored_state(
                    part, self.state[part.parameter], steps_on_device=False
                )
        for updater in self._updaters:
            updater.forget()
        self._parts = groups

    def _claim(self, store: Store) -> None:
        def trained_by(optimizer: torch.optim.Optimizer) -> set[int]:
            return {
                id(p) for group in optimizer.param_groups for p in group["params"] if store_of(p) is store
            }

        for other in store.optimizers:
            if other is not self and trained_by(self).isdisjoint(trained_by(other)):
                raise ArgumentError(
                    "Another optimizer already steps other parameters of these buffers, and each step "
                    "consumes all their gradients. Use one optimizer with a group for each, or "
                    "give each its own GradBuffers."
                )


def _stores(parts: Iterable[Part]) -> list[Store]:
    return [store for store in dict.fromkeys(part.store for part in parts) if store is not None]
