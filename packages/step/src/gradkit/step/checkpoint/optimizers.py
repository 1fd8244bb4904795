"""The optimizers' side of a checkpoint.

Everything is filed under parameter names, even a group's options and the stages' state. So it does not matter
which rank, optimizer or group has a parameter when it is loaded.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.contents import Contents
from gradkit.step.checkpoint.models import ModelState, labelled, listed
from gradkit.step.checkpoint.parameter_state import ParameterState
from gradkit.step.checkpoint.reader import Reader, comparable
from gradkit.step.engine.offload import settle
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.rules.choice import rule_of
from gradkit.step.rules.rule import Group, options_of
from gradkit.step.shards.shard import shards_of
from gradkit.step.state.dicts import RECORD

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")  # of this run, not of the saved one


class Loaded(NamedTuple):
    settings: dict[str, Any]  # a state dict with no parameter's state
    state: dict[Any, Any]  # to put in beside it


class OptimizerState:
    def __init__(self, optimizer: Optimizer, scope: str, models: ModelState, to_load: bool) -> None:
        self.optimizer, self.scope = optimizer, scope
        if to_load and isinstance(composed := _unwrapped(optimizer), ComposedOptimizer):
            # A save takes the shards of closed buffers, and a load the present ones.
            composed.gradkit_engine.plan()
        own = optimizer.state_dict()
        self._settings, self._record = {**own, "state": {}}, own.get(RECORD)
        if "param_groups" not in own or (own.get("state") and not (optimizer.state or self._record)):
            raise CheckpointError(
                f"{type(optimizer).__name__} does not keep its state as torch's optimizers do. Pass the "
                "optimizer that it wraps, or optimizer=None and its state_dict() in `extra`."
            )
        self._described = groups = _groups_of(optimizer, self._record)
        self._rules = [group.rule for group in groups]
        self._groups = [
            [ParameterState(group, options, shard, scope, models) for shard in group.shards]
            for group, options in zip(groups, optimizer.param_groups, strict=True)
        ]
        self._all = [each for group in self._groups for each in group]
        self.group_keys = _keys(self._all, "group")

    def save_into(self, contents: Contents) -> None:
        groups = zip(self.optimizer.param_groups, self._rules, self._groups, strict=True)
        for number, (group, rule, members) in enumerate(groups):
            options = {key: _plain(value) for key, value in rule.saved_options(options_of(group)).items()}
            saved = {"rule": rule.name, "options": options}
            contents.add_object(_keys(members, "group"), saved, f"An option of parameter group {number}")
        shared = {
            "stages": self._record["stages"] if self._record else {},
            "state": {k: v for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)},
            "other": {k: v for k, v in self._settings.items() if k not in ("state", "param_groups", RECORD)},
        }
        contents.add_object(_keys(self._all, "shared"), shared, "The state of the optimizer or of a stage")
        for each in self._all:
            each.save_into(contents, self.optimizer.state.get(each.parameter, {}))

    def read_settings(self, reader: Reader) -> Loaded:
        """All but the parameters' state, which it only checks."""
        if missing := [t.weight_key for t in self._all if not reader.versions(f"{t.keys[0]}/group")]:
            raise CheckpointError(
                f"The checkpoint has no state in {self.scope} for {listed(missing)}. Train those that "
                "were trained then, or pass optimizer=None to load only the weights."
            )
        groups = [self._read_group(reader, number) for number in range(len(self._groups))]
        settings = {**self._settings, "param_groups": groups}
        if not self._all:
            return Loaded(settings, {})
        if self._record:
            _check_stages_agreed(reader, f"{self._all[0].keys[0]}/shared")
        shared = _common(reader, self._all, "shared", "optimizers with different state")
        settings |= shared["other"]
        if self._record:
            if lost := shared["stages"].keys() - self._record["stages"].keys():
                raise CheckpointError(f"The checkpoint has the state of the stages {listed(lost)}. Add them.")
            settings[RECORD] = {**self._record, "stages": shared["stages"]}
        for each in self._all:
            each.check(reader)
        return Loaded(settings, shared["state"])

    def read_state(self, reader: Reader) -> None:
        """After the settings have gone in, and with that the old state out."""
        for each in self._all:
            if own := each.read(reader):
                self.optimizer.state[each.parameter] = own
        settle(self._described, self.optimizer.param_groups, self.optimizer.state)

    def convert_weights(self, reader: Reader, weights: Mapping[str, Tensor]) -> None:
        for each in self._all:
            each.convert_weight(reader, weights[each.weight_key])

    def snapshot(self) -> Loaded:
        return Loaded(copy.deepcopy(self._settings), dict(self.optimizer.state))

    def install(self, loaded: Loaded) -> None:
        # The state goes in afterwards, because load_state_dict would copy it, and torch's would cast it too.
        self.optimizer.load_state_dict(loaded.settings)
        self.optimizer.state.update(loaded.state)

    def _read_group(self, reader: Reader, number: int) -> dict[str, Any]:
        group, members = dict(self._settings["param_groups"][number]), self._groups[number]
        if not members:
            return group
        rule = self._rules[number]
        saved = _common(reader, members, "group", "groups with different options")
        if saved["rule"] != rule.name:
            raise CheckpointError(
                f"{members[0].weight_key} was trained with {saved['rule']}, not {rule.name}. "
                "Use the same optimizer, or pass optimizer=None to load only the weights."
            )
        lasting = rule.lasting_options(group)
        group = {key: value for key, value in group.items() if key in lasting or key in saved["options"]}
        for key, value in saved["options"].items():
            if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                group[key] = value.to(group[key].device)
            elif key not in _IMPLEMENTATION:
                group[key] = value
        return group


def optimizer_states(given: Optimizers | None, models: ModelState, *, to_load: bool) -> list[OptimizerState]:
    """The optimizers of a list share the prefix of their keys, unless they share a weight."""
    pairs = [] if given is None else labelled(given, Optimizer, "optimizer")
    weights = [{id(p) for group in each.param_groups for p in group["params"]} for _, each in pairs]
    overlap = len(set[int]().union(*weights)) < sum(map(len, weights))
    states = []
    for position, (label, optimizer) in enumerate(pairs):
        scope = f"optimizer.{label or position}/" if label or overlap else "optimizer/"
        states.append(OptimizerState(optimizer, scope, models, to_load))
    return states


def _keys(members: Sequence[ParameterState], suffix: str) -> list[str]:
    return [f"{key}/{suffix}" for each in members for key in each.keys]


def _unwrapped(optimizer: Any) -> Any:
    while "optimizer" in getattr(optimizer, "__dict__", ()):  # as frameworks wrap one
        optimizer = optimizer.optimizer
    return optimizer


def _groups_of(optimizer: Optimizer, record: Mapping[str, Any] | None) -> Sequence[Group]:
    if record and isinstance(inner := _unwrapped(optimizer), ComposedOptimizer):
        return inner.gradkit_engine.groups_of_state()
    names = record["optimizers"] if record else [None] * len(optimizer.param_groups)
    pairs = enumerate(zip(names, optimizer.param_groups, strict=True))
    return [
        Group(rule_of(optimizer, name), shards_of(options, number), {} if record else None)
        for number, (name, options) in pairs
    ]


def _common(reader: Reader, members: Sequence[ParameterState], suffix: str, otherwise: str) -> Any:
    """The object that all of these parameters were saved with."""
    found: dict[str, tuple[str, Any]] = {}
    for each in members:
        key = f"{each.keys[0]}/{suffix}"
        version = reader.version(key, or_first=True)
        if version.chunks[0].blob not in found:
            found[version.chunks[0].blob] = each.weight_key, reader.read_object(key, version)
    (first, value), *others = found.values()
    for other, theirs in others:
        if _comparable(theirs) != _comparable(value):
            raise CheckpointError(f"{first} and {other} were saved in {otherwise}. Keep them apart here too.")
    return value


def _check_stages_agreed(reader: Reader, key: str) -> None:
    """A rank that saved nothing of its own takes the first one's, which must then have been everyone's."""
    versions = reader.versions(key)
    if not any(map(reader.is_own, versions)):
        first, *others = (comparable(reader.read_object(key, version)["stages"]) for version in versions)
        if odd := {name for theirs in others for name in theirs if theirs[name] != first.get(name)}:
            raise CheckpointError(
                f"The state of the stages {listed(odd)} differed between the ranks that saved it, so it "
                "loads only on those. Declare what a stage keeps for each element in element_state."
            )


def _comparable(saved: Mapping[str, Any]) -> Any:
    options = {key: each for key, each in saved.get("options", {}).items() if key not in _IMPLEMENTATION}
    return comparable({**saved, "options": options})


def _plain(option: Any) -> Any:
    """A schedule written with NumPy leaves its scalars in the groups, and `weights_only` refuses those."""
    if type(option) in (list, tuple):
        return type(option)(map(_plain, option))
    return option.item() if type(option).__module__ == "numpy" and option.ndim == 0 else option
