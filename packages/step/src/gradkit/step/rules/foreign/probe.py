"""What a first update would add to the state and the group, found on a twin."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from gradkit.core.internal import is_dtensor
from gradkit.step.rules.foreign.instance import Instance, shared_entries
from gradkit.step.rules.foreign.lending import stand_in
from gradkit.step.rules.foreign.twin import Twin, own_randomness
from gradkit.step.rules.rule import SHARED_OPTION, Options, options_of
from gradkit.step.shards.description import State, wide
from gradkit.step.shards.shard import Shard, is_plain


def probe(
    instance: Instance, options: Options, shards: Sequence[Shard]
) -> tuple[dict[Shard, State], Options]:
    """Steps a copy of one weight at a time, on zeros and at a rate of zero. Counts go back to zero."""
    if not options["params"]:
        return {}, {}
    optimizer = instance.optimizer
    twin, states = Twin(optimizer, [options], may_share=True), {}
    (group,), state = twin.optimizer.param_groups, twin.optimizer.state
    group |= {name: group[name] * 0 for name in ("lr", "weight_decay") if group.get(name) is not None}
    at_rest, names = dict(group), dict(zip(twin.toys, options.get("param_names", ()), strict=False))

    def step_on_zeros(key: int, tensor: Tensor) -> State:
        group.update({name: copy.copy(v) if isinstance(v, list) else v for name, v in at_rest.items()})
        group.update({"params": [tensor]} | ({"param_names": [names[key]]} if names else {}))
        zeros = torch.zeros_like(tensor)
        tensor.grad = zeros.to_sparse() if isinstance(optimizer, optim.SparseAdam) else zeros
        twin.step()
        tensor.grad = None
        return dict(state.pop(tensor, {}))

    with own_randomness(list(twin.toys.values())):
        if not shards:  # the options may still be missing
            key, toy = next(iter(twin.toys.items()))
            state[toy] = copy.deepcopy(instance.first_state.get(key, {}))
            step_on_zeros(key, toy)
        for shard in shards:
            dtype = wide(shard.weight.dtype) if shard.needs_master else shard.weight.dtype
            weight, toy = shard.weight.detach().to(dtype, copy=True), twin.toys[id(shard.parameter)]
            is_toy = is_plain(weight) and not (is_dtensor(shard.parameter) or weight.is_meta)
            small, toy.data = toy.data, weight if is_toy else toy.data
            found = step_on_zeros(id(shard.parameter), toy if is_toy else stand_in(shard, weight))
            states[shard], toy.data = {k: _zeroed(v) if k == "step" else v for k, v in found.items()}, small
    added = options_of(group) | ({SHARED_OPTION: shared} if (shared := shared_entries(state)) else {})
    return states, {name: _zeroed(value) for name, value in added.items() if name not in options}


def _zeroed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _zeroed(each) for key, each in value.items()}
    return value * 0 if isinstance(value, int | float | Tensor) else value
