"""The scales of 8-bit moments: a vector for each slice of a weight, filed under where that slice lies."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.core.internal import Box, local_tensor, memory_order, view_in_order
from gradkit.kernels.internal import BLOCK, block_count, formats
from gradkit.step.checkpoint.contents import Contents, Holders, Share
from gradkit.step.checkpoint.reader import Reader
from gradkit.step.shard import Shard
from gradkit.step.state.regions import Region, Run, local_shape


def save_scales(
    contents: Contents, keys: Sequence[str], scales: Tensor, shard: Shard, region: Region, holders: Holders
) -> None:
    vector = _vector_of(shard, region)
    share = Share(torch.empty(vector.shape, device="meta"), shard.start and shard.start // BLOCK)
    contents.add_tensor(keys, scales, vector, holders, share)


def read_scales(reader: Reader, key: str, shard: Shard, region: Region, out: Tensor) -> None:
    """Writes the scale of each element of the shard."""
    own, weight = _vector_of(shard, region).slice, local_tensor(shard.parameter)
    labels = dict.fromkeys(version.slice for version in reader.index.entries[key])
    if own in labels:
        flat = _read(reader, key, own, shard.start or 0, out.numel())
        out.copy_(view_in_order(flat, out.shape, memory_order(out)))
        return
    targets = region.boxes(out, weight, shard.start)
    for label in labels:
        order, runs, slice = json.loads(label)
        if slice == region.slice and all(map(_meet, runs, region.runs)):
            shape = local_shape(saved := Region(region.shape, runs))
            values = view_in_order(_read(reader, key, label, 0, math.prod(shape)), shape, order)
            for source in saved.boxes(values):
                for target in targets:
                    _copy_overlap(target, source)


def _vector_of(shard: Shard, region: Region) -> Region:
    weight = local_tensor(shard.parameter)
    label = json.dumps([memory_order(weight), region.runs, region.slice])
    return Region.whole([block_count(weight.numel())], label)


def _read(reader: Reader, key: str, label: str, start: int, numel: int) -> Tensor:
    scales = torch.empty(block_count(numel), dtype=torch.float32, device="cpu")
    reader.read_into(key, reader.version(key, slice=label), [Box((start // BLOCK,), scales)] if numel else [])
    return formats.for_each_element(scales, numel).contiguous()


def _meet(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    return any(a < b + m and b < a + n for a, n in ours for b, m in theirs)


def _copy_overlap(target: Box, source: Box) -> None:
    into, taken = target.values, source.values
    for dim, (ours, theirs) in enumerate(zip(target.offsets, source.offsets, strict=True)):
        first = max(ours, theirs)
        length = min(ours + into.shape[dim], theirs + taken.shape[dim]) - first
        if length <= 0:
            return
        into, taken = into.narrow(dim, first - ours, length), taken.narrow(dim, first - theirs, length)
    into.copy_(taken)
