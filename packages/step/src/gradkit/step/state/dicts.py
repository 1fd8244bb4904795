"""State dicts: torch's, plus the composed optimizer's record of the shard, the rules and the stages."""

import copy
import functools
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, local_tensor, map_leaves, warn_caller, world_rank
from gradkit.kernels.internal import FLOATS_AND_COMPLEX
from gradkit.step.rules.foreign.rule import extras_of
from gradkit.step.rules.rule import (
    EXTRAS_OPTION,
    SHARED_OPTION,
    STAGES_OPTION,
    Group,
    Options,
    Rule,
    members_of,
    shards_in,
)
from gradkit.step.shards.description import CODES, MASTER, NARROW, SCALES, State
from gradkit.step.shards.host_tensor import HostTensor
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.state.consolidation import consolidated_state
from gradkit.step.state.loading import Saved, restored, saved_in_memory
from gradkit.step.state.placeholders import Placeholders
from gradkit.step.state.presenting import as_stored, presented
from gradkit.step.state.shard_tensor import extent_of, make_unwritable, tag_shards, tag_slices
from gradkit.step.torch_private import wanted_export

if TYPE_CHECKING:
    from torch.distributed.checkpoint.stateful import Stateful

FORMAT = 2
RECORD = "gradkit"
_CARRIED = (STAGES_OPTION, EXTRAS_OPTION)  # in the groups, through torch's checkpoint code
_NAMES_IN_FORMAT_1 = {"FusedAdamW": "AdamW"}

Record = Mapping[str, Any]


class ComposedState:
    """A composed optimizer's state dicts, and what it remembers between them."""

    def __init__(self) -> None:
        self.placeholders = Placeholders()
        self.whole: dict[int, State] | None = None  # from the last consolidation, on the ranks that keep it
        self.consolidated_for: tuple[int | None, ...] = ()  # its `to`, which every rank knows
        self._handed_out: Record | None = None  # the record of the last state dict
        self._as_handed_out: Record = {}

    def forget_whole(self) -> None:
        self.whole, self.consolidated_for = None, ()

    def consolidate(
        self, optimizer: Optimizer, groups: Sequence[Group], stages: "Stateful", to: int | None
    ) -> None:
        _tidy(groups, optimizer.state)
        whole = consolidated_state(groups, optimizer.param_groups, optimizer.state, stages.state_dict(), to)
        self.whole, self.consolidated_for = whole, (to,)

    def state_dict(
        self, optimizer: Optimizer, groups: Sequence[Group], stages: "Stateful", as_shard: bool
    ) -> dict[str, Any]:
        param_groups, state = optimizer.param_groups, optimizer.state
        _tidy(groups, state)
        export = None if as_shard else wanted_export()
        whole = None if as_shard or export else self.whole
        if export:
            self.placeholders.add(groups, param_groups, state)
            if export.whole and are_sharded(groups):
                whole = consolidated_state(groups, param_groups, state, stages.state_dict(), export.to) or {}
        extras = extras_of(groups, optimizer)

        def complete(_: object, saved: dict[str, Any]) -> None:
            """It is the first hook, so that the script's own see the finished state dict."""
            if whole is None:
                saved["state"] = {number: own for number, own in saved["state"].items() if own}
                tag_shards(saved["state"], groups, param_groups, may_be_pickled=as_shard)
            else:
                saved["state"] = whole
            present(saved, [group.rule for group in groups], for_checkpoint=export is not None)
            if whole is None and not (export and export.whole):
                tag_slices(saved["state"], groups)
            if export:
                if whole is not None:
                    saved["state"] = {number: _in_row_order(own) for number, own in saved["state"].items()}
                elif export.on_cpu:
                    saved["state"] = map_leaves(Tensor, _own_copy_if_offloaded, saved["state"])
                self.placeholders.hand_out(saved, param_groups, state, export.on_cpu)
                _complete_for_torch(saved, param_groups, stages.state_dict(), extras)
            else:
                saved.update(extras)
                saved[RECORD] = self._handed_out = _record(groups, stages.state_dict(), whole is not None)
                self._as_handed_out = copy.deepcopy({**saved[RECORD], "stages": None})
                if whole is None and not as_shard and are_sharded(groups):
                    make_unwritable(saved)

        with optimizer.register_state_dict_post_hook(complete, prepend=True):
            return Optimizer.state_dict(optimizer)

    def load(
        self, optimizer: Optimizer, groups: Sequence[Group], stages: "Stateful", state_dict: dict[str, Any]
    ) -> None:
        """An error changes nothing."""
        record, saved_stages = state_dict.get(RECORD), _saved_stages(state_dict)
        if record is not None:
            # dcp.load fills a state dict in place, and writes one rank's record over every rank's.
            record = self._as_handed_out if record is self._handed_out else record
            _check_record(record, groups)
        stages_before = copy.deepcopy(stages.state_dict())
        try:
            if saved_stages is not None:
                stages.load_state_dict(saved_stages)
            load_state_dict(optimizer, state_dict, groups, record, self.placeholders)
        except Exception:
            stages.load_state_dict(stages_before)
            raise
        self.forget_whole()
        self.placeholders = Placeholders()


def with_extras(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """With the further keys that torch's checkpoint code carried in the groups back at the top."""
    carried = [group[EXTRAS_OPTION] for group in state_dict["param_groups"] if group.get(EXTRAS_OPTION)]
    return {**state_dict, **(_unpacked(carried[0]) if carried else {})}


def present(saved: dict[str, Any], rules: Sequence[Rule], for_checkpoint: bool) -> None:
    """Leaves out the groups' formats, and makes 8-bit moments safe for torch's code."""
    saved["state"] = {number: presented(own, for_checkpoint) for number, own in saved["state"].items()}
    for rule, options in zip(rules, saved["param_groups"], strict=True):
        for name in options.keys() - rule.saved_options(options).keys():
            del options[name]
            if for_checkpoint:  # its flat state dicts need each key, and it stores nothing of an empty dict
                options[name] = {}


def load_state_dict(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    groups: Sequence[Group],
    record: Record | None,
    placeholders: Placeholders,
) -> None:
    """torch's, hooks included, without its cast to the weights' dtype. An error changes nothing."""
    makers: dict[Tensor, Callable[[], State]] = {}
    old_groups, old_state = optimizer.param_groups, optimizer.state

    def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        merged = _merged_groups(groups, old_groups, saved)
        if record is None:
            for group, old, new in zip(groups, old_groups, merged, strict=True):
                _check_nothing_was_left_out(group.rule, old, new, saved["state"])
        keys = [key for options in merged for key in options["params"]]
        for number, (group, options, shard) in enumerate(members_of(groups, merged)):
            values = placeholders.filled(shard.name, saved["state"].get(keys[number], {}))
            source = _source(group.rule, options, shard, values, record, number)
            make = functools.partial(restored, group, shard, options, source, old_state.get(shard.parameter))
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
        Optimizer.load_state_dict(optimizer, state_dict)


def taken_over(
    groups: Sequence[Group], param_groups: Sequence[Options], theirs: Mapping[Any, State]
) -> dict[Tensor, State]:
    """This rank's share of the state that someone else's optimizer has for whole parameters."""
    state = {}
    for group, options, shard in members_of(groups, param_groups):
        own = theirs.get(shard.parameter)
        if own and (shard.start is not None or shard.needs_master):
            saved = saved_in_memory(shard, own, _torchs_arithmetic(shard, own), is_cut=False)
            own = restored(group, shard, options, saved)
        if own:
            state[shard.parameter] = own
    return state


def are_sharded(groups: Sequence[Group]) -> bool:
    return any(shard.team for group in groups for shard in group.shards)


def _tidy(groups: Sequence[Group], state: Mapping[Any, State]) -> None:
    for rule, shards, _ in groups:
        for shard in shards:
            rule.tidy(state.get(shard.parameter, {}))


def _record(groups: Sequence[Group], stages: Mapping[str, Any], is_whole: bool) -> dict[str, Any]:
    shards = shards_in(groups)
    return {
        "format": FORMAT,
        "rank": world_rank(),
        "extents": [None if is_whole else shard.extent for shard in shards],
        "slices": [[] if is_whole and is_dtensor(s.parameter) else s.slice_coordinates for s in shards],
        "optimizers": [group.rule.name for group in groups],
        "dtypes": [str(g.rule.arithmetic(s.parameter.dtype)) for g in groups for s in g.shards],
        "stages": stages,
    }


def _check_record(record: Record, groups: Sequence[Group]) -> None:
    if record["format"] > FORMAT:
        raise ArgumentError(
            f"This state has format {record['format']}, and this gradkit reads up to {FORMAT}. Upgrade it."
        )
    theirs = [_NAMES_IN_FORMAT_1.get(name, name) for name in record["optimizers"]]
    if theirs != (ours := [group.rule.name for group in groups]):
        raise ArgumentError(f"The saved groups use {theirs}, and these {ours}. Build the same groups.")


def _own_copy_if_offloaded(value: Tensor) -> Tensor:
    """torch moves each to the CPU, which would leave a DTensor that is there showing later steps."""
    return value.clone() if is_dtensor(value) and isinstance(local_tensor(value), HostTensor) else value


def _in_row_order(state: State) -> State:
    """torch's `broadcast_from_rank0` scrambles a tensor that lies in memory in any other."""
    return {name: value.contiguous() if is_plain(value) else value for name, value in state.items()}


def _complete_for_torch(
    saved: dict[str, Any], param_groups: Sequence[Options], stages: dict[str, Any], extras: dict[str, Any]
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


def _saved_stages(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """The stages' state, from the record or from the groups that torch's checkpoint code kept."""
    if RECORD in state_dict:
        return dict(state_dict[RECORD]["stages"])
    packed = [group[STAGES_OPTION] for group in state_dict.get("param_groups", ()) if STAGES_OPTION in group]
    if packed and packed[0] is None:
        warn_caller(f"This state dict has lost its {RECORD!r} entry, and with it the state of the stages.")
    return _unpacked(packed[0]) if packed and packed[0] is not None else None


def _packed(value: Mapping[str, Any]) -> bytes:
    """As one value, since torch loads a tensor only into one of the same size, and a history grows."""
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _unpacked(packed: bytes) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True))


def _merged_groups(
    groups: Sequence[Group], own: Sequence[Options], saved: Mapping[str, Any]
) -> list[Options]:
    """The saved options, over those of our own that last."""
    theirs, ours = [len(each["params"]) for each in saved["param_groups"]], [len(g.shards) for g in groups]
    if theirs != ours:
        raise ArgumentError(
            f"The saved groups have {theirs} parameters and these {ours}. Build the same groups."
        )
    keys = {key for options in saved["param_groups"] for key in options["params"]}
    shared = {k: v for k, v in saved["state"].items() if isinstance(k, str) and k not in keys}
    merged = []
    for group, old, new in zip(groups, own, saved["param_groups"], strict=True):
        new = {name: value for name, value in group.rule.saved_options(new).items() if name not in _CARRIED}
        if shared and group.rule.joint_update:  # the plain optimizer saved it under no parameter
            new[SHARED_OPTION] = shared
        merged.append(group.rule.lasting_options(old) | new)
    return merged


def _check_nothing_was_left_out(rule: Rule, old: Options, new: Options, saved: Mapping[Any, State]) -> None:
    """`dcp.load` reads all options, but only the state that the loading optimizer's own options ask for."""
    states = [saved[key] for key in new["params"] if saved.get(key)]
    for name in rule.declare(new, torch.float32).keys() - rule.declare(old, torch.float32).keys():
        moment = name.removesuffix(CODES).removesuffix(SCALES)
        if states and not any(moment in state or moment + CODES in state for state in states):
            raise ArgumentError(
                f"The saved options need {name}, which the saved state lacks. Build the optimizer with the "
                "options that it was saved with, such as amsgrad, and load again."
            )


@torch.no_grad()
def _keep_tensors_on_gpus(own: Sequence[Options], loaded: Sequence[Options]) -> None:
    """An option such as lr is a tensor there for a CUDA graph, and the script goes on writing to that one."""
    values: dict[int, float] = {}  # groups may share a tensor, and have been saved with different values
    for old, new in zip(own, loaded, strict=True):
        for name, kept in old.items():
            is_number = isinstance(kept, Tensor) and kept.is_cuda and kept.numel() == 1
            if is_number and isinstance(new.get(name), Tensor | float) and kept.is_floating_point():
                value = float(new[name])
                target = kept if values.setdefault(id(kept), value) == value else kept.clone()
                new[name] = target.fill_(value)


def _source(
    rule: Rule, options: Options, shard: Shard, values: State, record: Record | None, number: int
) -> Saved:
    """One parameter's state in a state dict. It is this rank's shard or the whole, or else it is refused."""
    if record is None:
        extents = [extent for extent in map(extent_of, values.values()) if extent is not None]
        whose, is_cut, fits = "a", bool(extents), all(extent == shard.extent for extent in extents)
    else:
        extent, coordinates = record["extents"][number], list(record["slices"][number])
        whose, is_cut = f"rank {record['rank']}'s", extent is not None
        is_full_dtensor = is_dtensor(shard.parameter) and not is_cut and not coordinates
        has_slice = is_full_dtensor or coordinates == shard.slice_coordinates
        fits = has_slice and (not is_cut or list(extent) == shard.extent)
    if not fits:
        raise ArgumentError(
            f"This state holds {whose} shard of {shard.name}, and rank {world_rank()} updates another one. "
            "Load each rank's own, or save with consolidate_state_dict() or save_checkpoint()."
        )
    values = rule.accept_saved(shard, options, as_stored(values))
    arithmetic = _torchs_arithmetic(shard, values) if record is None else _recorded_arithmetic(record, number)
    return saved_in_memory(shard, values, arithmetic, is_cut)


def _torchs_arithmetic(shard: Shard, values: State) -> Collection[torch.dtype]:
    """The dtypes that the saving optimizer may have computed in. State in any other was its own choice."""
    dtype = values.get(MASTER, shard.parameter).dtype
    return {dtype, torch.float32 if dtype == torch.float64 else dtype.to_real()}


def _recorded_arithmetic(record: Record, number: int) -> Collection[torch.dtype]:
    if "dtypes" not in record:
        return FLOATS_AND_COMPLEX - NARROW
    return {dtype for dtype in FLOATS_AND_COMPLEX if str(dtype) == record["dtypes"][number]}
