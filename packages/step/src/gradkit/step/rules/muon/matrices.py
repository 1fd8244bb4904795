"""The matrices that a parameter consists of."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradkit.core import ArgumentError

Ranges = tuple[range, ...]  # a box of the logical tensor: the indices along each dimension


class Cutting(NamedTuple):
    """The options of a group that say where its matrices lie."""

    parts: int | tuple[int, ...]
    parts_dim: int
    flatten: bool


class Matrix(NamedTuple):
    box: Ranges
    rows: int
    columns: int


def matrices_of(name: str, shape: Sequence[int], cutting: Cutting) -> list[Matrix]:
    """Three dimensions are a stack of matrices. More, or with `flatten`, are a row for each first index."""
    is_stack = len(shape) == 3 and not cutting.flatten
    dim = int(is_stack) + (cutting.parts_dim == -1)
    choices = [[range(size)] for size in shape]
    choices[dim] = _parts(name, shape[dim], cutting.parts)
    if is_stack:
        choices[0] = [range(index, index + 1) for index in range(shape[0])]
    return [
        Matrix(box, len(box[is_stack]), math.prod(map(len, box[is_stack + 1 :])))
        for box in itertools.product(*choices)
        if all(box)
    ]


def common(one: Ranges, other: Ranges) -> Ranges | None:
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return box if all(box) else None


def _parts(name: str, length: int, parts: int | tuple[int, ...]) -> list[range]:
    lengths = (length // parts,) * parts if isinstance(parts, int) else parts
    if sum(lengths) != length:
        raise ArgumentError(
            f"parts={parts} does not divide the {length} rows or columns of {name}. Give each kind of fused "
            "weight a group of its own."
        )
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0))))
