"""The composed step: finish the reduction, run the stages, update, and gather the weights."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import MeshLike, Participants, Pipeline, gradient_of
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels.internal import never_traced, untraced
from gradkit.step.binding import Binding
from gradkit.step.capture import GraphGuard
from gradkit.step.forwarding import Forwarding
from gradkit.step.loose import discard_gradient
from gradkit.step.models import Models
from gradkit.step.modes import switch_mode
from gradkit.step.momentum import OwnClassGroup, defaults_for_schedulers
from gradkit.step.plan import Plan, buffers_among
from gradkit.step.rules.adamw import FusedAdamW
from gradkit.step.rules.choice import Chooser, Kept, OptimizerFactory, Request, request_for
from gradkit.step.rules.foreign.extras import extras_of, load_extras
from gradkit.step.rules.foreign.instance import Instance
from gradkit.step.rules.foreign.rule import instances_of, parts_by_instance
from gradkit.step.rules.rule import Group
from gradkit.step.rules.standalone import run_closure
from gradkit.step.running_step import StepGradients
from gradkit.step.shard import Shard
from gradkit.step.stages.sequence import Stage, StageSequence
from gradkit.step.state.consolidation import consolidated_state, in_row_order
from gradkit.step.state.description import State
from gradkit.step.state.dicts import (
    RECORD,
    Record,
    check_record,
    complete_for_torch,
    load_state_dict,
    own_record,
    present,
    saved_stages,
    with_extras,
)
from gradkit.step.state.guard import are_sharded, guard
from gradkit.step.state.marking import marked, with_slices_marked
from gradkit.step.state.placeholders import Placeholders
from gradkit.step.step_on_zeros import optimizer_step, with_gradients
from gradkit.step.topology import Topology
from gradkit.step.torch_private import (
    Export,
    UnderGradScaler,
    check_can_compose,
    wanted_export,
    with_step_hooks,
)

_STEPS_OWN = {"optimizer_class", "elementwise", "master_dtype"}  # of the keys of a group


class ComposedOptimizer(Forwarding, UnderGradScaler, torch.optim.Optimizer):
    """Runs `stages` on the gradients, then updates this rank's shard of each weight with `optimizer_class`.

    It finds each parameter's `GradBuffers`, if any, and otherwise reads `.grad`. 16-bit weights get fp32
    masters, and weights that were changed from outside are adopted. The backward after a step starts afresh.

    Args:
        params: As for any torch optimizer, or a module. A group may have its own `optimizer_class`,
            `elementwise`, `master_dtype` and `moment_dtype`, and takes only those of `defaults` that its
            class has.
        optimizer_class: A torch optimizer that needs no closure, or a function that makes one from
            `(params, **options)`. One instance serves all its groups, and its attributes are found here too.
        stages: Callables `stage(grads)`, run in order.
        mesh, pipeline: As for `gradkit.norms.total_norm`.
        elementwise: Declares that the optimizer treats each element on its own, so that it may run on shards.
        defaults: For `optimizer_class`. If that has no `master_dtype`, then `master_dtype=None` gives it
            16-bit weights as they are, with no masters.

    Attributes:
        report: "grad_norm" (L2, unscaled, before clipping), "skipped", and what stages add: 0-d tensors of
            the last step.
        buffers: The `GradBuffers` that `compose` gave its model, or None.

    >>> from gradkit.step import ClipNorm
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = ComposedOptimizer([weight], torch.optim.SGD, stages=[ClipNorm(1.0)], lr=1.0)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.detach(), optimizer.report["grad_norm"]
    (tensor([-0.6000, -0.8000]), tensor(5.))
    """

    buffers: GradBuffers | None = None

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
        self.report: dict[str, Tensor] = {}
        # `compose` makes a second object with these attributes. The first lives as long as either.
        self._lasting = weakref.ref(self)
        self._handed_out: weakref.ref[ComposedOptimizer] | None = None
        self._models, self._graph_guard = Models(), GraphGuard()
        self._set_stages(stages, mesh, pipeline)
        self._report_skip: Callable[[ComposedOptimizer, bool], object] | None = None  # to a framework
        self._wrappers_no_sync: Sequence[Callable[[], AbstractContextManager[object]]] = ()
        self._is_due: Callable[[], bool] | None = None  # if a framework says when accumulation is over
        self._give_buffers: Callable[[ComposedOptimizer], object] | None = None  # to a group that comes later
        self._check_loose: Callable[[Iterable[Shard]], None] | None = None  # those that have none
        self._kept: Instance | None = None  # by `compose`, unless it is one of torch's
        self._factory, self._arguments, self._elementwise = optimizer_class, defaults, elementwise
        self._binding, self._chooser = Binding(), Chooser()
        self._requests: list[Request] | None = []  # the first groups, which get their rules together
        self._first_zeros: tuple[Tensor, weakref.ref[Tensor]] | None = None  # of the last step on zeros
        self._consolidated: dict[int, State] | None = None
        self._consolidated_for: tuple[int | None, ...] = ()  # its `to`, which every rank knows
        self._placeholders = Placeholders()
        self._consumed: list[tuple[Tensor, torch.dtype]] = []
        self._last_record: tuple[Record | None, Record] = None, {}  # as handed out, and as it was then
        if isinstance(params, torch.nn.Module):
            self._models.add(params)
            params = params.named_parameters()
        if (mesh is not None or pipeline is not None) and not isinstance(params, Tensor):
            params = list(params) or [{"params": []}]  # a pipeline stage with no weights still takes part
        super().__init__(params, {})
        check_can_compose(self)
        requests, self._requests = self._requests, None
        self._give_rules(requests)
        self.defaults = defaults_for_schedulers(self._chooser.first_defaults or {}, self.param_groups)
        self._plan()
        self._stages.bind(self)

    @property
    def stages(self) -> Sequence[Stage]:
        """The stages, in the order that they run."""
        return self._stages.stages

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The group may name its own `optimizer_class`, `elementwise` and `master_dtype`."""
        if not isinstance(param_group, dict):
            raise ArgumentError(f"A parameter group is a dict, not {type(param_group).__name__}.")
        # torch keeps the caller's dict. A class must stay out of ours, so that `weights_only` can load it.
        factory = param_group.get("optimizer_class", self._factory)
        kind = dict if factory is self._factory else OwnClassGroup
        group = kind(param_group) if param_group.keys() & _STEPS_OWN else param_group
        request = request_for(group, self._factory, self._arguments, self._elementwise)
        shown, self.defaults, count = self.defaults, {}, len(self.param_groups)
        try:
            super().add_param_group(group)
            if self._requests is None:
                self._give_rules([request])
            else:
                self._requests.append(request)
        except Exception:
            del self.param_groups[count:]
            raise
        finally:
            self.defaults = shown
        self._graph_guard.retire_graphs()
        if self._give_buffers is not None:
            self._give_buffers(self)

    @optimizer_step
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Runs the stages and updates the weights. All ranks must call it.

        `options` go to the `step` of an optimizer that `compose` has kept.
        """
        if options and (self._kept is None or self._kept.is_sharded):
            raise ArgumentError(
                f"step() got {', '.join(options)}. Only an optimizer of your own, given to compose() with "
                "zero_stage=0, can take more than a closure."
            )
        if self._is_due and not self._is_due():
            return None
        with self._kept.called_with(options) if self._kept else nullcontext(()) as results:
            loss = with_step_hooks(self._theirs, self._step, closure)
        return results[0] if results and loss is None else loss

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._binding.check_own_weights("a step")
        self._stages.check_own(self._lasting)
        loss = run_closure(closure)
        self._placeholders.before_update(self.state)
        with torch.no_grad():
            plan, stages = self._plan(), self._stages
            plan.backward_watch.check()
            if plan.loose and self._check_loose:
                self._check_loose(plan.shards)
            for buffers, numbers in plan.numbers.items():
                buffers.begin_step(self._binding, numbers)
            gradients = plan.gradients()
            for buffers in plan.buffers:
                buffers.weights.adopt()
            if plan.topology is None or plan.loose:  # whose layouts and devices may change
                plan.topology = Topology(gradients, plan.buffers, self._mesh, self._pipeline)
            grads = StepGradients(plan, gradients, plan.topology, self.param_groups, self.state)
            self._consolidated, self._consolidated_for = None, ()
            try:
                self._graph_guard.before_step(plan.groups, self.param_groups, stages.stages)
                grads.take_scripts_factor(stages.may_defer_factor)
                grads.unscale(*self._left_by_grad_scaler())
                stages.run(grads)
                report = grads.conclude(stages.clip)
                stages.update(grads)
            except Exception:
                grads.take_back()
                self._consumed = self._spend(plan, grads, is_complete=False)
                stages.discard()
                raise
            self.report = report
            self._models.stop_seeking()
            if self._report_skip is not None:
                self._report_skip(self, grads.is_skipped_by_a_stage())
            self._consumed = self._spend(plan, grads, is_complete=True)
            stages.after_step(report["skipped"])
        return loss

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, for this optimizer's parameters on this rank. After a step it is optional."""
        self._zero_with(lambda plan: self._drop_gradients(plan, set_to_none))

    @contextmanager
    @never_traced
    def no_sync(self) -> Iterator[None]:
        """Forward and backward passes inside only accumulate. Run a step's last one outside.

        It stands for the `no_sync` of its buffers, and for that of the DDP or FSDP2 that `compose` was given.
        """
        with ExitStack() as stack:
            for no_sync in (*self._wrappers_no_sync, *(buffers.no_sync for buffers in self._plan().buffers)):
                stack.enter_context(no_sync())
            yield

    def train(self) -> None:
        """Calls `train()` of optimizers that have it, as schedule-free ones do. Call it on all ranks."""
        self._switch_mode("train")

    def eval(self) -> None:
        """Likewise `eval()`. The weights are then those to evaluate, on every rank."""
        self._switch_mode("eval")

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with a record of which shard that is. It never communicates.

        Under ZeRO, `torch.save` refuses it, since the other shards would be lost. From
        `consolidate_state_dict()` until the next step, it is the whole state.
        """
        return self._state_dict(wanted_export(), self._consolidated, may_be_written=False)

    def shard_state_dict(self) -> dict[str, Any]:
        """This rank's state, for a file of its own. Every rank must save its one, and load that again."""
        return self._state_dict(None, None, may_be_written=True)

    def consolidate_state_dict(self, to: int | None = None) -> dict[str, Any] | None:
        """Returns the whole state, on the CPU of every rank or only of rank `to`.

        All ranks must call it. The result loads on any number of ranks.
        """
        self._consolidated, self._consolidated_for = self._consolidate(to), (to,)
        return None if self._consolidated is None else self.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this rank's own shard, a consolidated state, or that of the plain torch optimizer."""
        self._binding.check_own_weights("loading the optimizer")
        plan, record, stages = self._plan(), state_dict.get(RECORD), saved_stages(state_dict)
        if record is not None:
            # dcp.load fills a state dict in place, and writes one rank's record over every rank's.
            record = self._last_record[1] if record is self._last_record[0] else record
            check_record(record, plan.groups)
        stages_before = copy.deepcopy(self._stages.state_dict())
        try:
            if stages is not None:
                self._stages.load_state_dict(stages)
            load_state_dict(self, state_dict, plan.groups, record, self._placeholders)
        except Exception:
            self._stages.load_state_dict(stages_before)
            raise
        self._consolidated, self._consolidated_for = None, ()
        self._placeholders, self._binding.mode = Placeholders(), ""
        self._binding.forget_plan()
        self._graph_guard.retire_graphs()
        for instance in instances_of(self._binding.rules):
            instance.lender.release()
        load_extras(parts_by_instance(plan.groups, self.param_groups), self.state, with_extras(state_dict))
        for buffers in plan.buffers:
            buffers.clear_residuals_if(True)

    def __getstate__(self) -> dict[str, Any]:
        raise StateError("A ComposedOptimizer is tied to its buffers and cannot be copied. Use state_dict().")

    def _state_dict(
        self, export: Export | None, whole: dict[int, State] | None, may_be_written: bool
    ) -> dict[str, Any]:
        self._binding.check_own_weights("saving the optimizer beside them")
        groups = self._groups_of_state()  # first, since buffers that came late cut the state
        if export is not None:
            self._make_state()
            whole = (self._consolidate(export.to) or {}) if export.whole and are_sharded(groups) else None
        extras = extras_of(parts_by_instance(groups, self.param_groups), self.state)

        def complete(_: object, saved: dict[str, Any]) -> None:
            own = {number: state for number, state in saved["state"].items() if state}
            saved["state"] = (
                marked(groups, self.param_groups, own, may_be_written) if whole is None else dict(whole)
            )
            present(saved, [group.rule for group in groups], export is not None)
            if whole is None and not (export and export.whole):
                saved["state"] = with_slices_marked(groups, saved["state"])
            if export is not None:
                saved["state"] = saved["state"] if whole is None else in_row_order(saved["state"])
                self._placeholders.hand_out(saved, self.param_groups, self.state, export.on_cpu)
                return complete_for_torch(saved, self.param_groups, self._stages.state_dict(), extras)
            saved.update(extras)
            saved[RECORD] = own_record(groups, self._stages.state_dict(), whole is not None)
            self._last_record = saved[RECORD], copy.deepcopy({**saved[RECORD], "stages": None})
            if whole is None and not may_be_written and are_sharded(groups):
                guard(saved)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def _zero_with(self, zero: Callable[[Plan], object]) -> None:
        if self._follows_step_on_zeros():  # then it means only the zeros that torch has put in `.grad`
            return super().zero_grad()
        if self._is_due and not self._is_due():
            return None
        plan = self._plan()
        pending = [buffers.has_pending(numbers) for buffers, numbers in plan.numbers.items()]
        # With none, what stages were told is for a backward that is still to come.
        self._stages.discard(any(pending) or any(gradient_of(p).local is not None for p in plan.loose))
        zero(plan)
        self._consumed = []

    def _drop_gradients(self, plan: Plan, set_to_none: bool) -> None:
        for buffers, numbers in plan.numbers.items():
            buffers.zero_grad(numbers, set_to_none)
        if plan.loose and not set_to_none:
            super().zero_grad(set_to_none=False)
            for parameter, dtype in self._consumed:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter, dtype=dtype)
        for parameter in plan.loose:
            if set_to_none or parameter.grad is None:
                discard_gradient(parameter)

    def _spend(self, plan: Plan, grads: StepGradients, is_complete: bool) -> list[tuple[Tensor, torch.dtype]]:
        """Returns the parameters without buffers that had a dense `.grad`, and its dtype."""
        for buffers, numbers in plan.numbers.items():
            if buffers.has_residuals:
                buffers.clear_residuals_if(grads.has_stale_residuals() if is_complete else True)
                if is_complete and grads.share_left_by_clips is not None:
                    buffers.scale_residuals(grads.share_left_by_clips)
            buffers.end_step(self._binding, numbers, grads.pending_factor)
        consumed = [(p, g.dtype) for p in plan.loose if (g := p.grad) is not None and not g.is_sparse]
        for parameter in plan.loose:
            discard_gradient(parameter)
        return consumed

    def _rebind(self, stages: Iterable[Stage], mesh: MeshLike | None, pipeline: Pipeline | None) -> None:
        before = self._stages
        self._set_stages(stages, mesh, pipeline)
        before.release()
        self._stages.bind(self._lasting())

    def _set_stages(self, stages: Iterable[Stage], mesh: MeshLike | None, pipeline: Pipeline | None) -> None:
        if mesh is not None:
            Participants.find((), mesh, pipeline)
        self._stages, self._mesh, self._pipeline = StageSequence(stages), mesh, pipeline

    @property
    def _is_sharded(self) -> bool:
        return are_sharded(self._groups_of_state())

    def _plan(self) -> Plan:
        return self._binding.plan(self, self._stages)

    def _give_rules(self, requests: Sequence[Request]) -> None:
        """For the groups that were added last."""
        earlier = instances_of(self._binding.rules) if self._theirs else []
        rules = self._chooser.rules_for(requests, earlier)
        groups = self._binding.add_groups(self, rules, self._stages)
        self._binding.mode = ""
        options = [request.group for request in requests]
        for instance in instances_of(rules):
            if instance in earlier:  # later groups come one at a time
                instance.join(groups[0], options[0], self.state)
            elif not (isinstance(self._factory, Kept) and instance.optimizer is self._factory.optimizer):
                self._take_over(instance, groups, options)

    def _take_over(self, instance: Instance, groups: Sequence[Group], options: Sequence[Any]) -> None:
        """`compose` calls this itself, once nothing can be refused any more."""
        instance.attach(groups, options, self.state)
        self._their_references = [*self._their_references, weakref.ref(instance.optimizer)]

    def _make_state(self) -> None:
        self._placeholders.add(self._groups_of_state(), self.param_groups, self.state)

    def _step_on_zeros(self) -> None:
        first = with_gradients(self)[0]
        self._first_zeros = first, weakref.ref(cast(Tensor, first.grad))
        self._make_state()

    def _follows_step_on_zeros(self) -> bool:
        """torchtitan takes its zeros away itself, so the next `zero_grad()` may be the script's."""
        if self._first_zeros is None:
            return False
        (parameter, zeros), self._first_zeros = self._first_zeros, None
        return zeros() is not None and parameter.grad is zeros()

    def _groups_of_state(self) -> Sequence[Group]:
        return self._binding.groups_of_state(self, self._stages)

    def _consolidate(self, to: int | None) -> dict[int, State] | None:
        stages, groups = self._stages.state_dict(), self._groups_of_state()
        for buffers in buffers_among([shard for group in groups for shard in group.shards if shard.team]):
            buffers.meet_to_save()
        return consolidated_state(groups, self.param_groups, self.state, stages, to)

    @untraced
    def _switch_mode(self, mode: str) -> None:
        """Frameworks call `train()` for every batch, so a repeated call does nothing."""
        if mode != self._binding.mode and any(rule.has_modes for rule in self._binding.rules):
            self._binding.check_own_weights(f"{mode}()")
            self._placeholders.before_update(self.state)
            switch_mode(mode, self._groups_of_state(), self.param_groups, self.state)
            self._consolidated, self._consolidated_for = None, ()
        self._binding.mode = mode
