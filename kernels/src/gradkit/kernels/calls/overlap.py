"""Whether memory overlaps.

Tensors whose ranges of addresses do not meet share nothing, and that is quick to see. Those whose ranges meet
may still share nothing, if they have gaps and interleave as the columns of a matrix do.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from operator import le
from typing import NamedTuple, TypeVar

from torch import Tensor

from gradkit.kernels.compact import memory_of
from gradkit.kernels.torch_private import is_fake

Key = TypeVar("Key", int, str)


def span_of(tensor: Tensor) -> int:
    """The bytes from its first element to its last."""
    if (tensor := memory_of(tensor)).is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def in_memory_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views with the dimensions of all tensors ordered as the first one's lie in memory."""
    strides = tensors[0].stride()
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return [tensor.detach().permute(order) for tensor in tensors]


def are_apart(starts: Iterable[int], ends: Iterable[int]) -> bool:
    """Whether no two ranges of addresses meet. None may be empty."""
    return all(map(le, sorted(ends), sorted(starts)[1:]))


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the ranges of two tensors meet."""
    if first.is_meta or is_fake(first) or not (first.numel() and second.numel()):
        return False
    start, other_start = memory_of(first).data_ptr(), memory_of(second).data_ptr()
    return start < other_start + span_of(second) and other_start < start + span_of(first)


class Shared(Enum):
    ALL = auto()  # they are views of the same elements, whatever their shapes
    RUN = auto()  # neither has gaps, and they have some neighbours in common
    FIRST = auto()  # one has gaps, and its first element is also the other's, or lies inside the other


class _Place(NamedTuple):
    device: str
    start: int
    filled_to: int  # of one with gaps only the start counts, since others' elements may lie in them
    gaps: tuple[int, ...]


def sharing_memory(tensors: Mapping[Key, Tensor]) -> Iterator[tuple[Key, Key, Shared]]:
    """The pairs that have an element in common for certain, in the order of their addresses.

    Tensors with no memory are in none.
    """
    stored = {key: memory_of(tensor) for key, tensor in tensors.items()}
    places = [(_place_of(tensor), key) for key, tensor in stored.items() if _has_elements(tensor)]
    earlier: list[tuple[_Place, Key]] = []
    for place, key in sorted(places):
        earlier = [(at, k) for at, k in earlier if at.device == place.device and at.filled_to > place.start]
        for other, other_key in earlier:
            partly = Shared.FIRST if place.gaps or other.gaps else Shared.RUN
            yield other_key, key, Shared.ALL if place == other else partly
        earlier.append((place, key))


def _has_elements(tensor: Tensor) -> bool:
    return bool(tensor.numel() and not (tensor.is_meta or is_fake(tensor)) and tensor.data_ptr())


def _place_of(tensor: Tensor) -> _Place:
    device, start = str(tensor.device), tensor.data_ptr()
    if tensor.is_contiguous() or (view := in_memory_order([tensor])[0]).is_contiguous():
        return _Place(device, start, start + tensor.nbytes, ())
    return _Place(device, start, start + 1, (tensor.itemsize, *view.shape, *view.stride()))
