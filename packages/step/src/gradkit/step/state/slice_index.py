"""Refusing different slices under one name, which torch.distributed.checkpoint would take for copies.

Slices with names of their own, as experts may have, are fine. Only torch's planner sees all ranks' names: it
compares their items' indices to keep one of each, and gives its error to every rank.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex

from gradkit.core import CheckpointError


class _SliceIndex(MetadataIndex):
    slice = ""  # which the planner's last copy, the one that it stores, has lost

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetadataIndex) or (self.fqn, self.offset) != (other.fqn, other.offset):
            return False
        if self.slice and getattr(other, "slice", "") not in ("", self.slice):
            raise CheckpointError(
                f"The ranks have different slices under the name {self.fqn}, and "
                "torch.distributed.checkpoint would keep only one. Use gradkit.step.save_checkpoint, or make "
                "the weight a DTensor."
            )
        return True

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.slice:
            return index_of, (self.fqn, self.offset, self.slice)
        return MetadataIndex, (self.fqn, self.offset, self.index)  # so the files need no gradkit


def index_of(fqn: str, offsets: Sequence[int], slice: str) -> MetadataIndex:
    if not slice:
        return MetadataIndex(fqn, offsets)
    index = _SliceIndex(fqn, offsets)
    vars(index)["slice"] = slice
    return index
