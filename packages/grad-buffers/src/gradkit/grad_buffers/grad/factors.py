"""Factors that wait: a script's scaling costs no pass over the gradients if the update applies it."""

from collections.abc import Iterable
from itertools import repeat
from operator import is_

import torch
from torch import Tensor

from gradkit.core.internal import write_count

Factor = float | Tensor


class Factors(dict[int, Factor]):
    """By member. Members that were scaled alike share one object, even if that took a call for each."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_copy: tuple[Tensor, int, bool, Tensor] | None = None
        self._last_product: tuple[Factor, Factor, Factor] | None = None

    def own_copy(self, value: Factor, inverted: bool) -> Factor:
        """The script may go on to change its tensor."""
        if not isinstance(value, Tensor):
            if inverted:
                return 1 / value if value else torch.inf
            return float(value)
        last = self._last_copy
        if last is not None and last[0] is value and last[1:3] == (write_count(value), inverted):
            return last[3]
        copy = value.reshape(()).to(self._device, torch.float64, non_blocking=value.is_cpu, copy=True)
        copy = copy.reciprocal_() if inverted else copy
        self._last_copy = None if value.is_inference() else (value, write_count(value), inverted, copy)
        return copy

    def multiply(self, numbers: Iterable[int], factor: Factor) -> None:
        if not self:
            return self.update(dict.fromkeys(numbers, factor))
        for number in numbers:
            self[number] = self._product(self[number], factor) if number in self else factor

    def remove(self, numbers: Iterable[int]) -> None:
        if self:
            for number in self.keys() & numbers:
                del self[number]

    def common(self, numbers: Iterable[int]) -> Factor | None:
        """The factor of these members, if they have the same."""
        factors = list(map(self.get, numbers, repeat(1.0)))
        if all(map(is_, factors, repeat(factors[0] if factors else None))):
            return factors[0] if factors else 1.0
        return factors[0] if len(set(map(_identity, factors))) == 1 else None

    def grouped(self, numbers: Iterable[int]) -> list[tuple[Factor, list[int]]]:
        """The members by their factor, which is 1 for those that have none."""
        groups: dict[object, tuple[Factor, list[int]]] = {}
        for number in numbers:
            factor = self.get(number, 1.0)
            groups.setdefault(_identity(factor), (factor, []))[1].append(number)
        return list(groups.values())

    def end_step(self) -> None:
        """A CUDA graph must not be captured with a copy that an earlier step made."""
        self._last_copy = self._last_product = None

    def _product(self, first: Factor, second: Factor) -> Factor:
        last = self._last_product
        if last is None or (_identity(last[0]), _identity(last[1])) != (_identity(first), _identity(second)):
            last = self._last_product = first, second, first * second
        return last[2]


def is_one(factor: Factor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def times(values: Tensor, factor: Factor) -> Tensor:
    """`values` themselves if there is nothing to do."""
    if is_one(factor):
        return values
    return (values * factor).to(values.dtype)  # a 0-d tensor would take the factor's dtype


def _identity(factor: Factor) -> object:
    return (id(factor),) if isinstance(factor, Tensor) else factor
