"""How the scales of 8-bit moments are laid out, for tensors of any shape.

In use they are a vector, with a scale for each block. Blocks follow the memory of the codes and end where the
local tensor does, and ZeRO cuts between them. State that moves to another layout travels with a scale for
each element, which is exact wherever it is cut, or in rows of blocks, if no cut can fall inside one.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core.internal import (
    dtensor_over,
    is_dtensor,
    local_tensor,
    memory_order,
    sharded_dimension,
    view_in_order,
    wrapped_like,
)
from gradkit.kernels.internal import BLOCK, block_count, formats
from gradkit.step.shards.region import Region, local_shape


def are_of_blocks(codes: Tensor, scales: Tensor) -> bool:
    """For a slice of one element or none, that is also one for each element."""
    return local_tensor(scales).numel() == block_count(local_tensor(codes).numel())


def for_each_element(codes: Tensor, scales: Tensor) -> Tensor:
    """The scales, shaped and placed like the codes. They may be so already."""
    if not are_of_blocks(codes, scales):
        return scales
    local = local_tensor(codes)
    vector = local_tensor(scales).reshape(-1).to(local.device)
    region = Region.whole(local.shape)._replace(order=memory_order(local))
    return wrapped_like(codes, spread(vector, region))


def spread(vector: Tensor, codes: Region) -> Tensor:
    """A scale for each element, in the memory order of the codes."""
    return codes.view(formats.for_each_element(vector, codes.numel).contiguous())


def for_each_block(codes: Tensor, scales: Tensor) -> Tensor | None:
    """The vector, for plain tensors. None if the elements of some block have different scales."""
    if are_of_blocks(codes, scales):
        return scales.reshape(-1)
    flat = _in_order_of(codes, scales)
    vector = flat[::BLOCK].clone()
    is_exact = flat.is_meta or torch.equal(_bits(formats.for_each_element(vector, len(flat))), _bits(flat))
    return vector if is_exact else None


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values."""
    values = formats.decoded(local_tensor(codes), local_tensor(for_each_element(codes, scales)))
    return wrapped_like(codes, values)


def encoded(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest codes of a plain tensor, and the scales of their blocks."""
    codes, scales = formats.encoded(_in_order_of(values, values).float(), dtype)
    return view_in_order(codes, values.shape, memory_order(values)), scales


# torch's checkpoints cut and join each tensor by its shape alone.


def for_any_layout(codes: Any, scales: Tensor) -> Tensor:
    """One for each block where rows are whole blocks, as in most matrices. Otherwise one for each element."""
    local = local_tensor(codes)
    if not (are_of_blocks(codes, scales) and has_rows_of_blocks(codes, memory_order(local))):
        return for_each_element(codes, scales)
    rows = scales.view(_in_blocks(local.shape))
    if not is_dtensor(codes):
        return rows
    whole = torch.empty(_in_blocks(codes.shape), device="meta")
    return dtensor_over(rows, codes.device_mesh, codes.placements, whole.shape, whole.stride())


def has_rows_of_blocks(tensor: Any, order: Sequence[int]) -> bool:
    """Whether the rows of every rank's local tensor are whole blocks, given its memory order."""
    cuts = 1
    if is_dtensor(tensor):
        for axis, placement in enumerate(tensor.placements):
            if sharded_dimension(placement) in (-1, tensor.dim() - 1):
                cuts *= tensor.device_mesh.size(axis) * getattr(placement, "split_factor", 1)
    return len(order) > 1 and list(order) == sorted(order) and not tensor.shape[-1] % (BLOCK * cuts)


def region_of_rows(codes: Region) -> Region:
    """The region of the scales, for codes that have rows of blocks."""
    last = tuple((first // BLOCK, count // BLOCK) for first, count in codes.runs[-1])
    return codes._replace(
        shape=_in_blocks(codes.shape), runs=(*codes.runs[:-1], last), span=_blocks_of(codes)
    )


# gradkit's checkpoints keep the vector of each local tensor, under a label that is part of the stored format.


def region_of_vector(codes: Region) -> Region:
    """Its `slice` is the label, which says where the codes lie."""
    label = json.dumps([codes.order, codes.runs, codes.slice])
    whole = Region.whole([block_count(math.prod(local_shape(codes)))], label)
    return whole._replace(order=(0,), span=_blocks_of(codes))


def region_of_codes(label: str, shape: tuple[int, ...]) -> Region:
    """The inverse, in a logical tensor of this shape."""
    order, runs, slice = json.loads(label)
    return Region(shape, runs, slice, order)


def _blocks_of(codes: Region) -> range | None:
    return None if codes.span is None else range(codes.span.start // BLOCK, block_count(codes.span.stop))


def _in_blocks(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-1], shape[-1] // BLOCK


def _in_order_of(like: Tensor, values: Tensor) -> Tensor:
    return values.permute(memory_order(like)).reshape(-1)


def _bits(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32)
