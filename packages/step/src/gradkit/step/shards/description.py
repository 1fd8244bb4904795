"""What a parameter's optimizer state consists of. Allocating, saving, joining and loading all follow this."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

from gradkit.core import ArgumentError, StateError
from gradkit.kernels.internal import BLOCK, MEAN_CODE, VARIANCE_CODE

State = dict[str, Any]

# These names are part of the stored formats.
MASTER = "master"
MASTERS = {torch.float32: MASTER, torch.int16: "master.int16", torch.int8: "master.int8"}
STAGE_PREFIX = "stage."  # of the entries that stages keep

NARROW = frozenset({torch.bfloat16, torch.float16, torch.complex32})
MASTER_DTYPE, MOMENT_DTYPE = FORMAT_OPTIONS = "master_dtype", "moment_dtype"
OFFLOAD_STATE = "offload_state"  # an option of a group, which has it only where it was given

# What follows a moment's name in the two entries of its 8-bit form. They are part of the stored formats.
CODES, SCALES = ".codes", ".scales"

_CHOICES: dict[str, list[Any]] = {
    MASTER_DTYPE: [*MASTERS, None],
    MOMENT_DTYPE: [torch.float32, torch.bfloat16, torch.int8],
}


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


def formats_of(options: Mapping[str, Any]) -> tuple[torch.dtype | None, torch.dtype]:
    """Of masters and of moments."""
    return options.get(MASTER_DTYPE, torch.float32), options.get(MOMENT_DTYPE, torch.float32)


def is_lean(options: Mapping[str, Any], dtype: torch.dtype) -> bool:
    """Whether any state of such a weight is narrow."""
    master, moment = formats_of(options)
    return moment != torch.float32 or (dtype in NARROW and master != torch.float32)


def check_formats(options: Mapping[str, Any], dtypes: Iterable[torch.dtype] = ()) -> None:
    for (name, choices), chosen in zip(_CHOICES.items(), formats_of(options), strict=True):
        if chosen not in choices:
            raise ArgumentError(f"{name} must be one of {choices}, not {chosen!r}.")
    for dtype in dtypes:
        if is_lean(options, dtype) and (dtype.is_complex or dtype == torch.float64):
            raise ArgumentError(
                f"{dtype} weights cannot have narrow state. Put them in a group whose master_dtype and "
                "moment_dtype are torch.float32."
            )
        if dtype == torch.float16 and options.get(MASTER_DTYPE) == torch.int16:
            raise ArgumentError(
                "master_dtype=torch.int16 holds the rest of an fp32 value, and only bf16 weights are the "
                "first half of one. For fp16 weights, use torch.int8 or torch.float32."
            )


def check_state(name: str, state: State, declared: Description, moment: str, dtype: torch.dtype) -> None:
    """Refuses state that was made under other options. `moment` names one, and `dtype` is the weight's."""
    masters = {key for key in MASTERS.values() if key in state and dtype in NARROW}
    stored = next((key for key in (moment, moment + CODES) if key in state), None)
    fits = stored is None or (
        stored in declared
        and (state[stored].dtype == torch.bfloat16) == (declared[stored].dtype == torch.bfloat16)
    )
    if masters - declared.keys() or not fits:
        raise StateError(
            f"The state of {name} does not have its group's master_dtype and moment_dtype. To convert it, "
            "call optimizer.load_state_dict(optimizer.state_dict())."
        )


def master_entries(dtype: torch.dtype, master_dtype: torch.dtype | None = torch.float32) -> Description:
    if dtype not in NARROW or master_dtype is None:
        return {}
    is_whole = master_dtype == torch.float32
    entry = Entry(Extent.ELEMENT, wide(dtype) if is_whole else master_dtype, starts_as_weight=is_whole)
    return {MASTERS[master_dtype]: entry}


def moment_entries(name: str, dtype: torch.dtype, moment_dtype: torch.dtype, is_signed: bool) -> Description:
    if moment_dtype != torch.int8:
        return {name: Entry(Extent.ELEMENT, wide(dtype) if moment_dtype == torch.float32 else moment_dtype)}
    return {
        name + CODES: Entry(Extent.ELEMENT, (MEAN_CODE if is_signed else VARIANCE_CODE).dtype),
        name + SCALES: Entry(Extent.BLOCK, torch.float32),
    }


def coded_moments(names: Iterable[Any]) -> list[str]:
    """The moments that these entries hold in 8 bits."""
    return [name.removesuffix(CODES) for name in names if isinstance(name, str) and name.endswith(CODES)]
