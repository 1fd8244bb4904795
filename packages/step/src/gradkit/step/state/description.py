"""What a parameter's optimizer state consists of. Allocating, saving, joining and loading all follow this."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

State = dict[str, Any]

MASTER = "master"
STAGE_PREFIX = "stage."  # of the entries that stages keep. It is part of the stored formats.

NARROW = frozenset({torch.bfloat16, torch.float16, torch.complex32})


class Extent(Enum):
    ELEMENT = "a value for each element of the weight, and so cut as the weight is"
    TENSOR = "the same for every shard of the parameter, as a step count is"
    OPAQUE = "belongs to all the elements of the shard that made it, and loads only onto those"


class Entry(NamedTuple):
    extent: Extent
    dtype: torch.dtype | None = (
        None  # None: the one that it has, which follows the arithmetic if that changes
    )
    on_device: bool = True


Description = Mapping[str, Entry]


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic on such weights."""
    return torch.promote_types(dtype, torch.float32)


def master_of(dtype: torch.dtype) -> Description:
    return {MASTER: Entry(Extent.ELEMENT, wide(dtype))} if dtype in NARROW else {}


def rule_entries(state: State) -> State:
    """Without the master and what stages keep."""
    return {
        name: value
        for name, value in state.items()
        if name != MASTER and not str(name).startswith(STAGE_PREFIX)
    }


def bytes_per_element(description: Description) -> int:
    return sum(
        entry.dtype.itemsize
        for entry in description.values()
        if entry.extent is Extent.ELEMENT and entry.dtype
    )
