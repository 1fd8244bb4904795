"""Whether an optimizer is right under ZeRO, where each rank has the gradients of only some tensors."""

import copy
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.rules.foreign.instance import Instance, shared_entries
from gradkit.step.rules.foreign.methods import extra_keys
from gradkit.step.rules.foreign.twin import Twin, own_randomness
from gradkit.step.rules.rule import Options, options_of
from gradkit.step.torch_private import CollectiveLaunched, no_collectives

_STEPS = 12  # Lookahead and RAdam first act in the sixth
_SHARES = 3
_LEAST_RATE = 1e-2  # at which a toy moves by far more than its rounding
_SIZES = (1.0, 1e3, 1e-3, 30.0, 0.03)  # of gradients, so that a clip at any usual limit acts on only some


def check_under_zero(instance: Instance, groups: Sequence[Options]) -> None:
    """It never communicates, and uses nothing that differs between ranks, so they all agree."""
    name = type(instance.optimizer).__name__
    way_out = (
        "Use zero_stage=0. If no tensor's update depends on another tensor, set `separable = True` on the "
        "optimizer."
    )
    try:
        difference = _difference(instance, groups)
    except CollectiveLaunched as error:
        raise ArgumentError(
            f"{name} launches collectives of its own ({error}), so it expects every rank to have all the "
            "gradients, or shards the work itself. Use zero_stage=0."
        ) from None
    except Exception as error:
        raise ArgumentError(
            f"ZeRO gives {name} the gradients of only some tensors, and trying that on a copy of it failed "
            f"({type(error).__name__}: {error}). {way_out}"
        ) from error
    if difference:
        raise ArgumentError(
            f"ZeRO gives {name} the gradients of only some tensors, and in a trial its {difference} then "
            f"differed: it takes statistics across parameters, or draws random numbers. {way_out}"
        )


def _difference(instance: Instance, groups: Sequence[Options]) -> str | None:
    chosen = _representatives(groups)
    together = _outcome(instance, groups, chosen, chosen)
    # The last share is empty, as that of a rank can be.
    for share in (*(chosen[first::_SHARES] for first in range(_SHARES)), []):
        for what, found in _outcome(instance, groups, chosen, share).items():
            if what in together and not _is_same(found, {key: together[what][key] for key in found}):
                return what
    return None


def _representatives(groups: Sequence[Options]) -> list[int]:
    """The ids of two parameters of each dimension, from two groups of each kind. More only take time."""
    chosen, seen = [], Counter[object]()
    for number, group in enumerate(groups):
        kind = repr({name: value for name, value in options_of(group).items() if "lr" not in name})
        for parameter in (p for p in group["params"] if p.numel()):
            dim = parameter.dim()
            seen[kind, dim] += not seen[number, dim]
            seen[number, dim] += 1
            if seen[kind, dim] <= 2 and seen[number, dim] <= 2:
                chosen.append(id(parameter))
    return chosen


@torch.inference_mode(False)
@torch.no_grad()
def _outcome(
    instance: Instance, groups: Sequence[Options], chosen: Sequence[int], share: Collection[int]
) -> dict[str, dict[int, Any]]:
    """Trains a twin, in which only the toys of `share` get their gradients and keep their state."""
    twin = Twin(instance.optimizer, groups)
    optimizer, toys = twin.optimizer, {key: twin.toys[key] for key in share}
    for group in optimizer.param_groups:
        if group.get("lr") is not None and group["lr"] < _LEAST_RATE:
            group["lr"] = group["lr"] * 0 + _LEAST_RATE
    for number, key in enumerate(chosen):
        twin.toys[key].copy_(_noise(twin.toys[key], number, -1))
    for key in toys.keys() & instance.first_state.keys():
        optimizer.state[toys[key]] = copy.deepcopy(instance.first_state[key])
    paths = {key: [toy.detach().clone()] for key, toy in toys.items()}
    with (
        own_randomness(list(twin.toys.values())),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        for step in range(_STEPS):
            for key, toy in toys.items():
                number = chosen.index(key)
                toy.grad = _noise(toy, number, step) * _SIZES[(number * (step + 1) + step) % len(_SIZES)]
            with no_collectives():
                twin.step()
            for key, toy in toys.items():
                paths[key].append(toy.detach().clone())
            for key in twin.toys.keys() - toys.keys():
                optimizer.state.pop(twin.toys[key], None)
        if toys and len(toys) == len(chosen):
            _check_telling([torch.stack(path) for path in paths.values()])
        states = {key: optimizer.state.get(toy) for key, toy in toys.items()}
        outcome: dict[str, dict[int, Any]] = {
            "weights": paths,
            "state": {0: shared_entries(optimizer.state)} | states,
            "groups' options": dict(enumerate(map(options_of, optimizer.param_groups))),
            "state_dict()": {0: extra_keys(optimizer)},
        }
        outcome = copy.deepcopy(outcome)
        with suppress(Exception), no_collectives():  # to raise on a NaN is loud on any rank
            for key, toy in toys.items():
                toy.grad = _noise(toy, 0, 0) * (torch.nan if key == chosen[0] else 1)
            twin.step()
            outcome["weights beside a NaN"] = {key: toy.detach() for key, toy in toys.items()}
    return outcome


def _check_telling(paths: Sequence[Tensor]) -> None:
    if all((path == path[0]).all() for path in paths):
        raise ValueError(f"it moved no weight in {_STEPS} steps")
    if not all(path.isfinite().all() for path in paths):
        raise ValueError("its weights did not stay finite")


def _noise(like: Tensor, number: int, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(number * (_STEPS + 1) + step + 1)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)


def _is_same(first: Any, second: Any) -> bool:
    """Objects that are no data, such as functions, count as the same."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(first, second, 1e-6, 0, equal_nan=True)
    if isinstance(first, int | float | str):
        return bool(first == second) or repr(first) == repr(second)
    return type(first) is type(second)
