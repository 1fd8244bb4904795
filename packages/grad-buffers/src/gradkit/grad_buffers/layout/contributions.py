"""The sum of squares of what this rank puts into a bucket's reduction, for a stage that asks."""

import math
from collections import Counter

import torch
from torch import Tensor


class Contributions:
    """Each send is one contribution, weighted so that those of all ranks add up to the result."""

    def __init__(self, weight: float, device: torch.device) -> None:
        self._weight, self._device = weight, device
        self.are_measured = False
        self.squares: list[Tensor] = []
        self.rounds: Counter[int] = Counter()  # by position, how many rounds a member had a gradient in

    def note(self, squares: Tensor, factor: float) -> None:
        """Of values that are still to be multiplied by `factor`."""
        self.squares.append(squares * (self._weight * factor) ** 2)

    def spoil(self) -> None:
        """They no longer add up to the result, so nothing may be concluded from this step's."""
        if self.are_measured:
            self.squares.append(torch.full((), math.nan, dtype=torch.float64, device=self._device))

    def clear(self) -> None:
        if self.are_measured:
            self.squares, self.rounds = [], Counter()
