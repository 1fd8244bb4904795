"""A shard in a state dict. It tells torch.distributed.checkpoint where its elements belong.

A script from DDP would take one rank's shard for all of the state, so pickling one is refused. Asking for a
state dict is harmless: frameworks do so on every rank.
"""

from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, is_dtensor
from gradkit.step.rules.rule import Group, Options, members_of, shards_in
from gradkit.step.shards.description import Extent, State
from gradkit.step.shards.host_tensor import HostTensor, settled
from gradkit.step.shards.int8_moments import has_rows_of_blocks
from gradkit.step.shards.region import Region
from gradkit.step.shards.shard import Shard
from gradkit.step.torch_private import check_dcp_asks_tensors, chunk_of, without_memory

EXTENT = "gradkit_extent"  # the attribute that a saved one keeps. It is part of the stored format.

COPIES = frozenset(
    {Tensor.__deepcopy__, Tensor.clone, Tensor.contiguous, Tensor.cpu, Tensor.cuda, Tensor.detach}
    | {Tensor.pin_memory, Tensor.to, torch.clone, torch.empty_like, torch.zeros_like}
)

_LOCAL = Tensor, HostTensor  # the classes of state that say nothing of where it belongs
_OWN_SHARD = (
    "belongs to each rank's own shard, which torch.distributed.checkpoint would take for copies. Build the "
    "buffers with split='tensors', or use gradkit.step.save_checkpoint."
)
_ONLY_A_SHARD = """\
Under ZeRO this is only one rank's shard of the optimizer state, so the rest would be lost. Nothing usable \
was written, and torch.save has emptied its file. Gather the state first:

    optimizer.consolidate_state_dict(to=0)  # on every rank, so outside any `if rank == 0`
    if rank == 0:
        torch.save(optimizer.state_dict(), path)

Or have every rank call gradkit.step.save_checkpoint(folder, model, optimizer), or save its own \
optimizer.shard_state_dict(). In a framework, give compose() the optimizer that Accelerate has prepared, or \
use ComposedTrainer or ComposedStrategy, which gather it themselves."""


class Wrapper(Tensor):
    """It has no memory of its own, and its `__torch_function__` passes each operation on to what it wraps.

    torch's stagers copy such a tensor through its own operations and attributes. Any other becomes a plain
    tensor of its `size()`, which would be saved as something that it is not.
    """

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions that ask no `__torch_function__`, such as `torch.tensor`."""
        return cls.__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    @classmethod
    def _call_unwrapped(cls, func: Any, args: Any, kwargs: Any, unwrap: Callable[[Any], Tensor]) -> Any:
        """Calls `func` with each tensor of this class unwrapped, also in lists."""

        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return unwrap(value) if isinstance(value, cls) else value

        return func(*plain(args), **{key: plain(value) for key, value in (kwargs or {}).items()})

    def data_ptr(self) -> int:
        return 0  # torch 2.13's stagers ask this, and later ones the storage


class Tag(NamedTuple):
    """What a `ShardTensor` says of itself."""

    name: str  # of its parameter
    region: Region
    extent: list[int] | None = None  # as the shard's
    has_rows_of_blocks: bool = False
    refusal: str = ""  # why torch.distributed.checkpoint cannot take it
    may_be_pickled: bool = True


class ShardTensor(Wrapper):
    """It computes as the plain shard does. Only `size()` is the whole's, which torch checks."""

    local: Tensor
    tag: Tag

    def __new__(cls, local: Tensor, tag: Tag) -> "ShardTensor":
        self = without_memory(cls, local)
        self.local, self.tag = local, tag
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = cls._call_unwrapped(func, args, kwargs, unwrapped)
        first = args[0] if args else None
        if isinstance(first, cls) and (func in COPIES or result is first.local):
            return first if result is first.local else cls(result, first.tag)
        return result

    def size(self, dim: Any = None) -> Any:
        check_dcp_asks_tensors()
        is_of_whole = dim is None and not self.tag.refusal
        return torch.Size(self.tag.region.shape) if is_of_whole else self.local.size(dim)

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        if size == (self.size(),):  # as a stager asks for its copy
            return ShardTensor(torch.empty_like(self.local, **options), self.tag)
        return self.local.new_empty(*size, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.tag.may_be_pickled:
            refusal_to_write()
        plain = settled(self.local).detach()
        if self.tag.extent:
            setattr(plain, EXTENT, self.tag.extent)
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        from gradkit.step.state.slice_index import index_of

        properties = metadata.TensorProperties.create_from_tensor(self.local)
        return [
            planner.WriteItem(
                index_of(fqn, chunk.offsets, self.tag.region.slice),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(box.offsets), box.values.shape) for box in self._boxes()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(box.values for box in self._boxes() if box.offsets == tuple(index.offset))

    def _boxes(self) -> list[Box]:
        if self.tag.refusal:
            raise CheckpointError(f"The optimizer state of {self.tag.name} {self.tag.refusal}")
        region = self.tag.region
        corner = tuple(runs[0][0] for runs in region.runs)
        # Even an empty tensor needs a chunk, or its key would be missing.
        return region.boxes(self.local) or [Box(corner, self.local)]


class _Unwritable(str):
    """As a key, it outlasts code that rebuilds a dict, and it is there even if this rank has no tensors."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refusal_to_write()

    def __copy__(self) -> "_Unwritable":
        return self

    def __deepcopy__(self, memo: object) -> "_Unwritable":
        return self


# dcp.async_save may write from another process.
ForkingPickler.register(ShardTensor, lambda tensor: (ShardTensor, (tensor.local, tensor.tag)))
ForkingPickler.register(_Unwritable, lambda key: (str, (str(key),)))


def refusal_to_write() -> NoReturn:
    raise CheckpointError(_ONLY_A_SHARD)


def make_unwritable(state_dict: dict[str, Any]) -> None:
    entries = [(_Unwritable(key) if key == "state" else key, value) for key, value in state_dict.items()]
    state_dict.clear()
    state_dict.update(entries)


def unwrapped(value: Any) -> Any:
    return value.local if isinstance(value, ShardTensor) else value


def extent_of(value: object) -> list[int] | None:
    """Which shard a value of a state dict says that it is."""
    return value.tag.extent if isinstance(value, ShardTensor) else getattr(value, EXTENT, None)


def tag_shards(
    state: dict[int, State], groups: Sequence[Group], param_groups: Sequence[Options], may_be_pickled: bool
) -> None:
    """Makes each of ZeRO's tensors say which shard it is."""
    for number, (group, options, shard) in enumerate(members_of(groups, param_groups)):
        if shard.extent is None or not (own := state.get(number)):
            continue
        entries = group.describe(shard, options, own, shard.shaped_alike(own))
        extents = {name: entries[name].extent for name in own}
        is_opaque = shard.start is not None and Extent.OPAQUE in extents.values()
        region = _region_for_torch(shard, shard.extent)
        has_rows = not is_opaque and has_rows_of_blocks(shard.parameter, region.order)
        refusal = _OWN_SHARD if is_opaque else ""
        tag = Tag(shard.name, region, shard.extent, has_rows, refusal, may_be_pickled)
        state[number] = dict(own)
        for name, value in own.items():
            if type(value) in _LOCAL and (is_opaque or extents[name] in (Extent.ELEMENT, Extent.BLOCK)):
                state[number][name] = ShardTensor(value, tag)


def tag_slices(state: dict[int, State], groups: Sequence[Group]) -> None:
    """Likewise for plain tensors that `set_layout` has cut, where ZeRO has not."""
    for number, shard in enumerate(shards_in(groups)):
        if number in state and shard.team is None and (slice := _plain_slice(shard)):
            own = state[number] = dict(state[number])
            for name, value in own.items():
                if type(value) in _LOCAL and value.dim():
                    own[name] = ShardTensor(value, Tag(shard.name, Region.whole(value.shape, slice)))


def _region_for_torch(shard: Shard, extent: list[int]) -> Region:
    """Where torch takes the weight to lie. That is one run in each dimension, which may be empty."""
    region = Region.whole(shard.parameter.shape, _plain_slice(shard))
    if is_dtensor(shard.parameter):
        chunk = chunk_of(shard.parameter)
        region = region._replace(runs=tuple((run,) for run in zip(chunk.offsets, chunk.sizes, strict=True)))
    _, numel, *order = extent
    return region.cut(order, shard.start, numel)


def _plain_slice(shard: Shard) -> str:
    """Which slice of a plain tensor the local one is. torch knows nothing of those."""
    return "" if is_dtensor(shard.parameter) else ", ".join(map(str, shard.slice_coordinates))
