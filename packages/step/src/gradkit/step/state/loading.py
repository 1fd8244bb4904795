"""The one loader of a parameter's state, whether it comes from a state dict or a checkpoint.

It brings the state into the formats of the optimizer that loads it. What fits already keeps its bits.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import Box, copy_overlap, is_dtensor, local_tensor, wrapped_like
from gradkit.kernels.internal import formats
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards import int8_moments
from gradkit.step.shards.description import (
    CODES,
    MASTER,
    MASTERS,
    SCALES,
    STAGE_PREFIX,
    Description,
    Entry,
    Extent,
    State,
    coded_moments,
    master_entries,
)
from gradkit.step.shards.region import region_of
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.torch_private import chunk_of, copied_to

_FP32 = Entry(Extent.ELEMENT, torch.float32)


class Saved(NamedTuple):
    """One parameter's state as it was stored."""

    values: State  # of those in `shaped`, only the dtype is read
    shaped: Collection[str]  # the entries that were shaped like their weights, and their scales
    fill: Callable[[str, Tensor], object]  # writes one of those for each element of the loading shard
    blocks: Callable[[str], Tensor | None]  # scales, if they were saved for that shard's own blocks
    weight: Callable[[], Tensor]  # the shard's elements of the weight that it was saved beside
    weight_dtype: torch.dtype
    arithmetic: Collection[torch.dtype]  # the dtype that the update then used, or all that it may have
    has_same_elements: bool  # whether the shard that saved it is the one that loads


def saved_in_memory(shard: Shard, values: State, arithmetic: Collection[torch.dtype], is_cut: bool) -> Saved:
    """State from a state dict: the shard's own if it `is_cut`, or else that of the whole parameter."""
    parameter, local_shape = shard.parameter, local_tensor(shard.parameter).shape
    values = {name: _placed_like(parameter, value) for name, value in values.items()}
    codes_of = {}  # by the name of scales that are one for each block
    for name in coded_moments(values):
        codes, scales = values[name + CODES], values.get(name + SCALES)
        if isinstance(scales, Tensor) and int8_moments.are_of_blocks(codes, scales):
            codes_of[name + SCALES] = codes

    def fill(name: str, out: Tensor) -> None:
        value = values[name]
        if name in codes_of:
            value = int8_moments.for_each_element(codes_of[name], value)
        if is_dtensor(parameter) and not (is_cut or is_dtensor(value) or value.shape == local_shape):
            value = _local_slice(shard, value)
        out.copy_(local_tensor(value) if is_cut else shard.cut_from(local_tensor(value)))

    def blocks(name: str) -> Tensor | None:
        if name not in codes_of or not (is_cut or shard.start is None):
            return None
        codes, weight = local_tensor(codes_of[name]), shard.weight
        if (codes.shape, codes.stride()) != (weight.shape, weight.stride()):
            return None
        vector = local_tensor(values[name]).reshape(-1)
        return weight.new_empty(len(vector), dtype=torch.float32, device=shard.state_device).copy_(vector)

    def weight() -> Tensor:
        return shard.weight.detach().to(shard.state_device)

    # A DTensor's state may be one too, or local, or full.
    shapes = [shard.weight.shape] if is_cut and shard.start is not None else [parameter.shape, local_shape]
    shaped = {name for name, value in values.items() if is_plain(value) and value.shape in shapes}
    shaped |= codes_of.keys()
    is_same = is_cut or shard.start is None or shard.is_elsewhere
    return Saved(values, shaped, fill, blocks, weight, parameter.dtype, arithmetic, is_same)


def entries_to_load(group: Group, shard: Shard, options: Options, saved: Saved) -> dict[str, Entry]:
    """It refuses state that does not fit, before any is read."""
    entries = _as_saved(group, shard, options, saved)
    if group.stage_entries is None:
        entries = {name: entry for name, entry in entries.items() if not str(name).startswith(STAGE_PREFIX)}
    for name, entry in entries.items():
        _check(group, shard, saved, name, entry)
    return {} if shard.is_elsewhere else entries  # only now, so that all ranks refuse


@torch.no_grad()
def restored(
    group: Group, shard: Shard, options: Options, saved: Saved, replaced: State | None = None
) -> State:
    """A copy of the shard's share of the state, as its description has it.

    What is the memory of the state that it has `replaced`, as after `dcp.load`, needs no copy.
    """
    arithmetic = group.rule.arithmetic(shard.parameter.dtype)
    declared = group.rule.declare(options, shard.parameter.dtype)
    of_blocks = {name for name, entry in declared.items() if entry.extent is Extent.BLOCK}
    entries, state = entries_to_load(group, shard, options, saved), {}
    for name, entry in entries.items():
        value, dtype = saved.values[name], entry.dtype
        follows = is_plain(value) and entry.extent is not Extent.TENSOR and value.dtype in saved.arithmetic
        if dtype is None and follows:
            dtype = arithmetic if value.is_complex() else arithmetic.to_real()
        if name in of_blocks and (scales := saved.blocks(name)) is not None:
            state[name] = scales
        elif entry.extent is not Extent.ELEMENT:
            device = shard.weight.device if entry.on_device else None
            state[name] = copied_to(value if dtype is None else torch.as_tensor(value).to(dtype), device)
        elif replaced and _is_in_use(value, replaced.get(name), dtype, shard):
            state[name] = local_tensor(replaced[name])
        else:
            state[name] = torch.empty_like(
                shard.weight, dtype=dtype or value.dtype, device=shard.state_device, requires_grad=False
            )
            saved.fill(name, state[name])
    _convert_moments(state, declared, arithmetic)
    _convert_master(state, declared, shard.parameter.dtype, saved)
    as_loaded = of_blocks | {name for name, entry in entries.items() if entry.extent is not Extent.ELEMENT}
    return {name: value if name in as_loaded else shard.as_state(value) for name, value in state.items()}


def whole_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """An fp32 master that rounds to the weight. At a tie, that may take one step of fp32 towards it."""
    master = formats.joined(weight, remainder)
    return torch.where(master.to(weight.dtype) == weight, master, master.nextafter(weight.float()))


def _local_slice(shard: Shard, whole: Tensor) -> Tensor:
    """This rank's elements of a tensor that is shaped like all of a DTensor."""
    parameter: Any = shard.parameter
    if not shard.is_offloaded:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    local = whole.new_empty(local_tensor(parameter).shape)  # torch's way would take it to the device
    for box in region_of(shard.name, parameter).boxes(local):
        copy_overlap(box, Box((0,) * whole.dim(), whole))
    return local


def _placed_like(parameter: Tensor, value: Any) -> Any:
    """A whole quantised tensor is cut for a DTensor by slicing, which is all that such classes offer."""
    is_quantised = isinstance(value, Tensor) and not (is_plain(value) or is_dtensor(value) or value.is_sparse)
    if not (is_quantised and is_dtensor(parameter) and value.shape == parameter.shape):
        return value
    chunk = chunk_of(parameter)
    for dim, (offset, size) in enumerate(zip(chunk.offsets, chunk.sizes, strict=True)):
        if size != value.shape[dim]:
            value = value[(slice(None),) * dim + (slice(offset, offset + size),)]
    return wrapped_like(parameter, value)


def _as_saved(group: Group, shard: Shard, options: Options, saved: Saved) -> dict[str, Entry]:
    """The entries to read. Those in another format than the group's are read as they are, to be converted."""
    dtype, values = shard.parameter.dtype, saved.values
    entries = dict(group.describe(shard, options, values, saved.shaped))
    declared = group.rule.declare(options, dtype)
    for name in coded_moments(values):
        # torch's broadcast adds the form that was saved beside our own, which then goes.
        if name in values and name + CODES in declared:
            del entries[name + CODES], entries[name + SCALES]
        else:
            entries.pop(name, None)
            entries |= {name + CODES: Entry(Extent.ELEMENT, values[name + CODES].dtype), name + SCALES: _FP32}
    entries |= dict.fromkeys(coded_moments(declared), _FP32)
    wants_master = not declared.keys().isdisjoint(MASTERS.values())  # or the weights are their own
    for kind, name in MASTERS.items():
        entries.pop(name, None)
        is_intact = name in values and (name == MASTER or values[name].dtype == kind)  # torch's loader casts
        if is_intact and wants_master:
            entries[name] = master_entries(dtype, kind)[name]
    return {name: entries[name] for name in values if name in entries}


def _check(group: Group, shard: Shard, saved: Saved, name: str, entry: Entry) -> None:
    if str(name).startswith(STAGE_PREFIX) and name not in (group.stage_entries or ()):
        raise ArgumentError(
            f"The saved state of {shard.name} has {name}, which no stage here declares. Add that stage."
        )
    if any(moment + SCALES not in saved.values for moment in coded_moments([name])):
        raise ArgumentError(f"The saved {name} of {shard.name} has lost its scales. Save the whole state.")
    if entry.extent is Extent.ELEMENT and name not in saved.shaped:
        shape = tuple(getattr(saved.values[name], "shape", ()))
        raise ArgumentError(
            f"The saved {name} of {shard.name} has shape {shape}, and the parameter "
            f"{tuple(shard.parameter.shape)}. Load it into the model that saved it."
        )
    if entry.extent is Extent.OPAQUE and not saved.has_same_elements:
        raise ArgumentError(
            f"The saved {name} of {shard.name} belongs to a whole tensor, which is now cut between ranks. "
            "Build the buffers with split='tensors'."
        )


def _is_in_use(value: Tensor, own: Any, dtype: torch.dtype | None, shard: Shard) -> bool:
    if not is_plain(own):
        return False
    value, own = local_tensor(value), local_tensor(own)
    forms = {(each.shape, each.stride()) for each in (value, own, shard.weight)}
    has_dtype = value.dtype == own.dtype and dtype in (None, own.dtype)
    is_there = value.device == own.device == shard.state_device
    return len(forms) == 1 and has_dtype and is_there and value.data_ptr() == own.data_ptr()


def _convert_moments(state: State, declared: Description, arithmetic: torch.dtype) -> None:
    """The state's tensors are local. Codes keep their bits if their scales fit the shard's blocks."""
    for name in coded_moments(state):
        codes, scales = state.pop(name + CODES), state.pop(name + SCALES)
        if name + CODES not in declared:
            dtype = declared[name].dtype if name in declared else arithmetic
            state[name] = int8_moments.decoded(codes, scales).to(dtype)
        elif codes.dtype != declared[name + CODES].dtype:  # a user's rule has changed its `squares`
            state[name] = int8_moments.decoded(codes, scales)
        elif (vector := int8_moments.for_each_block(codes, scales)) is not None:
            state[name + CODES], state[name + SCALES] = codes, vector
        else:
            state[name] = int8_moments.decoded(codes, scales)
    for name in coded_moments(declared):
        if name in state:
            dtype = declared[name + CODES].dtype
            assert dtype is not None
            state[name + CODES], state[name + SCALES] = int8_moments.encoded(state.pop(name), dtype)


def _convert_master(state: State, declared: Description, dtype: torch.dtype, saved: Saved) -> None:
    """For a weight of `dtype`. A remainder means something only beside the weight that it was saved with."""
    found = {name: state.pop(name) for name in MASTERS.values() if name in state}
    wanted = [(kind, name) for kind, name in MASTERS.items() if name in declared]
    if not (found and wanted):
        return
    kind, name = wanted[0]
    source = next((other for other in found if other != name), name)
    master = found[source]
    if source != MASTER:
        if saved.weight_dtype == dtype and source == name:
            state[name] = master
            return
        if saved.weight_dtype != torch.bfloat16 and master.dtype == torch.int16:
            return  # the weights have been cast since
        master = whole_master(saved.weight(), master)
    state[name] = master if name == MASTER else formats.remainder_beside(master.to(dtype), master, kind)
