"""What a parameter's optimizer state consists of. Allocating, saving, joining and loading all follow this."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

from gradkit.kernels.internal import BLOCK

State = dict[str, Any]

# These names are part of the stored formats.
MASTER = "master"
MASTERS = {torch.float32: MASTER, torch.int16: "master.int16", torch.int8: "master.int8"}
STAGE_PREFIX = "stage."  # of the entries that stages keep

NARROW = frozenset({torch.bfloat16, torch.float16, torch.complex32})


class Extent(Enum):
    ELEMENT = "a value for each element of the weight, and so cut as the weight is"
    BLOCK = "a vector with a value for each block of neighbours in the shard's memory"
    TENSOR = "the same for every shard of the parameter, as a step count is"
    OPAQUE = "belongs to all the elements of the shard that made it, and loads only onto those"


class Entry(NamedTuple):
    extent: Extent
    dtype: torch.dtype | None = None  # None keeps its own, which follows the arithmetic if that changes
    on_device: bool = True
    starts_as_weight: bool = False  # or as zero


Description = Mapping[str, Entry]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic on such weights."""
    return torch.promote_types(dtype, torch.float32)


def rule_entries(state: State) -> State:
    """Without the master and what stages keep."""
    return {
        name: value
        for name, value in state.items()
        if name not in MASTERS.values() and not str(name).startswith(STAGE_PREFIX)
    }


def bytes_per_element(description: Description) -> float:
    shares = {Extent.ELEMENT: 1, Extent.BLOCK: 1 / BLOCK}
    return sum(e.dtype.itemsize * shares.get(e.extent, 0) for e in description.values() if e.dtype)
