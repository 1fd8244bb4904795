"""One instance of someone else's optimizer, which lasts as long as the composed one."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from gradkit.core import StateError
from gradkit.step.rules.foreign.lending import StandIns
from gradkit.step.rules.foreign.methods import (
    USUAL_KEYS,
    as_itself,
    cover,
    extra_keys,
    extra_methods,
    has_own_state_dict,
    inner_optimizers,
    shared_entries,
    start_missing_state,
)
from gradkit.step.rules.foreign.rows import fitted_to_rows
from gradkit.step.rules.foreign.trial import toy_states
from gradkit.step.rules.rule import SHARED_OPTION, Group, Options, Part
from gradkit.step.shards.description import State, rule_entries
from gradkit.step.shards.shard import Shard
from gradkit.step.torch_private import check_can_host, has_patched_step

# Exactly these classes: a subclass may have changed the rule.
ELEMENTWISE = frozenset(
    {optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam}
    | {optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
)
TORCHS_OWN = ELEMENTWISE | {optim.Adafactor, optim.Muon, optim.SparseAdam}
UPDATING_ROWS = frozenset({optim.Adagrad, optim.SGD, optim.SparseAdam})

# A stored name, for all of the state dict of one that keeps state in an optimizer inside it.
_WHOLE = "gradkit_whole"


class Instance:
    """Between calls, its groups and state are the composed optimizer's. A call shows it only its own.

    `finds_buffers` marks a subclass of gradkit's optimizers, which would look behind a real parameter. One
    that `is_kept` is the script's, which owns this instance and so is not owned by it.
    """

    def __init__(self, optimizer: Optimizer, *, is_kept: bool, finds_buffers: bool) -> None:
        self._reference = weakref.ref(optimizer)
        self._owned = None if is_kept else optimizer
        self.is_torchs = type(optimizer) in TORCHS_OWN and not has_patched_step(optimizer)
        needs_identity = not (self.is_torchs or finds_buffers)
        check_can_host(needs_identity)
        self.has_modes = all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
        self._stand_ins = StandIns(needs_identity=needs_identity, keeps_gradients=not self.is_torchs)
        inner = inner_optimizers(optimizer)
        self.hides_state = any(each.state is not optimizer.state for each in inner)
        with as_itself(optimizer):
            self.has_extras = self.hides_state or bool(extra_keys(optimizer))
        sharing = (each for each in (optimizer, *inner) if each.state is optimizer.state)
        self._holders = [weakref.ref(each) for each in sharing if not _has_read_only_state(each)]
        # Some constructors make the state, so a copy cannot start without any.
        self.first_states = {} if self.is_torchs else toy_states(optimizer)
        is_unstepped = map(is_before_first_step, optimizer.state.values())
        self.starts_with_state = not self.is_torchs and any(is_unstepped)
        self.is_sharded = False  # by ZeRO
        self.tried_with = 0  # how many parameters it had when it passed the trial
        self._call: tuple[Options, list[Any]] | None = None

    @property
    def optimizer(self) -> Optimizer:
        return cast(Optimizer, self._reference())

    def attach(
        self, groups: Sequence[Group], param_groups: Sequence[Options], state: MutableMapping[Any, State]
    ) -> None:
        """From now on it has the composed optimizer's state, which has taken this rank's share of its own."""
        theirs = self.optimizer.state
        if shared := shared_entries(theirs):
            for group, options in zip(groups, param_groups, strict=True):
                if group.rule.joint_update == self.step:
                    options[SHARED_OPTION] = shared
        theirs.clear()
        self._set_state(state)
        methods = extra_methods(type(self.optimizer))
        cover(self.optimizer, {name: _unless_sharded(self, name, each) for name, each in methods.items()})

    def join(self, options: Options) -> None:
        """For a group that came later."""
        if not any(each is options for each in self.optimizer.param_groups):
            self.optimizer.param_groups.append(options)

    def step(self, parts: Sequence[Part], state: MutableMapping[Any, State]) -> None:
        options, results = self._call or ({}, [])
        with self.running(parts, state):
            start_missing_state(self.optimizer)
            results.append(self.optimizer.step(**options))

    @contextmanager
    def called_with(self, options: Options) -> Iterator[list[Any]]:
        """Inside, its `step` gets these keywords. The list takes what that returns."""
        self._call = options, []
        try:
            yield self._call[1]
        finally:
            self._call = None

    @contextmanager
    def running(self, parts: Sequence[Part], state: MutableMapping[Any, State]) -> Iterator[None]:
        """Inside, it has these groups, with the weights that this rank updates and the parts' gradients."""
        shards = [shard for part in parts for shard in part.shards]
        grads = {shard: grad for part in parts for shard, grad in part.grads.items()}
        rows: dict[Shard, Tensor] = {}
        if self.is_torchs and type(self.optimizer) in UPDATING_ROWS:
            grads, rows = fitted_to_rows(parts, state)
        with (
            self._stand_ins.lend(shards, grads, rows, state) as tensors,
            self._showing(parts, tensors, state),
        ):
            yield

    def extras(self, parts: Sequence[Part], state: MutableMapping[Any, State]) -> dict[str, Any]:
        """What its own `state_dict()` holds beside its groups and their state, such as a generator."""
        if not has_own_state_dict(self.optimizer):
            return {}
        tensors = {shard: self._stand_ins.known_as(shard) for part in parts for shard in part.shards}
        with self._showing(parts, tensors, state):
            return {_WHOLE: self.optimizer.state_dict()} if self.hides_state else extra_keys(self.optimizer)

    def after_load(
        self, parts: Sequence[Part], state: MutableMapping[Any, State], saved: Mapping[str, Any]
    ) -> None:
        """Hands it the extras among `saved`, through its own `load_state_dict`."""
        self._stand_ins.release()
        extras = {k: v for k, v in saved.items() if k not in USUAL_KEYS and not str(k).startswith("gradkit")}
        if not has_own_state_dict(optimizer := self.optimizer) or not (extras or self.hides_state):
            return
        with torch.no_grad(), self.running(parts, state):
            whole = saved.get(_WHOLE, saved) if self.hides_state else optimizer.state_dict() | extras
            # torch's loader replaces these objects, and the composed optimizer has loaded them already.
            groups = [(each, each.param_groups) for each in (optimizer, *inner_optimizers(optimizer))]
            states = [(each, each.state) for each, _ in groups if each.state is optimizer.state]
            try:
                optimizer.load_state_dict(dict(whole))
            finally:
                for each, own_groups in groups:
                    each.param_groups = own_groups
                for each, own_state in states:
                    each.state = own_state

    @contextmanager
    def _showing(
        self, parts: Sequence[Part], tensors: Mapping[Shard, Tensor], state: MutableMapping[Any, State]
    ) -> Iterator[None]:
        """Inside, it has these groups of these tensors, and its own entries of their state."""
        groups, listed = [part.options for part in parts], self.optimizer.param_groups
        all_groups, parameters = list(listed), [group["params"] for group in groups]
        try:
            # The list and the dicts are changed in place, because an optimizer inside it may share them.
            listed[:] = groups
            for part in parts:
                part.options["params"] = [tensors[shard] for shard in part.shards]
            with as_itself(self.optimizer), self._with_state(groups, tensors, state):
                yield
        finally:
            listed[:] = all_groups
            for group, own in zip(groups, parameters, strict=True):
                group["params"] = own

    @contextmanager
    def _with_state(
        self, groups: list[Options], tensors: Mapping[Shard, Tensor], state: MutableMapping[Any, State]
    ) -> Iterator[None]:
        shown: defaultdict[Any, Any] = defaultdict(dict)
        for group in reversed(groups):
            shown.update(group.pop(SHARED_OPTION, {}))
        ours: dict[Shard, State] = {}  # the master and the stages' entries
        for shard, tensor in tensors.items():
            if own := state.get(shard.parameter):
                ours[shard] = {name: own.pop(name) for name in own.keys() - rule_entries(own).keys()}
                if own:
                    shown[tensor] = own
        before = self.optimizer.state
        self._set_state(shown)
        try:
            yield
        finally:
            found = self.optimizer.state
            self._set_state(before)
            for shard, tensor in tensors.items():
                if shard in ours or (found.get(tensor) and not shard.is_elsewhere):
                    own, entries = state[shard.parameter], {**ours.get(shard, {}), **found.get(tensor, {})}
                    own.clear()
                    own.update(entries)
            if shared := shared_entries(found):
                for group in groups:
                    group[SHARED_OPTION] = shared

    def _set_state(self, state: Any) -> None:
        for reference in self._holders:
            if holder := reference():
                holder.state = state


def is_before_first_step(state: Any) -> bool:
    step = state.get("step") if isinstance(state, Mapping) else None
    return isinstance(step, int | float | Tensor) and not torch.as_tensor(step).any()


def _has_read_only_state(optimizer: Optimizer) -> bool:
    """As a wrapper has, which shows that of the optimizer inside it."""
    found = inspect.getattr_static(optimizer, "state")
    return isinstance(found, property) and found.fset is None


def _unless_sharded(instance: Instance, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """The optimizer holds the result, so that must not hold the optimizer."""
    owner, own = weakref.ref(instance), weakref.ref(instance.optimizer)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if (found := owner()) is not None and found.is_sharded:
            raise StateError(
                f"Under ZeRO, {type(own()).__name__}.{name}() would find only this rank's share of the "
                "state. Train without ZeRO, or read the whole state from consolidate_state_dict()."
            )
        return method(own(), *args, **kwargs)

    return guarded
