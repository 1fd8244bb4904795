"""One parameter's optimizer state: a record of its scalars, and a logical tensor for each of the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, dtensor_over, is_dtensor, layout_of, local_tensor, sharded_dimension
from gradkit.kernels.internal import formats
from gradkit.step.checkpoint.contents import Contents, Holders, Share
from gradkit.step.checkpoint.index import Version, dtype_name, dtype_named
from gradkit.step.checkpoint.loadable import plain_values
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.checkpoint.scales import read_own_blocks, read_scales, save_scales
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards.description import MASTER, MASTERS, STAGE_PREFIX, Extent, State
from gradkit.step.shards.region import Region, local_shape, placed_region, region_of
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.state.converting import whole_master
from gradkit.step.state.loading import Saved, entries_to_load, restored

_SCALARS = (int, float, bool, str, type(None))
_OWN_MASTER = "its own master"  # an entry of someone else's optimizer, which must not be taken for gradkit's


class Trained(NamedTuple):
    """A parameter of an optimizer."""

    group: Group
    options: Options
    shard: Shard
    keys: Sequence[str]  # in the checkpoint: one for each of its names
    weight_key: str
    region: Region

    def boxes(self, state: Tensor) -> list[Box]:
        return self.region.boxes(local_tensor(state), local_tensor(self.shard.parameter), self.shard.start)


def save_state(contents: Contents, trained: Trained, state: State) -> None:
    group, options, shard, keys, weight_key, _ = trained
    if shard.is_elsewhere:
        return
    holders = Holders(shard.team.ranks if shard.team else (), layout_of(shard.parameter).tied is not None)
    is_alone = group.stage_entries is None
    if is_alone and MASTER in state and MASTER not in group.rule.declare(options, shard.parameter.dtype):
        state = {_OWN_MASTER if name == MASTER else name: value for name, value in state.items()}
    entries = group.describe(shard, options, state, shaped := shard.shaped_alike(state))
    arithmetic = dtype_name(group.rule.arithmetic(shard.parameter.dtype))
    record: dict[str, Any] = {"dtype": arithmetic, "elementwise": [], "tensors": {}, "values": {}}
    weight = local_tensor(shard.parameter)
    share = Share(torch.empty_strided(weight.shape, weight.stride(), device="meta"), shard.start)
    is_private = True
    for name, value in sorted(state.items(), key=lambda item: str(item[0])):
        own_keys = [f"{key}/state/{name}" for key in keys]
        if entries[name].extent is Extent.ELEMENT:
            if name not in shaped:
                _check_elements(shard, name, value)
            record["elementwise"].append(name)
            is_known = entries[name].dtype is not None and not str(name).startswith(STAGE_PREFIX)
            contents.add_tensor(
                own_keys, local_tensor(value), trained.region, holders, share, is_computed=is_known
            )
        elif entries[name].extent is Extent.BLOCK:
            record.setdefault("blockwise", []).append(name)
            save_scales(contents, own_keys, value, shard, trained.region, holders)
        elif not is_plain(value):
            record["values"][name] = value
            is_private &= type(value) in _SCALARS
        elif (value.dim() or is_dtensor(value)) and shard.start is None:
            record["tensors"][name] = _placement_of(shard, value)
            contents.add_tensor(own_keys, local_tensor(value), region_of(own_keys[0], value), holders)
        else:
            record["values"][name] = plain_values(local_tensor(value), own_keys[0]).to("cpu", copy=True)
    is_own = shard.start is not None and any(entries[name].extent is Extent.OPAQUE for name in state)
    what, slice = f"The optimizer state of {weight_key}", _slice_of(shard) if is_own else ""
    contents.add_object([f"{key}/state" for key in keys], record, what, holders, slice, later=is_private)


def check_state(reader: Reader, trained: Trained) -> None:
    """Refuses all that `read_state` would, and keeps nothing."""
    group, options, shard, *_ = trained
    if shard.is_elsewhere:
        return
    saved = _saved_state(reader, trained)
    for name, entry in entries_to_load(group, shard, options, saved).items():
        if entry.extent is Extent.ELEMENT and saved.blocks(name) is None:
            saved.fill(name, torch.empty_like(shard.weight, device="meta", requires_grad=False))


def read_state(reader: Reader, trained: Trained) -> State:
    """This rank's shard of the state, ready to use."""
    group, options, shard, *_ = trained
    state = {} if shard.is_elsewhere else restored(group, shard, options, _saved_state(reader, trained))
    return {MASTER if name == _OWN_MASTER else name: value for name, value in state.items()}


def _saved_state(reader: Reader, trained: Trained) -> Saved:
    group, options, shard, keys, weight_key, region = trained
    key = f"{keys[0]}/state"
    slices = {version.slice for version in reader.index.entries.get(key, ())} - {""}
    if slices and _slice_of(shard) not in slices:
        raise CheckpointError(
            f"The optimizer keeps state for {weight_key} that belongs to the shards that saved it. Load "
            "it with the same ranks and buffers, or pass optimizer=None to load only the weights."
        )
    version = reader.version(key, slice=_slice_of(shard) if slices else "")
    record = reader.read_object(key, version)
    sources = {name: f"{key}/{name}" for name in record["elementwise"]}
    saved_dtype, masters = dtype_named(reader.version(weight_key, region).dtype), set(MASTERS.values())
    wants_master = not masters.isdisjoint(group.rule.declare(options, shard.parameter.dtype))
    if wants_master and masters.isdisjoint(sources) and saved_dtype != shard.parameter.dtype:
        sources[MASTER] = weight_key  # what the narrower weights lose is kept there
    versions = {name: reader.version(source, region) for name, source in sources.items()}
    values = record["values"] | {
        name: torch.empty(1, dtype=dtype_named(v.dtype)) for name, v in versions.items()
    }
    values |= {
        name: _read_tensor(reader, shard, f"{key}/{name}", at) for name, at in record["tensors"].items()
    }

    scales = record.get("blockwise", ())
    values |= dict.fromkeys(scales, torch.empty(1, dtype=torch.float32))

    def fill(name: str, out: Tensor) -> None:
        if name in scales:
            return read_scales(reader, f"{key}/{name}", shard, region, out)
        reader.read_into(sources[name], versions[name], trained.boxes(out))

    def blocks(name: str) -> Tensor | None:
        return read_own_blocks(reader, f"{key}/{name}", shard, region) if name in scales else None

    def weight() -> Tensor:
        out = torch.empty_like(shard.weight, dtype=saved_dtype, requires_grad=False)
        reader.read_into(weight_key, reader.version(weight_key, region), trained.boxes(out))
        return out

    # What differed between the ranks is read only by those that saved it.
    has_same_elements = (
        shard.start is None
        or bool(slices or version.ranks)
        or (
            bool(record["tensors"])
            and all(reader.version(f"{key}/{name}").ranks for name in record["tensors"])
        )
    )
    values = group.rule.accept_saved(shard, options, values)
    arithmetic = [dtype_named(record["dtype"])]
    return Saved(
        values, {*sources, *scales}, fill, arithmetic, has_same_elements, weight, saved_dtype, blocks
    )


def convert_weight(reader: Reader, trained: Trained, weight: Tensor) -> None:
    """A loaded weight that was saved in another dtype is rounded from its master, which has more digits."""
    keys, region = [f"{trained.keys[0]}/state/{name}" for name in MASTERS.values()], trained.region
    key = next((key for key in keys if any(map(reader.is_own, reader.index.entries.get(key, ())))), None)
    version = reader.version(trained.weight_key, region)
    if key is None or dtype_named(version.dtype) == weight.dtype:
        return

    def read(key: str, version: Version) -> Tensor:
        values = torch.empty_like(weight, dtype=dtype_named(version.dtype))
        reader.read_into(key, version, region.boxes(values))
        return values

    saved, master = read(trained.weight_key, version), read(key, reader.version(key, region))
    if weight.is_meta:
        return
    master = master if master.is_floating_point() or master.is_complex() else whole_master(saved, master)
    weight.copy_(formats.load_master(saved, master))


def _check_elements(shard: Shard, name: str, value: Any) -> None:
    if not is_plain(value) or local_tensor(value).shape != shard.weight.shape:
        raise CheckpointError(
            f"The optimizer's {name} of {shard.name} is not a dense tensor of the shape "
            f"{tuple(shard.weight.shape)}, as the weight is. Resize or drop the state of a resized weight."
        )


def _slice_of(shard: Shard) -> str:
    return f"elements {shard.extent}"


def _placement_of(shard: Shard, value: Tensor) -> list[int | None] | str:
    """The dimension that each mesh axis cuts; "local" if plain beside a DTensor; else "whole"."""
    if is_dtensor(value):
        return [sharded_dimension(placement) for placement in value.placements]
    return "local" if is_dtensor(shard.parameter) else "whole"


def _read_tensor(reader: Reader, shard: Shard, key: str, placement: list[int | None] | str) -> Tensor:
    """State of another shape than its parameter, such as Adafactor's factors."""
    version = reader.version(key)
    like, region, placements = shard.parameter, Region.whole(version.shape), None
    if is_dtensor(like) and placement != "local":
        from torch.distributed.tensor import Replicate, Shard

        mesh = like.device_mesh
        dims = (
            placement if isinstance(placement, list) and len(placement) == mesh.ndim else [None] * mesh.ndim
        )
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        region = placed_region(key, version.shape, mesh, placements)
    local = torch.empty(local_shape(region), dtype=dtype_named(version.dtype), device=shard.weight.device)
    reader.read_into(key, version, region.boxes(local))
    if placements is None:
        return local
    whole = torch.empty(version.shape, device="meta")
    return dtensor_over(local, mesh, placements, whole.shape, whole.stride())
