"""Giving the entries of offloaded state their places in pinned memory.

All that are new at one time share a slab, entry by entry: first every shard's mean, then every variance. So
neighbours travel in one copy. State that a load or a script has put elsewhere moves in the same way.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import local_tensor, memory_order
from gradkit.kernels.internal import block_count
from gradkit.step.shards.description import CODES, Description, Entry, Extent, State, wide
from gradkit.step.shards.host_tensor import HostTensor, Location, location_of, store
from gradkit.step.shards.pinned import Slab
from gradkit.step.shards.shard import Shard, is_plain

ALIGNMENT = 16  # that of the kernels' widest accesses

_CAST_ELEMENTS = 1 << 20  # of a weight, widened at a time to be its first master


class Wanted(NamedTuple):
    shard: Shard
    state: State
    entries: Description  # those that are missing are made


class _Move(NamedTuple):
    wanted: Wanted
    name: str
    form: Tensor  # on the meta device


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def host(wanted: Sequence[Wanted], device: torch.device) -> None:
    """Afterwards, each entry with values for elements or blocks is a whole `HostTensor`, or empty."""
    moves: dict[str, list[_Move]] = {}
    for each in wanted:
        for name, form in _misplaced(each):
            moves.setdefault(name, []).append(_Move(each, name, form))
    if moves:
        _move([move for alike in moves.values() for move in alike], device)


def _misplaced(wanted: Wanted) -> list[tuple[str, Tensor]]:
    (shard, state, entries), found = wanted, []
    weight, strides = shard.weight, None
    for name, entry in entries.items():
        if entry.extent is Extent.TENSOR or not weight.numel():
            shard.entry_in(state, name, entry)
            continue
        is_elements = entry.extent is Extent.ELEMENT
        shape = weight.shape if is_elements else (block_count(weight.numel()),)
        value = _checked(shard, name, state[name], shape) if name in state else None
        strides = strides or _strides(wanted)
        own_strides = strides if is_elements else (1,)
        if value is None or not _is_in_place(value, own_strides):
            dtype = (entry.dtype or wide(weight.dtype)) if value is None else value.dtype
            found.append((name, torch.empty_strided(shape, own_strides, dtype=dtype, device="meta")))
    return found


def _checked(shard: Shard, name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
    """The local tensor. Its form is read past a `HostTensor`, through which each attribute is slow."""
    local = local_tensor(value)
    location = location_of(local)
    if not (location or is_plain(local)) or (location.values if location else local).shape != shape:
        raise StateError(
            f"The optimizer's {name} of {shard.name} is not a dense tensor of the shape {tuple(shape)}. "
            "Resize or drop the state of a resized weight."
        )
    return local


def _strides(wanted: Wanted) -> tuple[int, ...]:
    """Those of all its entries. Blocks follow the memory of 8-bit codes, so those stay as they lie."""
    like = wanted.shard.weight
    for name in wanted.entries:
        if name.endswith(CODES) and name in wanted.state:
            like = _checked(wanted.shard, name, wanted.state[name], like.shape)
            break
    if like.is_contiguous() or isinstance(like, HostTensor):
        return like.stride()
    return torch.empty_like(like, device="meta").stride()  # without gaps


def _is_in_place(value: Tensor, strides: tuple[int, ...]) -> bool:
    if (location := location_of(value)) is None or location.slab.device is None:
        return False
    return location.is_whole_entry and location.values.stride() == strides


@torch.inference_mode(False)
@torch.no_grad()
def _move(moves: Sequence[_Move], device: torch.device) -> None:
    *offsets, size = accumulate((padded(move.form.nbytes) for move in moves), initial=0)
    # It is a shared mapping, as CUDA's own are, since Linux copies private pinned pages for each fork.
    slab, new = Slab(-1, size), []
    for ((shard, state, entries), name, form), offset in zip(moves, offsets, strict=True):
        values = slab.tensor(offset, form)
        tensor: Tensor = HostTensor(Location(values, slab, offset, values.data_ptr(), values.nbytes))
        if entries[name].extent is Extent.ELEMENT:
            tensor = shard.as_state(tensor)
        if name in state:  # before pinning takes all the pages, so that the host never has the state twice
            values.copy_(local_tensor(state[name]))
            state[name] = tensor
        else:
            new.append((shard, state, name, entries[name], tensor))
    slab.pin(device)
    for shard, state, name, entry, tensor in new:
        _start(shard, entry, local_tensor(tensor))
        state[name] = tensor


def _start(shard: Shard, entry: Entry, tensor: Tensor) -> None:
    """New pages are zero already."""
    if not entry.starts_as_weight:
        return
    location = location_of(tensor)
    assert location is not None
    order = memory_order(location.values)
    targets = location.values.permute(order).view(-1).split(_CAST_ELEMENTS)
    sources = shard.weight.detach().permute(order).reshape(-1).split(_CAST_ELEMENTS)
    for target, source in zip(targets, sources, strict=True):
        store(HostTensor(location._replace(values=target)), source.to(target.dtype))
