"""State dicts: torch's, plus the composed optimizer's record of the shard, the rules and the stages."""

import copy
import functools
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, warn_caller, world_rank
from gradkit.kernels.internal import FLOATS_AND_COMPLEX
from gradkit.step.rules.foreign.extras import extras_of, load_extras
from gradkit.step.rules.foreign.rule import parts_by_instance
from gradkit.step.rules.rule import (
    EXTRAS_OPTION,
    SHARED_OPTION,
    STAGES_OPTION,
    Group,
    Options,
    Rule,
    members_of,
)
from gradkit.step.shards.description import CODES, MASTER, NARROW, SCALES, State
from gradkit.step.shards.shard import Shard, buffers_among
from gradkit.step.state.consolidation import consolidated_state, in_row_order
from gradkit.step.state.guard import are_sharded, guard
from gradkit.step.state.loading import restored, saved_in_memory
from gradkit.step.state.marking import marked, with_slices_marked
from gradkit.step.state.placeholders import Placeholders
from gradkit.step.state.presenting import as_stored, presented
from gradkit.step.state.shard_tensor import ShardTensor, extent_of
from gradkit.step.torch_private import wanted_export

FORMAT = 2
RECORD = "gradkit"
_CARRIED = (STAGES_OPTION, EXTRAS_OPTION)
_NAMES_IN_FORMAT_1 = {"FusedAdamW": "AdamW"}

Record = Mapping[str, Any]


def own_record(groups: Sequence[Group], stages: Mapping[str, Any], whole: bool) -> dict[str, Any]:
    shards = [shard for group in groups for shard in group.shards]
    return {
        "format": FORMAT,
        "rank": world_rank(),
        "extents": [None if whole else shard.extent for shard in shards],
        "slices": [[] if whole and is_dtensor(s.parameter) else s.slice_coordinates for s in shards],
        "optimizers": [group.rule.name for group in groups],
        "dtypes": [str(g.rule.arithmetic(s.parameter.dtype)) for g in groups for s in g.shards],
        "stages": stages,
    }


def check_record(record: Record, groups: Sequence[Group]) -> None:
    if record["format"] > FORMAT:
        raise ArgumentError(
            f"This state has format {record['format']}, and this gradkit reads up to {FORMAT}. Upgrade it."
        )
    theirs = [_NAMES_IN_FORMAT_1.get(name, name) for name in record["optimizers"]]
    if theirs != (ours := [group.rule.name for group in groups]):
        raise ArgumentError(f"The saved groups use {theirs}, and these {ours}. Build the same groups.")


def present(saved: dict[str, Any], rules: Sequence[Rule], for_checkpoint: bool) -> None:
    """Leaves out the groups' formats, and makes 8-bit moments safe for torch's code."""
    saved["state"] = presented(saved["state"], for_checkpoint)
    for rule, options in zip(rules, saved["param_groups"], strict=True):
        for name in options.keys() - rule.saved_options(options).keys():
            del options[name]
            if for_checkpoint:  # its flat state dicts need each key, and it stores nothing of an empty dict
                options[name] = {}


def complete_for_torch(
    saved: dict[str, Any],
    param_groups: Sequence[Options],
    stages: Mapping[str, Any],
    extras: Mapping[str, Any],
) -> None:
    """torch's checkpoint code drops the record, and takes a trained parameter with no entry for a fault."""
    packed_stages, packed_extras = _packed(stages), _packed(extras)
    for group, options in zip(saved["param_groups"], param_groups, strict=True):
        if stages:
            group[STAGES_OPTION] = packed_stages
        if extras or EXTRAS_OPTION in group:
            group[EXTRAS_OPTION] = packed_extras
        for number, parameter in zip(group["params"], options["params"], strict=True):
            if parameter.requires_grad:
                saved["state"].setdefault(number, {})


def saved_stages(state_dict: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The stages' state, from the record or from the groups that torch's checkpoint code kept."""
    if RECORD in state_dict:
        return dict(state_dict[RECORD]["stages"])
    packed = [group[STAGES_OPTION] for group in state_dict.get("param_groups", ()) if STAGES_OPTION in group]
    if packed and packed[0] is None:
        warn_caller(f"This state dict has lost its {RECORD!r} entry, and with it the state of the stages.")
    if not packed or packed[0] is None:
        return None
    return _unpacked(packed[0])


def with_extras(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """With the further keys that torch's checkpoint code carried in the groups back at the top."""
    packed = next(filter(None, (group.get(EXTRAS_OPTION) for group in state_dict["param_groups"])), None)
    return {**state_dict, **(_unpacked(packed) if packed else {})}


def taken_over(
    groups: Sequence[Group], param_groups: Sequence[Options], theirs: Mapping[Any, State]
) -> dict[Tensor, State]:
    """This rank's share of the state that someone else's optimizer has for whole parameters."""
    state = {}
    for group, options, shard in members_of(groups, param_groups):
        own = theirs.get(shard.parameter)
        if own and (shard.start is not None or shard.needs_master):
            saved = saved_in_memory(shard, own, _arithmetic(None, 0, shard, own), is_cut=False)
            own = restored(group, shard, options, saved)
        if own:
            state[shard.parameter] = own
    return state


def _packed(value: Mapping[str, Any]) -> bytes:
    """As one value, since torch loads a tensor only into one of the same size, and a history grows."""
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _unpacked(packed: bytes) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True))


def load_state_dict(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    groups: Sequence[Group],
    record: Record | None,
    placeholders: Placeholders,
) -> None:
    """torch's, hooks included, without its cast to the weights' dtype. An error changes nothing."""
    makers: dict[Tensor, Callable[[], State]] = {}
    old_groups, old_state = optimizer.param_groups, optimizer.state

    def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        theirs = [len(each["params"]) for each in saved["param_groups"]]
        ours = [len(g.shards) for g in groups]
        if theirs != ours:
            raise ArgumentError(
                f"The saved groups have {theirs} parameters and these {ours}. Build the same groups."
            )
        merged = [
            group.rule.lasting_options(old)
            | {k: v for k, v in group.rule.saved_options(new).items() if k not in _CARRIED}
            for group, old, new in zip(groups, old_groups, saved["param_groups"], strict=True)
        ]
        for group, old, new in zip(groups, old_groups, merged, strict=True) if record is None else ():
            _check_nothing_was_left_out(group, old, new, saved["state"])
        numbers = {key for options in merged for key in options["params"]}
        if shared := {k: v for k, v in saved["state"].items() if isinstance(k, str) and k not in numbers}:
            for group, options in zip(groups, merged, strict=True):  # the plain optimizer saved them
                options.update({SHARED_OPTION: shared} if group.rule.joint_update else {})
        keys = (key for options in merged for key in options["params"])
        for number, (group, options, shard) in enumerate(members_of(groups, merged)):
            values = placeholders.filled(shard.name, saved["state"].get(next(keys), {}))
            own = old_state.get(shard.parameter, {})
            make = functools.partial(_loaded, group, options, shard, number, record, values, own)
            make()  # only to see that it can. To keep the result would hold all the state twice
            makers[shard.parameter] = make
        return {"state": {}, "param_groups": merged}

    def install(_: object) -> None:
        """In place, because the optimizer that `compose` was given shares these objects."""
        _keep_tensors_on_gpus(old_groups, optimizer.param_groups)
        for old, new in zip(old_groups, optimizer.param_groups, strict=True):
            old.clear()
            old.update(new)
        optimizer.param_groups, optimizer.state = old_groups, old_state
        old_state.clear()
        for parameter in list(makers):  # each lets go of the state that it replaces
            if own := makers.pop(parameter)():
                old_state[parameter] = own

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(install, prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)


@torch.no_grad()
def _keep_tensors_on_gpus(own: Sequence[Options], loaded: Sequence[Options]) -> None:
    """An option such as lr is a tensor there for a CUDA graph, and the script goes on writing to that one."""
    values: dict[int, float] = {}  # groups may share a tensor, and have been saved with different values
    for old, new in zip(own, loaded, strict=True):
        for name, kept in old.items():
            is_number = isinstance(kept, Tensor) and kept.is_cuda and kept.numel() == 1
            if is_number and isinstance(new.get(name), Tensor | float) and kept.is_floating_point():
                value = float(new[name])
                new[name] = (kept if values.setdefault(id(kept), value) == value else kept.clone()).fill_(
                    value
                )


def _loaded(
    group: Group,
    options: Options,
    shard: Shard,
    number: int,
    record: Record | None,
    values: State,
    replaced: State,
) -> State:
    is_cut = _says_own_shard(shard, values) if record is None else _is_own_shard(shard, record, number)
    values = {name: v.local if isinstance(v, ShardTensor) else v for name, v in values.items()}
    declared = group.rule.declare(options, shard.parameter.dtype)

    def keeps_blocks(name: str, codes: Tensor) -> bool:
        is_own = name in declared and (is_cut or shard.start is None)
        return is_own and (codes.shape, codes.stride()) == (shard.weight.shape, shard.weight.stride())

    values = group.rule.accept_saved(shard, options, as_stored(values, keeps_blocks))
    source = saved_in_memory(shard, values, _arithmetic(record, number, shard, values), is_cut)
    return restored(group, shard, options, source, replaced)


def _check_nothing_was_left_out(group: Group, old: Options, new: Options, saved: Mapping[Any, State]) -> None:
    """`dcp.load` reads all options, but only the state that the loading optimizer's own options ask for."""
    states = [state for key in new["params"] if (state := saved.get(key))]
    for name in group.rule.declare(new, torch.float32).keys() - group.rule.declare(old, torch.float32).keys():
        moment = name.removesuffix(CODES).removesuffix(SCALES)
        if states and not any(moment in state or moment + CODES in state for state in states):
            raise ArgumentError(
                f"The saved options need {name}, which the saved state lacks. Build the optimizer with the "
                "options that it was saved with, such as amsgrad, and load again."
            )


def _arithmetic(record: Record | None, number: int, shard: Shard, values: State) -> Collection[torch.dtype]:
    """The dtypes that the saving optimizer may have computed in. State in any other was its own choice."""
    if record is not None and "dtypes" in record:
        return frozenset(dtype for dtype in FLOATS_AND_COMPLEX if str(dtype) == record["dtypes"][number])
    if record is not None:
        return FLOATS_AND_COMPLEX - NARROW
    dtype = values.get(MASTER, shard.parameter).dtype
    return {dtype, dtype.to_real(), *([torch.float32] if dtype == torch.float64 else [])}


def _says_own_shard(shard: Shard, values: State) -> bool:
    extents = [extent for extent in map(extent_of, values.values()) if extent is not None]
    if any(extent != shard.extent for extent in extents):
        raise _another_shard("a", shard)
    return bool(extents)


def _another_shard(whose: str, shard: Shard) -> ArgumentError:
    return ArgumentError(
        f"This state holds {whose} shard of {shard.name}, and rank {world_rank()} updates another one. Load "
        "each rank's own, or save with consolidate_state_dict() or save_checkpoint()."
    )


def _is_own_shard(shard: Shard, record: Record, number: int) -> bool:
    """True for this rank's shard, and False for the whole. Anything else is refused."""
    extent, coordinates = record["extents"][number], list(record["slices"][number])
    if extent is None and is_dtensor(shard.parameter) and not coordinates:
        return False
    if (extent is not None and list(extent) != shard.extent) or coordinates != shard.slice_coordinates:
        raise _another_shard(f"rank {record['rank']}'s", shard)
    return extent is not None


class ComposedState:
    """What a composed optimizer remembers between its state dicts."""

    def __init__(self) -> None:
        self.placeholders = Placeholders()
        self.whole: dict[int, State] | None = None  # from the last consolidation, on the ranks that keep it
        self.consolidated_for: tuple[int | None, ...] = ()  # its `to`, which every rank knows
        self._last_record: tuple[Record | None, Record] = None, {}  # as handed out, and as it was then

    def forget_whole(self) -> None:
        self.whole, self.consolidated_for = None, ()

    def consolidate(self, optimizer: Optimizer, groups: Sequence[Group], stages: Any, to: int | None) -> None:
        self.whole, self.consolidated_for = _whole_state(optimizer, groups, stages, to), (to,)

    def state_dict(
        self, optimizer: Optimizer, groups: Sequence[Group], stages: Any, as_shard: bool
    ) -> dict[str, Any]:
        export, whole = (None, None) if as_shard else (wanted_export(), self.whole)
        param_groups = optimizer.param_groups
        if export is not None:
            self.placeholders.add(groups, param_groups, optimizer.state)
            whole = None
            if export.whole and are_sharded(groups):
                whole = _whole_state(optimizer, groups, stages, export.to) or {}
        extras = extras_of(parts_by_instance(groups, param_groups), optimizer.state)

        def complete(_: object, saved: dict[str, Any]) -> None:
            own = {number: state for number, state in saved["state"].items() if state}
            saved["state"] = marked(groups, param_groups, own, as_shard) if whole is None else dict(whole)
            present(saved, [group.rule for group in groups], export is not None)
            if whole is None and not (export and export.whole):
                saved["state"] = with_slices_marked(groups, saved["state"])
            if export is not None:
                saved["state"] = saved["state"] if whole is None else in_row_order(saved["state"])
                self.placeholders.hand_out(saved, param_groups, optimizer.state, export.on_cpu)
                return complete_for_torch(saved, param_groups, stages.state_dict(), extras)
            saved.update(extras)
            saved[RECORD] = own_record(groups, stages.state_dict(), whole is not None)
            self._last_record = saved[RECORD], copy.deepcopy({**saved[RECORD], "stages": None})
            if whole is None and not as_shard and are_sharded(groups):
                guard(saved)

        with optimizer.register_state_dict_post_hook(complete, prepend=True):
            return Optimizer.state_dict(optimizer)

    def load(
        self, optimizer: Optimizer, groups: Sequence[Group], stages: Any, state_dict: dict[str, Any]
    ) -> None:
        """An error changes nothing."""
        record, saved = state_dict.get(RECORD), saved_stages(state_dict)
        if record is not None:
            # dcp.load fills a state dict in place, and writes one rank's record over every rank's.
            record = self._last_record[1] if record is self._last_record[0] else record
            check_record(record, groups)
        stages_before = copy.deepcopy(stages.state_dict())
        try:
            if saved is not None:
                stages.load_state_dict(saved)
            load_state_dict(optimizer, state_dict, groups, record, self.placeholders)
        except Exception:
            stages.load_state_dict(stages_before)
            raise
        self.forget_whole()
        self.placeholders = Placeholders()

    def load_extras(self, optimizer: Optimizer, groups: Sequence[Group], state_dict: dict[str, Any]) -> None:
        """After `load`, someone else's optimizer gets what it saved beside its groups and their state."""
        parts = parts_by_instance(groups, optimizer.param_groups)
        for instance in parts:
            instance.lender.release()
        load_extras(parts, optimizer.state, with_extras(state_dict))


def _whole_state(
    optimizer: Optimizer, groups: Sequence[Group], stages: Any, to: int | None
) -> dict[int, State] | None:
    of_stages = stages.state_dict()
    for buffers in buffers_among(shard for group in groups for shard in group.shards if shard.team):
        buffers.meet_to_save()
    return consolidated_state(groups, optimizer.param_groups, optimizer.state, of_stages, to)
