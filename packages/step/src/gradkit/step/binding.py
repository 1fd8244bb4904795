"""Tying a composed optimizer to its parameters and their buffers, again whenever those change."""

from collections.abc import Sequence

from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import is_dtensor, layout_of
from gradkit.grad_buffers.internal import Buffers, buffers_of
from gradkit.step.plan import Plan, buffers_among
from gradkit.step.rules.rule import Group, Rule
from gradkit.step.shard import Shard, shards_of
from gradkit.step.stages.sequence import StageSequence
from gradkit.step.state.loading import restored, saved_in_memory


class Binding:
    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._extents: dict[int, list[int] | None] = {}  # by the id of a parameter: what its state is for
        self._plan: Plan | None = None
        self._stages: StageSequence | None = None  # that the plan was checked for

    def add_group(self, optimizer: Optimizer, rule: Rule, stages: StageSequence) -> None:
        """Checks the optimizer's last group alone, so that adding many takes linear time."""
        self._check_count(optimizer, len(self._rules) + 1)
        shards = shards_of(optimizer.param_groups[-1], len(self._rules))
        _check_whole(rule, stages, shards)
        _claim(optimizer, buffers_among(shards))
        self._extents.update((id(shard.parameter), shard.extent) for shard in shards)
        self._rules.append(rule)

    def forget_plan(self) -> None:
        self._plan = None

    def plan(self, optimizer: Optimizer, stages: StageSequence) -> Plan:
        if (
            self._plan is None
            or stages is not self._stages
            or not self._plan.is_current(optimizer.param_groups)
        ):
            self._plan, self._stages = self._bind(optimizer, stages), stages
        return self._plan

    def _bind(self, optimizer: Optimizer, stages: StageSequence) -> Plan:
        self._check_count(optimizer, len(self._rules))
        pairs = enumerate(zip(self._rules, optimizer.param_groups, strict=True))
        groups = [
            Group(rule, shards_of(options, number), stages.entries) for number, (rule, options) in pairs
        ]
        shards, has_state = (
            [shard for group in groups for shard in group.shards],
            any(optimizer.state.values()),
        )
        for group in groups:
            _check_whole(group.rule, stages, group.shards)
        for shard in shards if has_state else ():
            if self._extents.get(id(shard.parameter)) not in (None, shard.extent):
                raise StateError(
                    f"The buffers of {shard.name} now shard it differently from its optimizer state. Call "
                    "consolidate_state_dict() before changing them, and load that into a new optimizer."
                )
        _claim(optimizer, buffers_among(shards))
        optimizer.state.update(  # buffers that came late take their share of the state so far
            {
                shard.parameter: restored(
                    group, shard, options, saved_in_memory(shard, whole, (), is_cut=False)
                )
                for group, options in zip(groups, optimizer.param_groups, strict=True)
                for shard in group.shards
                if self._extents.get(id(shard.parameter), shard.extent) != shard.extent
                and (whole := optimizer.state.get(shard.parameter))
            }
        )
        self._extents = {id(shard.parameter): shard.extent for shard in shards}
        return Plan(groups)

    @staticmethod
    def _check_count(optimizer: Optimizer, count: int) -> None:
        if len(optimizer.param_groups) != count:
            raise StateError("param_groups was given or lost a group directly. Use add_param_group().")


def _check_whole(rule: Rule, stages: StageSequence, shards: Sequence[Shard]) -> None:
    for shard in shards if rule.needs_whole or stages.needing_matrices else ():
        if not (shard.is_cut_by_buffers or layout_of(shard.parameter).cuts):
            continue
        by_tensors = "Build its buffers with split='tensors'" if shard.is_cut_by_buffers else None
        if rule.needs_whole and (by_tensors or not is_dtensor(shard.parameter)):
            raise ArgumentError(
                f"{rule.name} may need whole tensors, and {shard.name} is cut between ranks. "
                f"{by_tensors or 'Make it a DTensor'}; or, if {rule.name} treats "
                f"every element on its own, pass elementwise=True."
            )
        if stages.needing_matrices and shard.parameter.dim() > 1:
            way_out = by_tensors or "Drop whole_matrices, and reduce over shard.layout.cuts in the stage"
            raise ArgumentError(
                f"{stages.needing_matrices[0]} needs whole matrices, and {shard.name} is cut between "
                f"ranks. {way_out}."
            )


def _claim(optimizer: Optimizer, found: Sequence[Buffers]) -> None:
    def trained(by: Optimizer, buffers: Buffers) -> set[int]:
        return {id(p) for group in by.param_groups for p in group["params"] if buffers_of(p) is buffers}

    new = [buffers for buffers in found if optimizer not in buffers.optimizers]
    if any(
        trained(optimizer, each).isdisjoint(trained(other, each)) for each in new for other in each.optimizers
    ):
        raise ArgumentError(
            "Another optimizer already steps other parameters of these buffers, and each step "
            "consumes all their gradients. Use one optimizer with a group for each, or "
            "give each its own GradBuffers."
        )
    for buffers in new:
        buffers.weights.adopt()
        buffers.optimizers.add(optimizer)
