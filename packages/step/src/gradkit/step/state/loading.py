"""The one loader of a parameter's state, whether it comes from a state dict or a checkpoint."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, local_tensor, wrapped_like
from gradkit.kernels.internal import block_count
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards.description import (
    CODES,
    MASTER,
    MASTERS,
    SCALES,
    STAGE_PREFIX,
    Entry,
    Extent,
    State,
    coded_moments,
    master_entries,
)
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.state.converting import convert_master, convert_moments
from gradkit.step.torch_private import chunk_of, copied_to

_FP32 = Entry(Extent.ELEMENT, torch.float32)


class Saved(NamedTuple):
    """One parameter's state as it was stored."""

    values: State  # of those in `shaped`, only the dtype is read. Scales are one for each element.
    shaped: Collection[str]  # the entries that were shaped like their weights
    fill: Callable[[str, Tensor], object]  # writes the loading shard's elements of one of those
    arithmetic: Collection[torch.dtype]  # the dtype that the update then used, or all that it may have
    has_same_elements: bool  # whether the shard that saved it is the one that loads
    weight: Callable[[], Tensor]  # the shard's elements of the weight that it was saved beside
    weight_dtype: torch.dtype
    blocks: Callable[[str], Tensor | None]  # scales that were saved for this shard's blocks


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
    state, own_dtype = {}, shard.parameter.dtype
    arithmetic, declared = group.rule.arithmetic(own_dtype), group.rule.declare(options, own_dtype)
    entries = entries_to_load(group, shard, options, saved)
    for name, entry in entries.items():
        value = saved.values[name]
        follows = is_plain(value) and entry.extent is not Extent.TENSOR and value.dtype in saved.arithmetic
        dtype = entry.dtype or (
            (arithmetic if value.is_complex() else arithmetic.to_real()) if follows else None
        )
        if (
            name in declared
            and declared[name].extent is Extent.BLOCK
            and (scales := saved.blocks(name)) is not None
        ):
            state[name] = scales
        elif entry.extent is Extent.ELEMENT and _is_in_use(value, (replaced or {}).get(name), dtype, shard):
            state[name] = local_tensor(value)
        elif entry.extent is Extent.ELEMENT:
            state[name] = torch.empty_like(shard.weight, dtype=dtype or value.dtype, requires_grad=False)
            saved.fill(name, state[name])
        else:
            device = shard.weight.device if entry.on_device else None
            state[name] = copied_to(value if dtype is None else torch.as_tensor(value).to(dtype), device)
    as_loaded = {name for name, entry in entries.items() if entry.extent is not Extent.ELEMENT}
    convert_moments(state, declared, arithmetic)
    convert_master(state, declared, own_dtype, saved.weight_dtype, saved.weight)
    as_loaded |= {name for name, entry in declared.items() if entry.extent is Extent.BLOCK}
    return {name: value if name in as_loaded else shard.as_state(value) for name, value in state.items()}


def _is_in_use(value: Tensor, own: Any, dtype: torch.dtype | None, shard: Shard) -> bool:
    if not is_plain(own):
        return False
    value, own, weight = local_tensor(value), local_tensor(own), shard.weight
    forms = {(each.shape, each.stride(), each.device) for each in (value, own, weight)}
    return (
        len(forms) == 1
        and value.dtype == own.dtype == (dtype or own.dtype)
        and value.data_ptr() == own.data_ptr()
    )


def _as_saved(group: Group, shard: Shard, options: Options, saved: Saved) -> dict[str, Entry]:
    """The entries to read. Those in another format than the group's are read as they are, to be converted."""
    dtype, values = shard.parameter.dtype, saved.values
    entries = dict(group.describe(shard, options, values, saved.shaped))
    declared = group.rule.declare(options, dtype)
    for name in coded_moments(values):
        entries |= {name + CODES: Entry(Extent.ELEMENT, values[name + CODES].dtype), name + SCALES: _FP32}
    for name in coded_moments([*values, *declared]):
        if name in values and name + CODES in values:  # torch's broadcast adds what was saved to our own
            for own in (name + CODES, name + SCALES) if name + CODES in declared else (name,):
                entries.pop(own, None)
        if name in values and name + CODES in declared:
            entries[name] = _FP32
    for kind, name in MASTERS.items():
        entries.pop(name, None)
        is_intact = name in values and (name == MASTER or values[name].dtype == kind)  # torch's loader casts
        if is_intact and not declared.keys().isdisjoint(MASTERS.values()):  # or the weights are their own
            entries[name] = master_entries(dtype, kind)[name]
    return {name: entries[name] for name in values if name in entries}


def saved_in_memory(shard: Shard, values: State, arithmetic: Collection[torch.dtype], is_cut: bool) -> Saved:
    """State from a state dict: the shard's own if it `is_cut`, or else that of the whole parameter."""
    parameter, local_shape = shard.parameter, local_tensor(shard.parameter).shape
    # A DTensor's state may be one too, or local, or full.
    shapes = [shard.weight.shape] if is_cut and shard.start is not None else [parameter.shape, local_shape]

    def fill(name: str, out: Tensor) -> None:
        value = values[name]
        if is_dtensor(parameter) and not (is_cut or is_dtensor(value) or value.shape == local_shape):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        out.copy_(local_tensor(value) if is_cut else shard.cut_from(local_tensor(value)))

    def is_for_own_blocks(name: str) -> bool:
        codes = values.get(str(name).removesuffix(SCALES) + CODES)
        if codes is None or not str(name).endswith(SCALES) or values[name].shape == codes.shape:
            return False
        has_own_shape = local_tensor(codes).shape == shard.weight.shape
        return has_own_shape and local_tensor(values[name]).numel() == block_count(shard.weight.numel())

    def blocks(name: str) -> Tensor | None:
        if not is_for_own_blocks(name):
            return None
        return local_tensor(values[name]).reshape(-1).to(shard.weight.device, torch.float32, copy=True)

    values = {name: _placed_like(parameter, value) for name, value in values.items()}
    shaped = {name for name, value in values.items() if is_plain(value) and value.shape in shapes}
    shaped |= set(filter(is_for_own_blocks, values))
    has_same_elements = is_cut or shard.start is None or shard.is_elsewhere
    return Saved(
        values,
        shaped,
        fill,
        arithmetic,
        has_same_elements,
        lambda: shard.weight.detach(),
        parameter.dtype,
        blocks,
    )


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


def _check(group: Group, shard: Shard, saved: Saved, name: str, entry: Entry) -> None:
    if str(name).startswith(STAGE_PREFIX) and name not in (group.stage_entries or ()):
        raise ArgumentError(
            f"The saved state of {shard.name} has {name}, which no stage here declares. Add that stage."
        )
    if (moment := coded_moments([name])) and moment[0] + SCALES not in saved.values:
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
