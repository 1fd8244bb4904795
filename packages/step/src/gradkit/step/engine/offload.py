"""The groups of a plan whose state is offloaded: placing that state, and updating them through the rings."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch

from gradkit.core.internal import local_tensor
from gradkit.step.rules.rule import FactorAndSkip, Group, KernelRule, Options, Work, members_of
from gradkit.step.rules.streaming import PieceWatch, Streamer
from gradkit.step.shards.description import Description, State, check_formats, rule_entries
from gradkit.step.shards.host_tensor import HostTensor, location_of, settled
from gradkit.step.shards.hosting import Wanted, host, padded
from gradkit.step.shards.ring import Ring
from gradkit.step.shards.shard import Shard


class OffloadedGroup:
    """The shards of one such group in one batch."""

    def __init__(self, number: int, group: Group, shards: Sequence[Shard]) -> None:
        self.number, self.shards, self._rule = number, shards, cast(KernelRule, group.rule)
        self._stage_entries = group.stage_entries or {}
        self.update = self._rule.prepare_streamed(group.shards)
        self.kept: dict[Any, Any] = {}

    def wanted(
        self, options: Options, work: Work, state: MutableMapping[Any, State], watch: PieceWatch | None
    ) -> Iterator[Wanted]:
        """The entries that the shards have, and those that this step adds."""
        check_formats(options, {weight.dtype for weight in work.weights})
        self._rule.check_states(options, work)
        used = set(work.shards)
        for shard in self.shards:
            if not shard.is_offloaded:
                continue
            own, declared = state.get(shard.parameter, {}), self._rule.declare(options, shard.parameter.dtype)
            seen = watch.entries_seen(shard) if watch else None
            entries = {
                name: entry
                for name, entry in {**declared, **self._stage_entries}.items()
                if name in own or name in (seen or ()) or (shard in used and name in declared)
            }
            if entries:
                yield Wanted(shard, state[shard.parameter], entries)


class Streaming(NamedTuple):
    """One step's. `groups` lacks those whose weights are all on the CPU, which are updated as usual."""

    groups: Collection[OffloadedGroup]
    rings: Mapping[torch.device, Ring]
    described: Mapping[Shard, Description]
    state: MutableMapping[Any, State]
    watch: PieceWatch | None

    def update(self, group: OffloadedGroup, options: Options, work: Work, pending: FactorAndSkip) -> None:
        watch = self.watch
        stream = Streamer(self.rings, self.described, group.kept, watch)
        group.update(options, work, pending, stream)
        if watch is None:
            return
        used = set(work.shards)
        if unused := [s for s in group.shards if s not in used and watch.entries_seen(s) is not None]:
            states = [self.state[shard.parameter] for shard in unused]
            no_grads: list[Any] = [None] * len(unused)
            moments = {name for own in states for name in rule_entries(own)}
            idle = Work(unused, [shard.weight for shard in unused], no_grads, states)
            stream("unused", idle, lambda _: None, without=moments)


class Offload:
    """Owns the staging memory, which so goes with the plan."""

    def __init__(self) -> None:
        self._rings: dict[torch.device, Ring] = {}

    @contextmanager
    def streaming(
        self,
        work: Mapping[OffloadedGroup, Work],
        param_groups: Sequence[Options],
        state: MutableMapping[Any, State],
        watch: PieceWatch | None,
    ) -> Iterator[Streaming]:
        """Surrounds a step's updates. All state gets its place first, in the order that it will travel."""
        groups = {}
        for group, own in work.items():
            for shard in group.shards:
                if shard.is_offloaded:
                    groups[group] = own
                else:  # the model may have been on a GPU before
                    _bring_back(shard, state.get(shard.parameter, {}))
        wanted = [
            each
            for group, own in groups.items()
            for each in group.wanted(param_groups[group.number], own, state, watch)
        ]
        with ExitStack() as ends:
            for device, here in _by_device(wanted).items():
                host(here, device)
                if device not in self._rings:
                    self._rings[device] = Ring(device)
                self._rings[device].begin(sum(map(_room_for, here)))
                ends.callback(self._rings[device].end)
            yield Streaming(groups, self._rings, {shard: own for shard, _, own in wanted}, state, watch)


def settle(groups: Sequence[Group], param_groups: Sequence[Options], state: Mapping[Any, State]) -> None:
    """Puts the state that there is where its group now wants it: in pinned memory, or beside its weight."""
    wanted = []
    for group, options, shard in members_of(groups, param_groups):
        if not (isinstance(group.rule, KernelRule) and (own := state.get(shard.parameter))):
            continue
        if shard.is_offloaded:
            described = group.describe(shard, options, {}, ())
            wanted.append(Wanted(shard, own, {name: described[name] for name in described if name in own}))
        elif not shard.offloads:
            _bring_back(shard, own)
    for device, here in _by_device(wanted).items():
        host(here, device)


def _by_device(wanted: Sequence[Wanted]) -> dict[torch.device, list[Wanted]]:
    by_device: dict[torch.device, list[Wanted]] = {}
    for each in wanted:
        by_device.setdefault(each.shard.weight.device, []).append(each)
    return by_device


def _room_for(wanted: Wanted) -> int:
    locations = (location_of(local_tensor(wanted.state[name])) for name in wanted.entries)
    return sum(padded(location.nbytes) for location in locations if location is not None)


@torch.inference_mode(False)
def _bring_back(shard: Shard, state: State) -> None:
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and isinstance(local := local_tensor(value), HostTensor):
            copy = settled(local).to(shard.weight.device, copy=True)
            state[name] = copy if local is value else shard.as_state(copy)
