"""Loading optimizer state into parts, without the cast to the weights' dtype that torch makes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, local_tensor
from gradkit.step.part import MASTER, Part, State

# Takes a part, its saved group, its saved state and its key there. Returns the state to install.
Restore = Callable[[Part, dict[str, Any], State, int], State]


def parts_of(groups: Sequence[dict[str, Any]]) -> list[list[Part]]:
    def name(group: dict[str, Any], number: int, index: int) -> str:
        return (
            group["param_names"][index] if "param_names" in group else f"parameter {index} of group {number}"
        )

    return [
        [Part(parameter, name(group, number, index)) for index, parameter in enumerate(group["params"])]
        for number, group in enumerate(groups)
    ]


def load_uncast(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    parts: Sequence[Sequence[Part]],
    restore: Restore,
) -> None:
    """torch's `load_state_dict`, hooks included, with state from `restore`. An error changes nothing."""
    restored: dict[Tensor, State] = {}

    def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        theirs, ours = (
            [len(group["params"]) for group in groups]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if theirs != ours:
            raise ArgumentError(
                f"The saved groups have {theirs} parameters and these {ours}. Build the same groups."
            )
        for group, group_parts in zip(saved["param_groups"], parts, strict=True):
            for key, part in zip(group["params"], group_parts, strict=True):
                if state := restore(part, group, saved["state"].get(key, {}), key):
                    restored[part.parameter] = state
        groups = [
            {**old, **new} for old, new in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        ]
        return {"state": {}, "param_groups": groups}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(
            lambda _: optimizer.state.update(restored), prepend=True
        ),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)


@torch.no_grad()
def restored_state(part: Part, saved: State, *, steps_on_device: bool, is_cut: bool = False) -> State:
    """A copy of saved state on the part's device. Unless it `is_cut`, only the part's share of it."""
    if part.is_elsewhere:
        return {}
    device, state = part.weight.device, {}
    for key, value in saved.items():
        if key == "step" and steps_on_device:
            state[key] = torch.as_tensor(value).to(device, torch.float32, copy=True).reshape(())
        elif not isinstance(value, Tensor) or key == "step":
            state[key] = copy.deepcopy(value)
        elif key == MASTER and not part.needs_master:
            continue  # the weights are now wide enough to be their own masters
        elif value.shape in _shapes(part, is_cut):
            state[key] = _shaped_like_part(part, value, is_cut)
        elif key in (MASTER, "exp_avg", "exp_avg_sq", "momentum_buffer") or (
            value.dim() and part.start is not None
        ):
            raise ArgumentError(
                f"The saved {key} of {part.name} has shape {tuple(value.shape)}, and the parameter "
                f"{tuple(part.parameter.shape)}. Load it into the model that saved it."
            )
        else:
            state[key] = value.to(
                device if value.dim() or steps_on_device else value.device,
                _kept_dtype(part, value),
                copy=True,
            )
    return state


def _shapes(part: Part, is_cut: bool) -> list[torch.Size]:
    """Those of state with one value for each element. A DTensor's may be one too, or local, or full."""
    if is_cut and part.start is not None:
        return [part.weight.shape]
    return [part.parameter.shape, local_tensor(part.parameter).shape]


def _shaped_like_part(part: Part, value: Tensor, is_cut: bool) -> Tensor:
    is_local = is_cut or is_dtensor(value) or value.shape == local_tensor(part.parameter).shape
    if is_dtensor(part.parameter) and not is_local:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(
            value, part.parameter.device_mesh, part.parameter.placements, src_data_rank=None
        )
    local = local_tensor(value) if is_cut else part.cut_from(local_tensor(value))
    return part.as_state(torch.empty_like(part.weight, dtype=_kept_dtype(part, value)).copy_(local))


def _kept_dtype(part: Part, value: Tensor) -> torch.dtype:
    if value.is_complex():
        return part.state_dtype
    return part.state_dtype.to_real() if value.is_floating_point() else value.dtype
