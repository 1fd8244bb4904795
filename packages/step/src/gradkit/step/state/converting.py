"""Bringing loaded state into the formats of the optimizer that loads it. What fits already keeps its bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradkit.kernels.internal import formats
from gradkit.step.shards import int8_moments as blocks
from gradkit.step.shards.description import (
    CODES,
    MASTER,
    MASTERS,
    SCALES,
    Description,
    State,
    coded_moments,
    wide,
)


def convert_moments(state: State, declared: Description, dtype: torch.dtype) -> None:
    """Its tensors are local. Scales are one for each element, unless they fit the group's blocks already.

    Undeclared moments get `dtype`.
    """
    for name in coded_moments(list(state)):
        codes, scales = state.pop(name + CODES), state.pop(name + SCALES)
        if scales.shape != codes.shape:
            state[name + CODES], state[name + SCALES] = codes, scales
        elif name + CODES in declared and (kept := blocks.for_each_block(codes, scales)) is not None:
            state[name + CODES], state[name + SCALES] = codes, kept
        else:
            state[name] = formats.decoded(codes, scales).to(wide(dtype))
            if name + CODES not in declared:
                state[name] = state[name].to(declared[name].dtype if name in declared else dtype)
    for name in coded_moments(declared):
        if name in state:
            wanted = declared[name + CODES].dtype
            assert wanted is not None
            state[name + CODES], state[name + SCALES] = blocks.encoded(state.pop(name), wanted)


def convert_master(
    state: State,
    declared: Description,
    dtype: torch.dtype,
    saved_dtype: torch.dtype,
    saved_weight: Callable[[], Tensor],
) -> None:
    """For a weight of `dtype`. A remainder means something only beside the weight that it was saved with."""
    found = {name: state.pop(name) for name in MASTERS.values() if name in state}
    wanted = next(((kind, name) for kind, name in MASTERS.items() if name in declared), None)
    if not found or wanted is None:
        return
    kind, name = wanted
    source = next((other for other in found if other != name), name)
    master = found[source]
    if source != MASTER:
        if saved_dtype == dtype and source == name:
            state[name] = master
            return
        if saved_dtype != torch.bfloat16 and master.dtype == torch.int16:
            return  # the weights have been cast since
        master = whole_master(saved_weight(), master)
    state[name] = master if name == MASTER else formats.remainder_beside(master.to(dtype), master, kind)


def whole_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """An fp32 master that rounds to the weight. At a tie, that may take one step of fp32 towards it."""
    master = formats.joined(weight, remainder)
    return torch.where(master.to(weight.dtype) == weight, master, master.nextafter(weight.float()))
