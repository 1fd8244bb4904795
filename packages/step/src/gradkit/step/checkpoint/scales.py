"""The scales of 8-bit moments: a vector for each slice of a weight, filed under where that slice lies."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.core.internal import Box, copy_overlap, local_tensor, memory_order, view_in_order
from gradkit.kernels.internal import BLOCK, block_count, formats
from gradkit.step.checkpoint.contents import Contents, Holders, Share
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.shards.region import Region, Run, local_shape
from gradkit.step.shards.shard import Shard


def save_scales(
    contents: Contents, keys: Sequence[str], scales: Tensor, shard: Shard, region: Region, holders: Holders
) -> None:
    vector = _vector_of(shard, region)
    share = Share(torch.empty(vector.shape, device="meta"), shard.start and shard.start // BLOCK)
    contents.add_tensor(keys, scales, vector, holders, share)


def read_own_blocks(reader: Reader, key: str, shard: Shard, region: Region) -> Tensor | None:
    """The scales of the shard's blocks, if it has the blocks that were saved."""
    own = _vector_of(shard, region).slice
    if not any(version.slice == own for version in reader.index.entries[key]):
        return None
    return _read(reader, key, own, shard.start or 0, shard.weight.numel()).to(shard.weight.device)


def read_scales(reader: Reader, key: str, shard: Shard, region: Region, out: Tensor) -> None:
    """Writes the scale of each element of the shard."""
    if (own := read_own_blocks(reader, key, shard, region)) is not None:
        out.copy_(_spread(own.to(out.device), out.shape, memory_order(out)))
        return
    targets = region.boxes(out, local_tensor(shard.parameter), shard.start)
    for label in dict.fromkeys(version.slice for version in reader.index.entries[key]):
        order, runs, slice = json.loads(label)
        if slice == region.slice and all(map(_meet, runs, region.runs)):
            shape = local_shape(saved := Region(region.shape, runs))
            values = _spread(_read(reader, key, label, 0, math.prod(shape)).to(out.device), shape, order)
            for source in saved.boxes(values):
                for target in targets:
                    copy_overlap(target, source)


def _vector_of(shard: Shard, region: Region) -> Region:
    weight = local_tensor(shard.parameter)
    label = json.dumps([memory_order(weight), region.runs, region.slice])
    return Region.whole([block_count(weight.numel())], label)


def _read(reader: Reader, key: str, label: str, start: int, numel: int) -> Tensor:
    scales = torch.empty(block_count(numel), dtype=torch.float32, device="cpu")
    reader.read_into(key, reader.version(key, slice=label), [Box((start // BLOCK,), scales)] if numel else [])
    return scales


def _spread(scales: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    return view_in_order(formats.for_each_element(scales, math.prod(shape)).contiguous(), shape, order)


def _meet(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    return any(a < b + m and b < a + n for a, n in ours for b, m in theirs)
