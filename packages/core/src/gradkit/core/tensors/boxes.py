"""A flat run of a tensor's memory, seen as a few rectangular boxes of that tensor."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Box(NamedTuple):
    offsets: tuple[int, ...]  # of its first element in the whole tensor
    values: Tensor  # a view, with as many dimensions as the whole tensor

    def moved_by(self, offsets: Sequence[int]) -> "Box":
        """The same values in a larger tensor, in which this box's whole begins at `offsets`."""
        return Box(tuple(a + b for a, b in zip(offsets, self.offsets, strict=True)), self.values)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the slowest to the fastest in memory."""
    dims, strides = range(tensor.dim()), tensor.stride()
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -strides[dim]))


def view_in_order(flat: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A vector as a tensor of `shape` whose dimensions lie in memory in `order`."""
    view = flat.view([shape[dim] for dim in order])
    return view if view.dim() < 2 else view.permute([order.index(dim) for dim in range(len(order))])


def boxes_of(shard: Tensor, whole: Tensor, start: int | None) -> list[Box]:
    """Boxes that cover `shard`: a run of `whole`'s memory from `start`, or for None shaped like it."""
    if start is None:
        return [Box((0,) * shard.dim(), shard)] if shard.numel() else []
    order, boxes, taken = memory_order(whole), [], 0
    for corner, sizes in _cover([whole.shape[dim] for dim in order], start, start + shard.numel()):
        offsets, shape = (
            [numbers[order.index(dim)] for dim in range(len(order))] for numbers in (corner, sizes)
        )
        boxes.append(
            Box(tuple(offsets), view_in_order(shard[taken : taken + math.prod(sizes)], shape, order))
        )
        taken += math.prod(sizes)
    return boxes


def copy_overlap(target: Box, source: Box) -> None:
    into, taken = target.values, source.values
    for dim, (ours, theirs) in enumerate(zip(target.offsets, source.offsets, strict=True)):
        first = max(ours, theirs)
        length = min(ours + into.shape[dim], theirs + taken.shape[dim]) - first
        if length <= 0:
            return
        into, taken = into.narrow(dim, first - ours, length), taken.narrow(dim, first - theirs, length)
    into.copy_(taken)


def _cover(shape: list[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Corners and sizes, in order, for a range of a row-major tensor: a ragged head, whole rows, a tail."""
    if start < stop and not shape:
        yield [], []
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield [index] + [0] * (len(shape) - 1), [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(stop, (index + 1) * row)
            for corner, sizes in _cover(shape[1:], within, end - index * row):
                yield [index, *corner], [1, *sizes]
            start = end
