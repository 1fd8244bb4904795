"""The composed step: finish the reduction, run the stages, update, and gather the weights."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import StateError
from gradkit.core.internal import MeshLike, Participants, Pipeline, gradient_of
from gradkit.step.engine.binding import Binding
from gradkit.step.engine.capture import GraphGuard
from gradkit.step.engine.gradients import StepGradients
from gradkit.step.engine.models import Models
from gradkit.step.engine.offload import settle
from gradkit.step.engine.plan import Plan
from gradkit.step.engine.sequence import Stage, StageSequence
from gradkit.step.engine.topology import Topology
from gradkit.step.engine.unbuffered import discard_gradient
from gradkit.step.engine.views import Viewer
from gradkit.step.engine.weights import changing_weights
from gradkit.step.rules.choice import Chooser, Prebuilt, Request
from gradkit.step.rules.foreign.instance import Instance
from gradkit.step.rules.foreign.rule import instances_of, parts_by_instance
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards.shard import Shard
from gradkit.step.state.dicts import ComposedState, are_sharded, taken_over
from gradkit.step.torch_private import left_by_grad_scaler


@dataclass
class Callbacks:
    """What `compose` and the adapters plug in. Those that take an argument get the optimizer."""

    is_due: Callable[[], bool] | None = None  # if a framework says when accumulation is over
    report_skip: Callable[[Any, bool], object] | None = None  # to a framework
    after_new_group: Callable[[Any], object] | None = None
    check_unbuffered: Callable[[Sequence[Shard]], None] | None = None
    no_syncs: Sequence[Callable[[], AbstractContextManager[object]]] = ()  # of a DDP or FSDP2


class Engine:
    """What a `ComposedOptimizer` does behind torch's interface. `compose`, adapters and checkpoints use it.

    Groups and state stay in the optimizer, which owns the engine.
    """

    def __init__(
        self, optimizer: Optimizer, stages: Iterable[Stage], mesh: MeshLike | None, pipeline: Pipeline | None
    ) -> None:
        self._optimizer, self.mesh, self.pipeline = weakref.ref(optimizer), mesh, pipeline
        self.binding = Binding(optimizer, _sequence_for(stages, mesh, pipeline))
        self.chooser, self.saving, self.callbacks = Chooser(), ComposedState(), Callbacks()
        self.models, self.graph_guard = Models(), GraphGuard()
        self.arguments: Options = {}  # for the optimizer's class
        self.offloads = False  # the state of groups that do not say
        self.are_weights_replaced = False
        self.handed_out: weakref.ref[Any] | None = None  # the optimizer once more, as `compose` returns it
        self.kept: Instance | None = None  # the optimizer that `compose` was given, unless it is torch's own
        self.theirs: list[Callable[[], Any]] = []  # weakly, the optimizers whose attributes and hooks count
        self._mode = ""  # "train" or "eval", if the rules are known to be in it
        self._consumed: list[tuple[Tensor, torch.dtype]] = []  # who had a dense `.grad` outside buffers
        self._first_zeros: tuple[Tensor, weakref.ref[Tensor]] | None = None  # of the last step on zeros

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def stages(self) -> StageSequence:
        return self.binding.stages

    @property
    def is_sharded(self) -> bool:
        return are_sharded(self.groups_of_state())

    def plan(self) -> Plan:
        return self.binding.plan()

    def groups_of_state(self) -> Sequence[Group]:
        return self.binding.groups_of_state()

    def set_stages(self, stages: Iterable[Stage], mesh: MeshLike | None, pipeline: Pipeline | None) -> None:
        binding, sequence = self.binding, _sequence_for(stages, mesh, pipeline)
        binding.stages.release()
        binding.stages, self.mesh, self.pipeline = sequence, mesh, pipeline
        binding.forget_plan()
        sequence.bind(self.optimizer)

    def add_groups(self, requests: Sequence[Request]) -> None:
        """Gives rules to the groups that were added last."""
        earlier = instances_of(self.binding.rules) if self.theirs else []
        rules = self.chooser.rules_for(requests, earlier)
        groups, options = self.binding.add_groups(rules), [request.group for request in requests]
        self._mode, state = "", self.optimizer.state
        kept = [request.factory.optimizer for request in requests if isinstance(request.factory, Prebuilt)]
        for instance in instances_of(rules):
            if instance in earlier:  # its `add_param_group` may have made state for the whole parameters
                made = {shard.parameter: state.pop(shard.parameter, {}) for shard in groups[0].shards}
                state.update(taken_over(groups, options, made))
                instance.join(options[0])  # later groups come one at a time
            elif not any(instance.optimizer is each for each in kept):
                self.take_over(instance, groups, options)

    def take_over(self, instance: Instance, groups: Sequence[Group], options: Sequence[Options]) -> None:
        """For the optimizer that it keeps, `compose` calls this, once nothing can be refused any more."""
        state = self.optimizer.state
        state.update(taken_over(groups, options, instance.optimizer.state))
        instance.attach(groups, options, state)
        self.theirs.append(weakref.ref(instance.optimizer))

    def check_own_weights(self, action: str) -> None:
        if self.are_weights_replaced:
            raise StateError(
                f"The model holds other values in place of its weights, as inside WeightEMA.applied(), so "
                f"{action} would lose the trained ones. Leave that context first."
            )

    def is_due(self) -> bool:
        return self.callbacks.is_due is None or self.callbacks.is_due()

    def step(self, closure: Callable[[], Any] | None) -> Any:
        optimizer, callbacks = self.optimizer, self.callbacks
        self.check_own_weights("a step")
        self.stages.check_own(optimizer)
        loss = run_closure(closure)
        self.saving.placeholders.before_update(optimizer.state)
        with torch.no_grad():
            plan, stages = self.plan(), self.stages
            grads = self._finished_gradients(plan)
            self.saving.forget_whole()
            try:
                self.graph_guard.before_step(plan.groups, optimizer.param_groups, stages.stages)
                grads.take_scripts_factor(stages.may_defer_factor)
                grads.unscale(*left_by_grad_scaler(optimizer))
                stages.check_not_clipped(plan)
                stages.run(grads)
                report = grads.conclude(stages.clip)
                grads.update(stages.after_update)
            except Exception:
                grads.take_back()
                self._spend(plan, grads, is_complete=False)
                stages.discard()
                raise
            optimizer.report = report
            self.models.stop_seeking()
            if callbacks.report_skip is not None:
                callbacks.report_skip(optimizer, grads.is_skipped_by_a_stage())
            self._spend(plan, grads, is_complete=True)
            stages.after_step(report["skipped"])
        return loss

    def step_on_zeros(self, first: Tensor) -> None:
        """Makes the state appear. `first` is a parameter that torch's checkpoint code has given zeros."""
        self._first_zeros = first, weakref.ref(cast(Tensor, first.grad))
        optimizer = self.optimizer
        self.saving.placeholders.add(self.groups_of_state(), optimizer.param_groups, optimizer.state)

    def zero_grad(self, set_to_none: bool = True, instead: Callable[[], object] | None = None) -> None:
        """With `instead`, that drops the gradients, and the stages only hear of it."""
        if self._follows_step_on_zeros():  # then it means only the zeros that torch has put in `.grad`
            return Optimizer.zero_grad(self.optimizer)
        if not self.is_due():
            return None
        plan = self.plan()
        pending = [buffers.has_pending(numbers) for buffers, numbers in plan.numbers.items()]
        for table in plan.tables:
            if set_to_none:
                table.drop_spent()
            else:
                table.note_zeroed()
        # With none, what stages were told is for a backward that is still to come.
        self.stages.discard(any(pending) or any(gradient_of(p).local is not None for p in plan.unbuffered))
        if instead is None:
            self._drop_gradients(plan, set_to_none)
        else:
            instead()
        self._consumed = []

    def switch_mode(self, mode: str) -> None:
        """`train()` and `eval()` move the weights of schedule-free optimizers.

        Frameworks call `train()` for every batch, so a repeated call does nothing.
        """
        if mode != self._mode and any(rule.has_modes for rule in self.binding.rules):
            self.check_own_weights(f"{mode}()")
            param_groups, state = self.optimizer.param_groups, self.optimizer.state
            self.saving.placeholders.before_update(state)
            groups = self.groups_of_state()
            with changing_weights(
                [shard for group in groups if group.rule.has_modes for shard in group.shards]
            ):
                for instance, parts in parts_by_instance(groups, param_groups).items():
                    if instance.has_modes:
                        with instance.running(parts, state):
                            getattr(instance.optimizer, mode)()
            self.saving.forget_whole()
        self._mode = mode

    def after_load(self, plan: Plan) -> None:
        """All that was derived from the old state is stale."""
        self._mode = ""
        self.binding.forget_plan()
        settle(plan.groups, self.optimizer.param_groups, self.optimizer.state)
        self.graph_guard.retire_graphs()
        for buffers in plan.buffers:
            buffers.clear_residuals_if(True)

    def _finished_gradients(self, plan: Plan) -> StepGradients:
        plan.backward_watch.check()
        if plan.unbuffered and self.callbacks.check_unbuffered:
            self.callbacks.check_unbuffered(plan.shards)
        for table in plan.tables:
            table.before_step()
        for buffers, numbers in plan.numbers.items():
            buffers.begin_step(self, numbers)
            if not self.stages.may_defer_factor:  # a stage may reach `.grad` or `main_grad` unasked
                buffers.lay_out()
        gradients = plan.gradients()
        for buffers in plan.buffers:
            buffers.weights.adopt()
        if plan.topology is None or plan.unbuffered:  # whose layouts and devices may change
            plan.topology = Topology(gradients, plan.buffers, self.mesh, self.pipeline)
        viewer = Viewer(plan, self.optimizer.param_groups, self.optimizer.state)
        return StepGradients(viewer, gradients, plan.topology)

    def _spend(self, plan: Plan, grads: StepGradients, is_complete: bool) -> None:
        """The next backward starts afresh."""
        for buffers, numbers in plan.numbers.items():
            if buffers.has_residuals:
                buffers.clear_residuals_if(grads.has_stale_residuals() if is_complete else True)
                if is_complete and grads.share_left_by_clips is not None:
                    buffers.scale_residuals(grads.share_left_by_clips)
            buffers.end_step(self, numbers, grads.pending_factor)
        self._consumed = [
            (p, g.dtype) for p in plan.unbuffered if (g := p.grad) is not None and not g.is_sparse
        ]
        tables = {id(table.parameter): table for table in plan.tables}
        for parameter in plan.unbuffered:
            if id(parameter) in tables:
                tables[id(parameter)].spend()
            else:
                discard_gradient(parameter)

    def _drop_gradients(self, plan: Plan, set_to_none: bool) -> None:
        for buffers, numbers in plan.numbers.items():
            buffers.zero_grad(numbers, set_to_none)
        if plan.unbuffered and not set_to_none:
            Optimizer.zero_grad(self.optimizer, set_to_none=False)
            for parameter, dtype in self._consumed:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter, dtype=dtype)
        for parameter in plan.unbuffered:
            if set_to_none or parameter.grad is None:
                discard_gradient(parameter)

    def _follows_step_on_zeros(self) -> bool:
        """torchtitan takes its zeros away itself, so the next `zero_grad()` may be the script's."""
        if self._first_zeros is None:
            return False
        (parameter, zeros), self._first_zeros = self._first_zeros, None
        return zeros() is not None and parameter.grad is zeros()


def run_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _sequence_for(stages: Iterable[Stage], mesh: MeshLike | None, pipeline: Pipeline | None) -> StageSequence:
    if mesh is not None:
        Participants.find((), mesh, pipeline)  # refuses a mesh that cannot work
    return StageSequence(stages)
