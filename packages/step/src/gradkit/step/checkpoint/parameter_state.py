"""One parameter's optimizer state: a record of its scalars, and a logical tensor for each of the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, is_dtensor, layout_of, local_tensor, sharded_dimension
from gradkit.step.checkpoint.contents import Contents, Holders, is_dense
from gradkit.step.checkpoint.index import Version, dtype_name, dtype_named
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.checkpoint.regions import Region, local_shape, placed_region, region_of
from gradkit.step.part import MASTER, Part, State

# torch's scalars, which for a 0-d parameter have the shape of state for each element.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})


class Trained(NamedTuple):
    """A parameter of an optimizer."""

    part: Part
    keys: Sequence[str]  # in the checkpoint: one for each of its names
    weight_key: str
    region: Region
    has_masters: bool  # whether the optimizer works in fp32 on 16-bit weights
    scalars_on_device: bool

    @property
    def working_dtype(self) -> torch.dtype:
        return self.part.state_dtype if self.has_masters else self.part.parameter.dtype

    def boxes(self, state: Tensor) -> list[Box]:
        return self.region.boxes(local_tensor(state), local_tensor(self.part.parameter), self.part.start)


def save_state(contents: Contents, trained: Trained, state: State) -> None:
    part = trained.part
    if part.is_elsewhere:
        return
    team = part.store.settings.shard_team.ranks if part.sharded and part.store else ()
    holders = Holders(team, layout_of(part.parameter).tied is not None)
    record: dict[str, Any] = {"dtype": dtype_name(trained.working_dtype), "elementwise": [], "tensors": {}}
    record["values"] = {}
    for name, value in sorted(state.items(), key=lambda item: str(item[0])):
        if is_elementwise := _is_elementwise(part, name, value):
            record["elementwise"].append(name)
            region, boxes = trained.region, trained.boxes(value)
        elif is_dense(value) and (value.dim() or is_dtensor(value)):
            record["tensors"][name] = _placement_of(part, value)
            region = region_of(f"{name} of {trained.weight_key}", value)
            boxes = region.boxes(local_tensor(value))
        else:
            record["values"][name] = (
                value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
            )
            continue
        for key in trained.keys:
            contents.add_tensor(
                f"{key}/state/{name}", value.dtype, region, boxes, holders, is_share=is_elementwise
            )
    what = f"The optimizer state of {trained.weight_key}"
    contents.add_object([f"{key}/state" for key in trained.keys], record, what, holders)


def read_state(reader: Reader, trained: Trained) -> State:
    """This rank's part of the state, ready to use."""
    part, key = trained.part, f"{trained.keys[0]}/state"
    if part.is_elsewhere:
        return {}
    record = reader.read_object(key, reader.version(key))
    state = {name: _placed_value(trained, name, value) for name, value in record["values"].items()}

    def dtype_for(version: Version) -> torch.dtype:
        return trained.working_dtype if version.dtype == record["dtype"] else dtype_named(version.dtype)

    wants_master = trained.has_masters and part.needs_master
    for name in record["elementwise"]:
        if name != MASTER or wants_master:
            version = reader.version(f"{key}/{name}", trained.region)
            state[name] = _read_elementwise(reader, trained, f"{key}/{name}", version, dtype_for(version))
    if wants_master and MASTER not in state:
        weight = reader.version(trained.weight_key, trained.region)
        if dtype_named(weight.dtype) != part.parameter.dtype:  # what the narrower weights lose is kept here
            state[MASTER] = _read_elementwise(reader, trained, trained.weight_key, weight, part.state_dtype)
    for name, placement in record["tensors"].items():
        version = reader.version(f"{key}/{name}")
        state[name] = _read_tensor(reader, part, f"{key}/{name}", version, dtype_for(version), placement)
    return state


def widen_weight(reader: Reader, trained: Trained, weight: Tensor) -> None:
    """A staged weight that was saved in 16 bits, and is now wider, takes the digits of its master."""
    key = f"{trained.keys[0]}/state/{MASTER}"
    if trained.part.needs_master or not reader.has(key):
        return
    master = torch.empty_like(weight)
    reader.read_into(key, reader.version(key, trained.region), trained.region.boxes(master))
    narrow = dtype_named(reader.version(trained.weight_key, trained.region).dtype)
    weight.copy_(torch.where(master.to(narrow) == weight, master, weight))  # unless it was set from outside


def _is_elementwise(part: Part, name: str, value: Any) -> bool:
    if not is_dense(value) or (name in _SCALARS and not value.dim()):
        return False
    if part.start is None and is_dtensor(part.parameter):
        like = part.parameter
        return is_dtensor(value) and (value.shape, value.placements) == (like.shape, like.placements)
    return bool(value.shape == part.weight.shape)


def _placement_of(part: Part, value: Tensor) -> list[int | None] | str:
    """The dimension that each mesh axis cuts; "local" if plain beside a DTensor; else "whole"."""
    if is_dtensor(value):
        return [sharded_dimension(placement) for placement in value.placements]
    return "local" if is_dtensor(part.parameter) else "whole"


def _placed_value(trained: Trained, name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and (trained.scalars_on_device or name not in ("step", "mu_product")):
        return value.to(trained.part.weight.device)
    return value


def _read_elementwise(
    reader: Reader, trained: Trained, key: str, version: Version, dtype: torch.dtype
) -> Tensor:
    local = torch.empty_like(trained.part.weight, dtype=dtype, requires_grad=False)
    reader.read_into(key, version, trained.boxes(local))
    return trained.part.as_state(local)


def _read_tensor(
    reader: Reader,
    part: Part,
    key: str,
    version: Version,
    dtype: torch.dtype,
    placement: list[int | None] | str,
) -> Tensor:
    """State of another shape than its parameter, such as Adafactor's factors."""
    if part.start is not None and version.ranks is None and version.shape:
        raise CheckpointError(f"{key} belongs to a whole tensor. Build the buffers with split='tensors'.")
    like, region, placements = part.parameter, Region.whole(version.shape), None
    if is_dtensor(like) and placement != "local":
        from torch.distributed.tensor import DTensor, Replicate, Shard

        mesh = like.device_mesh
        dims = (
            placement if isinstance(placement, list) and len(placement) == mesh.ndim else [None] * mesh.ndim
        )
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        region = placed_region(key, version.shape, mesh, placements)
    local = torch.empty(local_shape(region), dtype=dtype, device=part.weight.device)
    reader.read_into(key, version, region.boxes(local))
    if placements is None:
        return local
    whole = torch.empty(version.shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
