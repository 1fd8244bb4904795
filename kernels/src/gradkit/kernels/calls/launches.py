"""Turns tensors of any strides, dtypes and devices into the uniform launches that back ends take.

An operation has *columns* (its lists: dst, src, ...) and *entries* (the tensors at one index). The result is
as if the entries ran in order, each reading its operands before it writes.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import add, mul
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.kernels.calls.column import Column, is_plain
from gradkit.kernels.calls.overlap import Shared, are_apart, in_memory_order, overlap, sharing_memory, span_of
from gradkit.kernels.compact import Compact, format_of, memory_of
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.torch_private import is_fake

# Tensors whose strides leave gaps, or disagree, pass through contiguous copies of at most this many elements.
SLICE_ELEMENTS = 1 << 20

Columns = Sequence[Sequence[Tensor]]


class Launch(NamedTuple):
    columns: Columns
    entries: Sequence[int]  # where each tensor stood in the caller's lists


def launches(columns: Sequence[Column], written: int) -> Iterator[Launch]:
    """The launches of an operation that writes its first `written` columns. Run each before the next."""
    lengths = columns[0].lengths
    entries: Sequence[int] = range(len(lengths))
    if not all(lengths):
        entries = [index for index in entries if lengths[index]]
        columns = [Column(column[index] for index in entries) for column in columns]
    if not entries:
        return
    if _writes_collide(columns, written):
        if written > 1:
            for outputs in zip(*columns[:written], strict=True):
                _check_outputs_apart(outputs)
        for index, entry in zip(entries, zip(*columns, strict=True), strict=True):
            yield from _launch_alone(entry, written, index)
    elif _uniform(columns):
        yield Launch(columns, entries)
    else:
        yield from _launch_by_kind(columns, written, entries)
    for column in columns[:written]:
        increment_version(column)  # a kernel that writes through an address leaves no other trace


def is_one_launch(columns: Sequence[Column]) -> bool:
    """Whether addresses and lengths say all there is to say: each entry's tensors lie alike, without gaps."""
    lead = columns[0]
    if not any(lead.lengths) or is_fake(lead[0]) or len(lead.distinct_devices) > 1:
        return False
    if any(len(column.formats) > 1 or any(map(Tensor.is_neg, column)) for column in columns):
        return False
    if all(column.contiguous for column in columns):
        return True
    entries = (entry for entry in zip(*columns, strict=True) if not all(map(is_plain, entry)))
    return all(all(map(is_plain, in_memory_order(entry))) for entry in entries)


def real_view(tensor: Tensor) -> Tensor:
    """A real view of a complex tensor's memory, whose imaginary parts may have the opposite sign."""
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.detach().conj() if tensor.is_conj() else tensor.detach())


def slices(tensor: Tensor, limit: int = SLICE_ELEMENTS) -> Iterator[Tensor]:
    """Views of at most `limit` elements that cover the tensor. Equal shapes are cut alike."""
    if tensor.numel() <= limit or tensor.is_meta:  # a meta copy costs nothing, and each cut costs time
        yield tensor
    elif len(tensor) == 1:
        yield from slices(tensor[0], limit)
    else:
        for piece in tensor.split(max(1, limit // (tensor.numel() // len(tensor)))):
            yield from slices(piece, limit)


def plain_copy(tensor: Tensor) -> Tensor:
    """The tensor itself, if it is contiguous and stores its values as they are."""
    if isinstance(tensor, Compact):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.resolve_neg().contiguous()


def _uniform(columns: Sequence[Column]) -> bool:
    for column in columns:
        if not column.contiguous or len(column.formats) > 1 or any(map(Tensor.is_neg, column)):
            return False
    return len(columns[0].distinct_devices) == 1


def _launch_by_kind(columns: Columns, written: int, entries: Sequence[int]) -> Iterator[Launch]:
    kinds: dict[object, list[tuple[int, Sequence[Tensor]]]] = {}
    for index, entry in zip(entries, zip(*columns, strict=True), strict=True):
        tensors = entry if all(map(is_plain, entry)) else in_memory_order(entry)
        if all(map(is_plain, tensors)):
            kind = (tensors[0].device, *map(format_of, tensors))
            kinds.setdefault(kind, []).append((index, tensors))
        else:
            yield from _launch_on_copies(tensors, written, index)
    for members in kinds.values():
        indices, rows = zip(*members, strict=True)
        yield Launch(list(zip(*rows, strict=True)), indices)


def _launch_on_copies(tensors: Sequence[Tensor], written: int, index: int) -> Iterator[Launch]:
    for pieces in zip(*map(slices, tensors), strict=True):
        copies = list(map(plain_copy, pieces))
        yield Launch([[copy] for copy in copies], [index])
        for piece, copy in zip(pieces[:written], copies, strict=False):
            if copy is not piece:
                piece.copy_(copy)


def _launch_alone(tensors: Sequence[Tensor], written: int, index: int) -> Iterator[Launch]:
    outputs = tensors[:written]
    inputs = [
        tensor.detach().clone() if any(_partly_overlap(tensor, output) for output in outputs) else tensor
        for tensor in tensors[written:]
    ]
    yield from _launch_by_kind([[tensor] for tensor in (*outputs, *inputs)], written, [index])


def _check_outputs_apart(outputs: Sequence[Tensor]) -> None:
    for first, second, shared in sharing_memory(dict(enumerate(outputs))):
        if shared is Shared.RUN or _start_alike(outputs[first], outputs[second]):
            raise ArgumentError("Two tensors that one update writes share memory. Give each its own.")


def _start_alike(first: Tensor, second: Tensor) -> bool:
    return memory_of(first).data_ptr() == memory_of(second).data_ptr()


def _partly_overlap(first: Tensor, second: Tensor) -> bool:
    same_view = _start_alike(first, second) and first.stride() == second.stride()
    return not (same_view and first.dtype == second.dtype) and overlap(first, second)


def _writes_collide(columns: Sequence[Column], written: int) -> bool:
    starts: list[int] = []
    ends: list[int] = []
    if columns[0][0].is_meta or is_fake(columns[0][0]) or (len(columns) == 1 and columns[0].is_apart):
        return False
    for column in columns:
        starts += column.addresses
        if column.contiguous and len(column.formats) == 1:
            extents = map(mul, columns[0].lengths, repeat(column.itemsize))
        else:
            extents = map(span_of, column)
        ends += map(add, column.addresses, extents)
    if are_apart(starts, ends):
        return False  # nothing overlaps at all, which is the usual case and much quicker to show
    outputs = written * len(columns[0])
    reach = written_reach = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[position] < (reach if position < outputs else written_reach):
            return True
        reach = max(reach, ends[position])
        if position < outputs:
            written_reach = max(written_reach, ends[position])
    return False
