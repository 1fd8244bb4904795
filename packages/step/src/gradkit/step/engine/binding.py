"""Tying a composed optimizer to its parameters and their buffers, again whenever those change."""

import weakref
from collections.abc import Sequence
from itertools import compress

from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import any_rank, is_dtensor, layout_of
from gradkit.grad_buffers.internal import Buffers, Place, aliased_parameters
from gradkit.step.engine.offload import settle
from gradkit.step.engine.plan import Plan
from gradkit.step.engine.sequence import StageSequence
from gradkit.step.rules.foreign.rule import check_sharding, instances_of
from gradkit.step.rules.rule import (
    EXTRAS_OPTION,
    STAGES_OPTION,
    Group,
    Options,
    Rule,
    check_offload,
    members_of,
    shards_in,
)
from gradkit.step.shards.shard import Shard, buffers_among, shards_of
from gradkit.step.state.loading import restored, saved_in_memory
from gradkit.step.state.presenting import as_stored


class Binding:
    def __init__(self, optimizer: Optimizer, stages: StageSequence) -> None:
        self._optimizer, self.stages = weakref.proxy(optimizer), stages
        self.rules: list[Rule] = []
        self.names: dict[int, str] = {}  # by the id of a parameter, for those that nothing else names
        self._extents: dict[int, list[int] | None] = {}  # by the id of a parameter: what its state is for
        self._places: dict[int, tuple[Buffers, Place]] = {}  # likewise, of those that ZeRO shards
        self._plan: Plan | None = None

    def add_groups(self, rules: Sequence[Rule]) -> list[Group]:
        """Checks the optimizer's last groups alone, so that adding many takes linear time."""
        param_groups, groups = self._param_groups(len(self.rules) + len(rules)), []
        for number, rule in enumerate(rules, len(self.rules)):
            options = param_groups[number]
            groups.append(Group(rule, shards_of(options, number, rule.has_masters), self.stages.entries))
            check_apart(groups[-1:])
            rule.check(options, options["params"])
            check_offload(rule, options)
            self._check_whole(groups[-1])
        check_sharding(groups, [*self.rules, *rules], param_groups)
        for buffers in buffers_among(shards := shards_in(groups)):
            buffers.bind()
        self._remember(shards)
        self.rules += rules
        return groups

    def forget_plan(self) -> None:
        self._plan = None

    def plan(self) -> Plan:
        """Once sharding buffers have closed, all their ranks must ask for it."""
        if self._plan is None or not self._plan.is_current(self._optimizer.param_groups):
            self._plan = self._bind()
        return self._plan

    def groups_of_state(self) -> Sequence[Group]:
        """The shards that the state is for, even if their buffers have closed. It never communicates."""
        if not (left := self._left_places()):
            return self.plan().groups
        groups = self._groups()
        for rule, shards, _ in groups:
            shards[:] = [
                Shard(s.parameter, s.name, rule.has_masters, left.get(id(s.parameter)), offloads=s.offloads)
                for s in shards
            ]
        return groups

    def _bind(self) -> Plan:
        groups, stages = self._groups(), self.stages
        shards, param_groups, state = shards_in(groups), self._optimizer.param_groups, self._optimizer.state
        check_apart(groups)
        for group, options in zip(groups, param_groups, strict=True):
            check_offload(group.rule, options)
            self._check_whole(group)
        self._check_state_fits(shards)
        instances = instances_of(self.rules)
        for instance in instances:
            instance.is_sharded = False
        check_sharding(groups, self.rules, param_groups)
        for buffers in buffers_among(shards):
            buffers.bind()
        shares = {}  # buffers that came late take their share of the state so far
        for group, options, shard in members_of(groups, param_groups):
            has_moved = self._extents.get(id(shard.parameter), shard.extent) != shard.extent
            if has_moved and (whole := state.get(shard.parameter)):
                saved = saved_in_memory(shard, as_stored(whole), (), is_cut=False)
                shares[shard.parameter] = restored(group, shard, options, saved)
        state.update(shares)
        settle(groups, param_groups, state)
        self._extents, self._places = {}, {}
        self._remember(shards)
        for options in param_groups:  # torch's flat state dicts bring back only keys that are here
            options.pop(STAGES_OPTION, None)
            if stages.keep_state:
                options[STAGES_OPTION] = None
            if any(instance.has_extras for instance in instances):
                options[EXTRAS_OPTION] = None
        if stages.measures_contributions:
            for buffers in buffers_among(shards):
                buffers.measure_contributions()
        stages.watch_for_clips(shard.parameter for shard in shards)
        return Plan(groups)

    def _groups(self) -> list[Group]:
        pairs = zip(self.rules, self._param_groups(len(self.rules)), strict=True)
        return [
            Group(rule, shards_of(options, number, rule.has_masters, self.names), self.stages.entries)
            for number, (rule, options) in enumerate(pairs)
        ]

    def _remember(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._extents[id(shard.parameter)] = shard.extent
            if shard.buffers and shard.place and shard.team:  # without the view, which would hold the memory
                place = shard.place._replace(gradient=shard.place.gradient._replace(local=None))
                self._places[id(shard.parameter)] = shard.buffers, place

    def _left_places(self) -> dict[int, Place]:
        return {key: place for key, (buffers, place) in self._places.items() if buffers.closed}

    def _check_state_fits(self, shards: Sequence[Shard]) -> None:
        """Only its owner knows whether a shard has state, and all ranks must refuse."""
        left = self._left_places()
        for team in dict.fromkeys(place.team for place in left.values() if place.team):
            members = [s for s in shards if id(s.parameter) in left and left[id(s.parameter)].team == team]
            misfits = [
                bool(self._optimizer.state.get(s.parameter)) and self._extents[id(s.parameter)] != s.extent
                for s in members
            ]
            for shard in compress(members, any_rank(team, misfits)):
                raise StateError(
                    f"The buffers of {shard.name} now shard it differently from its optimizer state. Call "
                    "consolidate_state_dict(), and load that into a new optimizer."
                )

    def _check_whole(self, group: Group) -> None:
        rule, needing_matrices = group.rule, self.stages.needing_matrices
        if not (rule.needs_whole or needing_matrices):
            return
        for shard in group.shards:
            if not (shard.is_cut_by_buffers or layout_of(shard.parameter).cuts):
                continue
            by_tensors = "Build its buffers with split='tensors'" if shard.is_cut_by_buffers else None
            if rule.needs_whole and (by_tensors or not is_dtensor(shard.parameter)):
                raise ArgumentError(
                    f"{rule.name} may need whole tensors, and {shard.name} is cut between ranks. "
                    f"{by_tensors or 'Make it a DTensor'}; or, if {rule.name} treats "
                    f"every element on its own, pass elementwise=True."
                )
            if needing_matrices and shard.parameter.dim() > 1:
                way_out = by_tensors or "Drop whole_matrices, and reduce over shard.layout.cuts in the stage"
                raise ArgumentError(
                    f"{needing_matrices[0]} needs whole matrices, and {shard.name} is cut between "
                    f"ranks. {way_out}."
                )

    def _param_groups(self, count: int) -> list[Options]:
        param_groups: list[Options] = self._optimizer.param_groups
        if len(param_groups) != count:
            raise StateError("param_groups was given or lost a group directly. Use add_param_group().")
        return param_groups


def check_apart(groups: Sequence[Group]) -> None:
    """Refuses weights that one update would write twice, where that loses one of the two."""
    shards = [(shard, rule.on_device or shard.needs_master) for rule, own, _ in groups for shard in own]
    firsts: dict[int, Shard] = {}
    for shard, _ in shards:
        if firsts.setdefault(id(shard.parameter), shard) is not shard:
            raise ArgumentError(f"{shard.name} is in its group twice. List a tied weight once.")
    for pair in aliased_parameters({str(at): shard.parameter for at, (shard, _) in enumerate(shards)}):
        (first, second), are_copied = zip(*(shards[int(at)] for at in pair), strict=True)
        if any(are_copied):
            raise ArgumentError(
                f"{first.name} and {second.name} are two parameters on one memory, as a tied weight is "
                "after load_state_dict(assign=True). Tie them again, or clone one of them."
            )
