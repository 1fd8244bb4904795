"""Reading and writing the precise value of a weight outside an update, whatever its master's format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.core.internal import local_tensor
from gradkit.kernels.internal import formats, join_master_, split_master_
from gradkit.step.shard import Shard, round_to_weights
from gradkit.step.state.description import MASTER, MASTERS, State, wide

_AFTER_THE_UPDATE = 1 << 31  # so that a stage's writes do not round with the bits of the next update
_FEW_ELEMENTS = 1 << 14  # for which four of torch's operations take less time than a kernel's checks


def precise_weight(shard: Shard, state: State) -> Tensor:
    """What the next update starts from. Where that is stored whole, this is its memory, and else a copy."""
    weight = shard.weight.detach()
    if not shard.needs_master:
        return weight
    if (master := _master_in(state)) is None:
        return weight.to(wide(weight.dtype))
    if MASTER in state and (weight.numel() < _FEW_ELEMENTS or weight.is_complex()):
        return master.copy_(formats.load_master(weight, master))
    value = master if MASTER in state else torch.empty_like(weight, dtype=torch.float32)
    join_master_(value, weight, master)
    return value


def write_back(values: Mapping[Shard, Tensor], state: Mapping[Any, State]) -> None:
    """Stores what `precise_weight` gave, after it was changed."""
    whole = {}
    for shard, value in values.items():
        own = state[shard.parameter]
        if MASTER in own or not shard.needs_master or value.is_complex():
            whole[shard] = value
        else:
            step = local_tensor(own["step"]).to(value) if "step" in own else value.new_zeros(())
            split_master_(
                value, shard.weight.detach(), _master_in(own), step, shard.origin + _AFTER_THE_UPDATE
            )
    round_to_weights(whole)


def _master_in(state: State) -> Tensor | None:
    return next((local_tensor(state[name]) for name in MASTERS.values() if name in state), None)
