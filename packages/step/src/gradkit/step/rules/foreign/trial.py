"""Finding out what someone else's optimizer does, by stepping a throwaway copy of it on small tensors.

`probe` finds the state that a first update would make. `check_under_zero` finds whether it is still right
when each rank has the gradients of only some tensors.
"""

import copy
import inspect
import random
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, local_tensor
from gradkit.step.rules.foreign.lending import stand_in, users_attributes
from gradkit.step.rules.foreign.methods import (
    as_itself,
    extra_keys,
    inner_optimizers,
    shared_entries,
    start_missing_state,
)
from gradkit.step.rules.rule import SHARED_OPTION, Options, options_of
from gradkit.step.shards.description import State, wide
from gradkit.step.shards.shard import Shard, is_plain
from gradkit.step.torch_private import (
    CollectiveLaunched,
    has_patched_step,
    hook_tables,
    hooks_suspended,
    no_collectives,
)

ToyStates = dict[int, State]  # by the id of a parameter

_TOY_LENGTH = 8  # along each dimension, at most
_STEPS = 12  # Lookahead and RAdam first act in the sixth
_SHARES = 3
_LEAST_RATE = 1e-2  # at which a toy moves by far more than its rounding
_SIZES = (1.0, 1e3, 1e-3, 30.0, 0.03)  # of gradients, so that a clip at any usual limit acts on only some


class _ToyCopy:
    """A deep copy of an optimizer, in which each parameter has become a small toy. It has no state yet.

    An attribute that cannot be copied raises, unless the copy `may_share` it.
    """

    def __init__(self, original: Optimizer, groups: Sequence[Options], *, may_share: bool = False) -> None:
        self._may_share = may_share
        self.toys = {id(p): _toy_of(p) for group in groups for p in group["params"]}
        self._copies: dict[int, Any] = dict(self.toys)
        own_groups = [{name: self._copied(value) for name, value in group.items()} for group in groups]
        self._copies[id(original.param_groups)] = own_groups
        self._copies.update(zip(map(id, groups), own_groups, strict=True))
        with as_itself(original):
            originals = [original, *inner_optimizers(original)]
            for each in originals:
                self._copies[id(each)] = object.__new__(type(each))
                self._copies[id(each.state)] = defaultdict(dict)
            for each in originals:
                self._copy_attributes(each)
        self.optimizer: Any = self._copies[id(original)]
        for group in reversed(own_groups):
            self.optimizer.state.update(group.pop(SHARED_OPTION, {}))

    def step(self) -> None:
        with hooks_suspended(self.optimizer), torch.no_grad():
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            start_missing_state(self.optimizer)
            self.optimizer.step()

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Inside, random numbers start from one seed. Afterwards the script's go on as if none were drawn."""
        devices, before = {toy.device for toy in self.toys.values() if toy.is_cuda}, random.getstate()
        with torch.random.fork_rng(devices):
            random.seed(0)
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(0)
            try:
                yield
            finally:
                random.setstate(before)

    def _copy_attributes(self, original: Optimizer) -> None:
        attributes = vars(original) | {name: type(table)() for name, table in hook_tables(original).items()}
        if not (has_patched_step(original) and inspect.ismethod(attributes["step"])):
            if has_patched_step(original) and not self._may_share:
                raise TypeError("its `step` was replaced by a function that is tied to the instance")
            attributes.pop("step", None)  # a scheduler's, which would step the original
        copies = {name: self._copied(self._with_toys_ids(value)) for name, value in attributes.items()}
        vars(self._copies[id(original)]).update(copies)

    def _with_toys_ids(self, value: Any) -> Any:
        """For a dict or a set that knows parameters by their `id`."""
        if type(value) not in (dict, set) or not any(type(k) is int and k in self.toys for k in value):
            return value
        keys = [id(self.toys[key]) if key in self.toys else key for key in value]
        return set(keys) if type(value) is set else dict(zip(keys, value.values(), strict=True))

    def _copied(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value, self._copies)
        except Exception:
            if self._may_share or isinstance(value, torch.distributed.ProcessGroup):
                return value
            raise


def toy_states(optimizer: Optimizer) -> ToyStates:
    """Each parameter's state, cut to the size of its toy, wherever that is clear how to do."""
    states = ((key, state) for key, state in optimizer.state.items() if isinstance(key, Tensor))
    return {
        id(parameter): {name: _corner(value) for name, value in state.items()}
        for parameter, state in states
        if isinstance(state, Mapping) and state and all(_has_corner(v, parameter) for v in state.values())
    }


def probe(
    optimizer: Optimizer, first_states: ToyStates, options: Options, shards: Sequence[Shard]
) -> tuple[dict[Shard, State], Options]:
    """Steps a copy of one weight at a time, on zeros and at a rate of zero. Counts go back to zero."""
    copied, states = _ToyCopy(optimizer, [options], may_share=True), {}
    (group,), state = copied.optimizer.param_groups, copied.optimizer.state
    group |= {name: group[name] * 0 for name in ("lr", "weight_decay") if group.get(name) is not None}
    at_rest, names = dict(group), dict(zip(copied.toys, options.get("param_names", ()), strict=False))

    def step_on_zeros(key: int, tensor: Tensor) -> State:
        group.update({name: copy.copy(v) if isinstance(v, list) else v for name, v in at_rest.items()})
        group["params"] = [tensor]
        if names:
            group["param_names"] = [names[key]]
        zeros = torch.zeros_like(tensor)
        tensor.grad = zeros.to_sparse() if isinstance(optimizer, SparseAdam) else zeros
        copied.step()
        tensor.grad = None
        return dict(state.pop(tensor, {}))

    with copied.own_randomness():
        if not shards:  # the options may still be missing
            key, toy = next(iter(copied.toys.items()))
            state[toy] = copy.deepcopy(first_states.get(key, {}))
            step_on_zeros(key, toy)
        for shard in shards:
            dtype = wide(shard.weight.dtype) if shard.needs_master else shard.weight.dtype
            weight, toy = shard.weight.detach().to(dtype, copy=True), copied.toys[id(shard.parameter)]
            if is_plain(weight) and not (is_dtensor(shard.parameter) or weight.is_meta):
                small, toy.data = toy.data, weight  # the copy may know the toy, as a key
                found = step_on_zeros(id(shard.parameter), toy)
                toy.data = small
            else:
                found = step_on_zeros(id(shard.parameter), stand_in(shard, weight))
            states[shard] = {name: _zeroed(each) if name == "step" else each for name, each in found.items()}
    added = options_of(group)
    if shared := shared_entries(state):
        added[SHARED_OPTION] = shared
    return states, {name: _zeroed(value) for name, value in added.items() if name not in options}


def check_under_zero(optimizer: Optimizer, first_states: ToyStates, groups: Sequence[Options]) -> None:
    """It never communicates, and uses nothing that differs between ranks, so they all agree."""
    name = type(optimizer).__name__
    way_out = (
        "Use zero_stage=0. If no tensor's update depends on another tensor, set `separable = True` on the "
        "optimizer."
    )
    try:
        difference = _difference(optimizer, first_states, groups)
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


@torch.inference_mode(False)
@torch.no_grad()
def _difference(optimizer: Optimizer, first_states: ToyStates, groups: Sequence[Options]) -> str | None:
    chosen = _representatives(groups)
    together = _outcome(_ToyCopy(optimizer, groups), first_states, chosen, chosen)
    # The last share is empty, as that of a rank can be.
    for share in (*(chosen[first::_SHARES] for first in range(_SHARES)), []):
        for what, found in _outcome(_ToyCopy(optimizer, groups), first_states, chosen, share).items():
            if what in together and not _is_same(found, {key: together[what][key] for key in found}):
                return what
    return None


def _representatives(groups: Sequence[Options]) -> list[int]:
    """The ids of two parameters of each dimension, from two groups of each kind. More only take time."""
    chosen, groups_with = [], Counter[tuple[str, int]]()
    for group in groups:
        kind = repr({name: value for name, value in options_of(group).items() if "lr" not in name})
        in_group = Counter[int]()
        for parameter in (p for p in group["params"] if p.numel()):
            dim = parameter.dim()
            in_group[dim] += 1
            if in_group[dim] == 1:
                groups_with[kind, dim] += 1
            if groups_with[kind, dim] <= 2 and in_group[dim] <= 2:
                chosen.append(id(parameter))
    return chosen


def _outcome(
    copied: _ToyCopy, first_states: ToyStates, chosen: Sequence[int], share: Collection[int]
) -> dict[str, dict[int, Any]]:
    """Trains a copy, in which only the toys of `share` get their gradients and keep their state."""
    optimizer, toys = copied.optimizer, {key: copied.toys[key] for key in share}
    for group in optimizer.param_groups:
        if group.get("lr") is not None and group["lr"] < _LEAST_RATE:
            group["lr"] = group["lr"] * 0 + _LEAST_RATE
    for number, key in enumerate(chosen):
        copied.toys[key].copy_(_noise(copied.toys[key], number, -1))
    for key in toys.keys() & first_states.keys():
        optimizer.state[toys[key]] = copy.deepcopy(first_states[key])
    paths = {key: [toy.detach().clone()] for key, toy in toys.items()}
    with copied.own_randomness(), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        for step in range(_STEPS):
            for key, toy in toys.items():
                number = chosen.index(key)
                toy.grad = _noise(toy, number, step) * _SIZES[(number * (step + 1) + step) % len(_SIZES)]
            with no_collectives():
                copied.step()
            for key, toy in toys.items():
                paths[key].append(toy.detach().clone())
            for key in copied.toys.keys() - toys.keys():
                optimizer.state.pop(copied.toys[key], None)
        if toys and len(toys) == len(chosen):
            _check_conclusive([torch.stack(path) for path in paths.values()])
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
            copied.step()
            outcome["weights beside a NaN"] = {key: toy.detach() for key, toy in toys.items()}
    return outcome


def _check_conclusive(paths: Sequence[Tensor]) -> None:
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


def _zeroed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _zeroed(each) for key, each in value.items()}
    return value * 0 if isinstance(value, int | float | Tensor) else value


def _has_corner(value: Any, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, int | float | str | None)
    return is_plain(value) and not is_dtensor(value) and value.shape in ((), parameter.shape)


def _corner(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    corner = value.detach()[(slice(_TOY_LENGTH),) * value.dim()]
    return corner.to(wide(corner.dtype) if corner.is_floating_point() else corner.dtype, copy=True)


def _toy_of(parameter: Tensor) -> Tensor:
    shape = [min(length, _TOY_LENGTH) for length in parameter.shape]
    device = "cpu" if parameter.is_meta else local_tensor(parameter).device
    toy = nn.Parameter(torch.ones(shape, dtype=wide(parameter.dtype), device=device))
    vars(toy).update(users_attributes(parameter))
    return toy
