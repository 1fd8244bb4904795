"""One parameter's optimizer state: a record of its scalars, and a logical tensor for each of the rest."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import (
    CPU,
    copy_overlap,
    dtensor_over,
    is_dtensor,
    layout_of,
    local_tensor,
    memory_order,
    sharded_dimension,
)
from gradkit.kernels.internal import formats
from gradkit.step.checkpoint.contents import Contents, Holders
from gradkit.step.checkpoint.index import dtype_name, dtype_named
from gradkit.step.checkpoint.loadable import plain_values
from gradkit.step.checkpoint.models import MODEL, ModelState
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.rules.rule import Group, Options
from gradkit.step.shards import int8_moments
from gradkit.step.shards.description import MASTER, MASTERS, STAGE_PREFIX, Description, Extent, State
from gradkit.step.shards.host_tensor import settled
from gradkit.step.shards.region import Region, Run, local_shape, placed_region, region_of
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.state.loading import Saved, entries_to_load, restored, whole_master

_SCALARS = (int, float, bool, str, type(None))
_OWN_MASTER = "its own master"  # an entry of someone else's optimizer, which must not be taken for gradkit's


class ParameterState:
    def __init__(self, group: Group, options: Options, shard: Shard, scope: str, models: ModelState) -> None:
        if not (weight_keys := models.keys_of(shard.parameter)):
            raise CheckpointError(
                f"The optimizer trains {shard.name}, which is not in the model's state_dict(). "
                "Pass every module that it trains, in a list or dict."
            )
        self._group, self._options, self._shard, self.parameter = group, options, shard, shard.parameter
        self.keys = [scope + key.removeprefix(MODEL) for key in weight_keys]  # one for each of its names
        self._key, self.weight_key = f"{self.keys[0]}/state", weight_keys[0]
        self._own_slice = f"elements {shard.extent}"  # of a record that loads only onto this shard
        self._weight_region = models.regions[self.weight_key]
        order, numel = memory_order(local_tensor(shard.parameter)), shard.place.numel if shard.place else 0
        self._region = self._weight_region.cut(order, shard.start, numel)

    def save_into(self, contents: Contents, state: State) -> None:
        group, shard = self._group, self._shard
        if shard.is_elsewhere:
            return
        holders = Holders(shard.team.ranks if shard.team else (), layout_of(shard.parameter).tied is not None)
        if group.stage_entries is None and MASTER in state and MASTER not in self._declared():
            state = {_OWN_MASTER if name == MASTER else name: value for name, value in state.items()}
        shaped = shard.shaped_alike(state)
        entries = group.describe(shard, self._options, state, shaped)
        arithmetic = dtype_name(group.rule.arithmetic(shard.parameter.dtype))
        record: dict[str, Any] = {"dtype": arithmetic, "elementwise": [], "tensors": {}, "values": {}}
        is_private = True  # whether training cannot change the record
        for name in sorted(state, key=str):
            value, entry, keys = state[name], entries[name], [f"{key}/state/{name}" for key in self.keys]
            if entry.extent is Extent.ELEMENT:
                if name not in shaped:
                    _check_elements(shard, name, value)
                record["elementwise"].append(name)
                is_computed = entry.dtype is not None and not str(name).startswith(STAGE_PREFIX)
                contents.add_tensor(keys, settled(local_tensor(value)), self._region, holders, is_computed)
            elif entry.extent is Extent.BLOCK:
                record.setdefault("blockwise", []).append(name)
                region = int8_moments.region_of_vector(self._region)
                contents.add_tensor(keys, settled(value), region, holders)
            elif not is_plain(value):
                record["values"][name] = value
                is_private &= type(value) in _SCALARS
            elif (value.dim() or is_dtensor(value)) and shard.start is None:
                record["tensors"][name] = _placement_of(shard, value)
                contents.add_tensor(keys, local_tensor(value), region_of(keys[0], value), holders)
            else:
                record["values"][name] = plain_values(local_tensor(value), keys[0]).to("cpu", copy=True)
        is_own = shard.start is not None and any(entries[name].extent is Extent.OPAQUE for name in state)
        what, slice = f"The optimizer state of {self.weight_key}", self._own_slice if is_own else ""
        contents.add_object([f"{key}/state" for key in self.keys], record, what, holders, slice, is_private)

    def check(self, reader: Reader) -> None:
        """Refuses all that `read` would, and keeps nothing."""
        if self._shard.is_elsewhere:
            return
        saved = self._saved(reader)
        for name, entry in entries_to_load(self._group, self._shard, self._options, saved).items():
            if entry.extent is Extent.ELEMENT and saved.blocks(name) is None:
                saved.fill(name, torch.empty_like(self._shard.weight, device="meta", requires_grad=False))

    def read(self, reader: Reader) -> State:
        """This rank's shard of the state, ready to use."""
        if self._shard.is_elsewhere:
            return {}
        state = restored(self._group, self._shard, self._options, self._saved(reader))
        return {MASTER if name == _OWN_MASTER else name: value for name, value in state.items()}

    def convert_weight(self, reader: Reader, weight: Tensor) -> None:
        """A weight that was saved in another dtype is rounded from its master, which has more digits."""
        keys, region = [f"{self._key}/{name}" for name in MASTERS.values()], self._weight_region
        keys = [key for key in keys if any(map(reader.is_own, reader.versions(key)))]
        if not keys or self._saved_dtype(reader, self.weight_key) == weight.dtype:
            return
        device = CPU if self._shard.is_offloaded and not weight.is_meta else weight.device
        saved, master = (_read_like(reader, k, region, weight, device) for k in (self.weight_key, keys[0]))
        if not weight.is_meta:
            is_whole = master.is_floating_point() or master.is_complex()
            weight.copy_(formats.load_master(saved, master if is_whole else whole_master(saved, master)))

    def _declared(self) -> Description:
        return self._group.rule.declare(self._options, self.parameter.dtype)

    def _saved_dtype(self, reader: Reader, key: str) -> torch.dtype:
        return dtype_named(reader.version(key, self._region).dtype)

    def _saved(self, reader: Reader) -> Saved:
        key, shard, region = self._key, self._shard, self._region
        slices = {version.slice for version in reader.versions(key)} - {""}
        if slices and self._own_slice not in slices:
            raise CheckpointError(
                f"The optimizer keeps state for {self.weight_key} that belongs to the shards that saved it. "
                "Load it with the same ranks and buffers, or pass optimizer=None to load only the weights."
            )
        version = reader.version(key, slice=self._own_slice if slices else "")
        record = reader.read_object(key, version)
        sources = {name: f"{key}/{name}" for name in record["elementwise"]}
        scales = {name: f"{key}/{name}" for name in record.get("blockwise", ())}
        weight_dtype, masters = self._saved_dtype(reader, self.weight_key), set(MASTERS.values())
        lacks_master = masters.isdisjoint(sources) and not masters.isdisjoint(self._declared())
        if lacks_master and weight_dtype != self.parameter.dtype:
            sources[MASTER] = self.weight_key  # what the narrower weights lose is kept there
        values = dict(record["values"])
        for name, source in sources.items():
            values[name] = torch.empty(1, dtype=self._saved_dtype(reader, source))
        for name, placement in record["tensors"].items():
            values[name] = _read_tensor(reader, shard, f"{key}/{name}", placement)
        values |= dict.fromkeys(scales, torch.empty(1, dtype=torch.float32))

        def fill(name: str, out: Tensor) -> None:
            if name in scales:
                _read_scales(reader, scales[name], region, out)
            else:
                reader.read_into(sources[name], region, out)

        def blocks(name: str) -> Tensor | None:
            return _read_vector(reader, scales[name], region, shard.state_device) if name in scales else None

        def weight() -> Tensor:
            return _read_like(reader, self.weight_key, region, shard.weight.detach(), shard.state_device)

        # What differed between the ranks is read only by those that saved it.
        differed = [reader.version(f"{key}/{name}").ranks for name in record["tensors"]]
        is_same = shard.start is None or bool(slices or version.ranks or (differed and all(differed)))
        values = self._group.rule.accept_saved(shard, self._options, values)
        arithmetic = [dtype_named(record["dtype"])]
        return Saved(values, {*sources, *scales}, fill, blocks, weight, weight_dtype, arithmetic, is_same)


def _check_elements(shard: Shard, name: str, value: Any) -> None:
    if not is_plain(value) or local_tensor(value).shape != shard.weight.shape:
        raise CheckpointError(
            f"The optimizer's {name} of {shard.name} is not a dense tensor of the shape "
            f"{tuple(shard.weight.shape)}, as the weight is. Resize or drop the state of a resized weight."
        )


def _placement_of(shard: Shard, value: Tensor) -> list[int | None] | str:
    """The dimension that each mesh axis cuts; "local" if plain beside a DTensor; else "whole"."""
    if is_dtensor(value):
        return [sharded_dimension(placement) for placement in value.placements]
    return "local" if is_dtensor(shard.parameter) else "whole"


def _read_like(reader: Reader, key: str, region: Region, like: Tensor, device: torch.device) -> Tensor:
    """In the dtype that it was saved in."""
    values = torch.empty_like(like, dtype=dtype_named(reader.version(key, region).dtype), device=device)
    return reader.read_into(key, region, values)


def _read_tensor(reader: Reader, shard: Shard, key: str, placement: list[int | None] | str) -> Tensor:
    """State of another shape than its parameter, such as Adafactor's factors."""
    shape, dtype, *_ = reader.version(key)
    empty = functools.partial(torch.empty, dtype=dtype_named(dtype), device=shard.weight.device)
    if not is_dtensor(shard.parameter) or placement == "local":
        return reader.read_into(key, Region.whole(shape), empty(shape))
    from torch.distributed.tensor import Replicate, Shard

    mesh = shard.parameter.device_mesh
    dims = placement if isinstance(placement, list) and len(placement) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    region, whole = placed_region(key, shape, mesh, placements), torch.empty(shape, device="meta")
    local = reader.read_into(key, region, empty(local_shape(region)))
    return dtensor_over(local, mesh, placements, whole.shape, whole.stride())


def _read_vector(reader: Reader, key: str, codes: Region, device: torch.device) -> Tensor | None:
    """The scales of the blocks of these 8-bit codes, if those are the blocks that were saved."""
    vector = int8_moments.region_of_vector(codes)
    if not any(version.slice == vector.slice for version in reader.versions(key)):
        return None
    scales = torch.empty(vector.numel, dtype=torch.float32, device="cpu")
    return reader.read_into(key, vector, scales).to(device)


def _read_scales(reader: Reader, key: str, region: Region, out: Tensor) -> None:
    """Writes the scale of each element, from the vectors that cover any of them."""
    if (own := _read_vector(reader, key, region, out.device)) is not None:
        out.copy_(int8_moments.for_each_element(out, own))
        return
    targets = region.boxes(out)
    for label in dict.fromkeys(version.slice for version in reader.versions(key)):
        saved = int8_moments.region_of_codes(label, region.shape)
        if saved.slice == region.slice and all(map(_meet, saved.runs, region.runs)):
            vector = _read_vector(reader, key, saved, out.device)
            assert vector is not None
            for source in saved.boxes(int8_moments.spread(vector, saved)):
                for target in targets:
                    copy_overlap(target, source)


def _meet(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    return any(a < b + m and b < a + n for a, n in ours for b, m in theirs)
