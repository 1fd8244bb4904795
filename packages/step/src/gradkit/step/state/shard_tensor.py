"""A ZeRO shard in a state dict, which tells torch.distributed.checkpoint where its elements belong."""

import math
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, boxes_of, is_dtensor, local_tensor, sharded_dimension, view_in_order
from gradkit.step.shards.shard import Shard
from gradkit.step.state.guard import refusal_to_write
from gradkit.step.state.wrapper import COPIES, Wrapper, call_unwrapped
from gradkit.step.torch_private import check_dcp_asks_tensors, chunk_of, without_memory

EXTENT = "gradkit_extent"  # the attribute that a saved one keeps. It is part of the stored format.

_OWN_SHARD = (
    "belongs to each rank's own shard, which torch.distributed.checkpoint would take for copies. Build the "
    "buffers with split='tensors', or use gradkit.step.save_checkpoint."
)


class Position(NamedTuple):
    name: str
    extent: list[int]  # as a shard's. Empty where ZeRO does not share the tensor out.
    is_flat: bool
    local_shape: Sequence[int]
    offsets: Sequence[int]  # of the local weight in the whole one
    shape: Sequence[int] | None  # of the whole. None beside state that belongs to this shard alone.
    cuts_in_a_row: int = 1
    block: int = 1  # how many elements along a row each value is for
    refusal: str = _OWN_SHARD  # why `shape` is None
    slice: Sequence[int] = ()  # the coordinates of a plain slice, of which torch knows nothing
    may_be_written: bool = True

    @classmethod
    def of(cls, shard: Shard, can_be_joined: bool, may_be_written: bool) -> "Position":
        parameter, local_shape = shard.parameter, tuple(local_tensor(shard.parameter).shape)
        offsets = tuple(chunk_of(parameter).offsets) if is_dtensor(parameter) else (0,) * len(local_shape)
        shape = tuple(parameter.shape) if can_be_joined else None
        return cls(
            shard.name,
            shard.extent or [],
            shard.start is not None,
            local_shape,
            offsets,
            shape,
            cuts_in_a_row(parameter),
            slice=() if is_dtensor(parameter) else shard.slice_coordinates,
            may_be_written=may_be_written,
        )

    @classmethod
    def of_slice(cls, shard: Shard, values: Tensor) -> "Position":
        shape = tuple(values.shape)
        return cls(shard.name, [], False, shape, (0,) * len(shape), shape, slice=shard.slice_coordinates)

    def in_blocks(self, block: int) -> "Position":
        assert self.shape is not None
        local_shape, offsets, shape = (
            (*each[:-1], each[-1] // block) for each in (self.local_shape, self.offsets, self.shape)
        )
        return self._replace(local_shape=local_shape, offsets=offsets, shape=shape, block=block)


class ShardTensor(Wrapper):
    """It computes as the plain shard does. Only `size()` is the whole's, which torch checks."""

    local: Tensor
    position: Position

    def __new__(cls, local: Tensor, position: Position) -> "ShardTensor":
        self = without_memory(cls, local)
        self.local, self.position = local, position
        return self

    def __init__(self, local: Tensor, position: Position) -> None:
        super().__init__()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = call_unwrapped(func, args, kwargs, ShardTensor, lambda each: each.local)
        first = args[0] if args else None
        if isinstance(first, cls) and (func in COPIES or result is first.local):
            return first if result is first.local else cls(result, first.position)
        return result

    def size(self, dim: Any = None) -> Any:
        check_dcp_asks_tensors()
        whole = self.position.shape
        return torch.Size(whole) if dim is None and whole is not None else self.local.size(dim)

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        if size == (self.size(),):  # as a stager asks for its copy
            return ShardTensor(torch.empty_like(self.local, **options), self.position)
        return self.local.new_empty(*size, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.position.may_be_written:
            refusal_to_write()
        plain = self.local.detach()
        if self.position.extent:
            setattr(plain, EXTENT, self.position.extent)
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        from gradkit.step.state.slice_index import index_of

        properties = metadata.TensorProperties.create_from_tensor(self.local)
        return [
            planner.WriteItem(
                index_of(fqn, chunk.offsets, self.position.slice),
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
        name, extent, is_flat, local_shape, offsets, shape, _, block, refusal, *_ = self.position
        if shape is None:
            raise CheckpointError(f"The optimizer state of {name} {refusal}")
        if not (extent and self.local.numel()):  # with no chunk, its key would be missing
            return [Box(tuple(offsets), self.local)]
        start, _, *order = extent
        like = view_in_order(torch.empty(torch.Size(local_shape).numel(), device="meta"), local_shape, order)
        boxes = boxes_of(self.local, like, start // block if is_flat else None)
        return [box.moved_by(offsets) for box in boxes]


# dcp.async_save may write from another process.
ForkingPickler.register(ShardTensor, lambda tensor: (ShardTensor, (tensor.local, tensor.position)))


def cuts_in_a_row(tensor: Any) -> int:
    """Into how many slices a DTensor's last dimension is cut."""
    placements = enumerate(tensor.placements) if is_dtensor(tensor) else ()
    return math.prod(
        tensor.device_mesh.size(axis) * getattr(placement, "split_factor", 1)
        for axis, placement in placements
        if sharded_dimension(placement) in (-1, tensor.dim() - 1)
    )


def extent_of(value: object) -> list[int] | None:
    """Which shard a value of a state dict says that it is."""
    return value.position.extent or None if isinstance(value, ShardTensor) else getattr(value, EXTENT, None)
