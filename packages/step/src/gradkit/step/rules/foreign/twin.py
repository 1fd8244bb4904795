"""A throwaway copy of someone else's optimizer, on small tensors, to find out what it does."""

import copy
import inspect
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkit.core.internal import is_dtensor, local_tensor
from gradkit.step.rules.foreign.lending import users_attributes
from gradkit.step.rules.foreign.methods import as_itself, inner_optimizers, start_missing_state
from gradkit.step.rules.rule import SHARED_OPTION, Options
from gradkit.step.shards.description import State, wide
from gradkit.step.shards.shard import is_plain
from gradkit.step.torch_private import has_patched_step, hook_tables, hooks_suspended

_TOY_LENGTH = 8  # along each dimension, at most


class Twin:
    """Its attributes are deep copies, in which each parameter has become a toy. It has no state yet.

    An attribute that cannot be copied raises, unless the twin `may_share` it.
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


@contextmanager
def own_randomness(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Inside, random numbers start from one seed. Afterwards the script's go on as if none were drawn."""
    devices, before = {tensor.device for tensor in tensors if tensor.is_cuda}, random.getstate()
    with torch.random.fork_rng(devices):
        random.seed(0)
        torch.default_generator.manual_seed(0)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(0)
        try:
            yield
        finally:
            random.setstate(before)


def toy_state(optimizer: Optimizer) -> dict[int, State]:
    """By the id of a parameter, its state cut to the size of its toy, wherever that is clear how to do."""
    states = ((key, state) for key, state in optimizer.state.items() if isinstance(key, Tensor))
    return {
        id(parameter): {name: _corner(value) for name, value in state.items()}
        for parameter, state in states
        if isinstance(state, Mapping) and state and all(_has_corner(v, parameter) for v in state.values())
    }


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
