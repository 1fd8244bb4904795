"""Tying a composed optimizer to its parameters and their buffers, again whenever those change."""

from collections.abc import Sequence
from itertools import compress

from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import any_rank, is_dtensor, layout_of
from gradkit.grad_buffers.internal import Buffers, Place, sharing_memory
from gradkit.step.plan import Plan, buffers_among
from gradkit.step.rules.foreign.rule import check_sharding, instances_of
from gradkit.step.rules.rule import EXTRAS_OPTION, STAGES_OPTION, Group, Rule, members_of
from gradkit.step.shard import Shard, shards_of
from gradkit.step.stages.sequence import StageSequence
from gradkit.step.state.loading import restored, saved_in_memory
from gradkit.step.state.presenting import as_stored


class Binding:
    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.mode = ""  # "train" or "eval", if the rules are known to be in it
        self.are_weights_replaced = False
        self.names: dict[int, str] = {}  # by the id of a parameter, for those that nothing else names
        self._extents: dict[int, list[int] | None] = {}  # by the id of a parameter: what its state is for
        self._places: dict[int, tuple[Buffers, Place]] = {}  # likewise, of those that ZeRO shards
        self._plan: Plan | None = None
        self._stages: StageSequence | None = None  # that the plan was checked for

    def add_groups(self, optimizer: Optimizer, rules: Sequence[Rule], stages: StageSequence) -> list[Group]:
        """Checks the optimizer's last groups alone, so that adding many takes linear time."""
        self._check_count(optimizer, len(self.rules) + len(rules))
        groups = []
        for number, rule in enumerate(rules, len(self.rules)):
            options = optimizer.param_groups[number]
            groups.append(Group(rule, shards_of(options, number, rule.has_masters), stages.entries))
            check_apart(groups[-1:])
            rule.check(options, options["params"])
            _check_whole(rule, stages, groups[-1].shards)
        check_sharding(groups, [*self.rules, *rules], optimizer.param_groups)
        shards = [shard for group in groups for shard in group.shards]
        for buffers in buffers_among(shards):
            buffers.bind()
        self._remember(shards)
        self.rules += rules
        return groups

    def check_own_weights(self, action: str) -> None:
        if self.are_weights_replaced:
            raise StateError(
                f"The model holds other values in place of its weights, as inside WeightEMA.applied(), so "
                f"{action} would lose the trained ones. Leave that context first."
            )

    def forget_plan(self) -> None:
        self._plan = None

    def plan(self, optimizer: Optimizer, stages: StageSequence) -> Plan:
        """Once sharding buffers have closed, all their ranks must ask for it."""
        if (
            self._plan is None
            or stages is not self._stages
            or not self._plan.is_current(optimizer.param_groups)
        ):
            self._plan, self._stages = self._bind(optimizer, stages), stages
        return self._plan

    def groups_of_state(self, optimizer: Optimizer, stages: StageSequence) -> Sequence[Group]:
        """The shards that the state is for, even if their buffers have closed. It never communicates."""
        if not (left := self._left_places()):
            return self.plan(optimizer, stages).groups
        return [
            group._replace(
                shards=[
                    Shard(s.parameter, s.name, group.rule.has_masters, left.get(id(s.parameter)))
                    for s in group.shards
                ]
            )
            for group in self._groups(optimizer, stages)
        ]

    def _bind(self, optimizer: Optimizer, stages: StageSequence) -> Plan:
        groups = self._groups(optimizer, stages)
        shards = [shard for group in groups for shard in group.shards]
        check_apart(groups)
        for group in groups:
            _check_whole(group.rule, stages, group.shards)
        self._check_state_fits(optimizer, shards)
        instances = instances_of(self.rules)
        for instance in instances:
            instance.is_sharded = False
        check_sharding(groups, self.rules, optimizer.param_groups)
        for buffers in buffers_among(shards):
            buffers.bind()
        optimizer.state.update(  # buffers that came late take their share of the state so far
            {
                shard.parameter: restored(
                    group, shard, options, saved_in_memory(shard, as_stored(whole), (), is_cut=False)
                )
                for group, options, shard in members_of(groups, optimizer.param_groups)
                if self._extents.get(id(shard.parameter), shard.extent) != shard.extent
                and (whole := optimizer.state.get(shard.parameter))
            }
        )
        self._extents, self._places = {}, {}
        self._remember(shards)
        has_extras = any(instance.has_extras for instance in instances)
        for options in optimizer.param_groups:  # torch's flat state dicts bring back only keys that are here
            options.pop(STAGES_OPTION, None)
            options.update({STAGES_OPTION: None} if stages.keep_state else {})
            options.update({EXTRAS_OPTION: None} if has_extras else {})
        for buffers in buffers_among(shards) if stages.measures_contributions else ():
            buffers.measure_contributions()
        stages.watch_for_clips(shard.parameter for shard in shards)
        return Plan(groups)

    def _groups(self, optimizer: Optimizer, stages: StageSequence) -> list[Group]:
        self._check_count(optimizer, len(self.rules))
        return [
            Group(rule, shards_of(options, number, rule.has_masters, self.names), stages.entries)
            for number, (rule, options) in enumerate(zip(self.rules, optimizer.param_groups, strict=True))
        ]

    def _remember(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._extents[id(shard.parameter)] = shard.extent
            if shard.buffers and shard.place and shard.team:  # without the view, which would hold the memory
                place = shard.place._replace(gradient=shard.place.gradient._replace(local=None))
                self._places[id(shard.parameter)] = shard.buffers, place

    def _left_places(self) -> dict[int, Place]:
        return {key: place for key, (buffers, place) in self._places.items() if buffers.closed}

    def _check_state_fits(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        """Only its owner knows whether a shard has state, and all ranks must refuse."""
        left = self._left_places()
        for team in dict.fromkeys(place.team for place in left.values() if place.team):
            members = [s for s in shards if id(s.parameter) in left and left[id(s.parameter)].team == team]
            misfits = [
                bool(optimizer.state.get(s.parameter)) and self._extents[id(s.parameter)] != s.extent
                for s in members
            ]
            for shard in compress(members, any_rank(team, misfits)):
                raise StateError(
                    f"The buffers of {shard.name} now shard it differently from its optimizer state. Call "
                    "consolidate_state_dict(), and load that into a new optimizer."
                )

    @staticmethod
    def _check_count(optimizer: Optimizer, count: int) -> None:
        if len(optimizer.param_groups) != count:
            raise StateError("param_groups was given or lost a group directly. Use add_param_group().")


def check_apart(groups: Sequence[Group]) -> None:
    """Refuses weights that one update would write twice, where that loses one of the two."""
    shards = [(shard, rule.on_device or shard.needs_master) for rule, own, _ in groups for shard in own]
    firsts: dict[int, Shard] = {}
    for shard, _ in shards:
        if firsts.setdefault(id(shard.parameter), shard) is not shard:
            raise ArgumentError(f"{shard.name} is in its group twice. List a tied weight once.")
    for pair in sharing_memory({str(at): shard.parameter for at, (shard, _) in enumerate(shards)}):
        (first, second), are_copied = zip(*(shards[int(at)] for at in pair), strict=True)
        if any(are_copied):
            raise ArgumentError(
                f"{first.name} and {second.name} are two parameters on one memory, as a tied weight is "
                "after load_state_dict(assign=True). Tie them again, or clone one of them."
            )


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
