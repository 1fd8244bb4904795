"""The options of a Muon group, and the matrices into which they cut a parameter."""

import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.rules.muon.newton_schulz import Coefficients
from gradkit.step.rules.rule import Options

Ranges = tuple[range, ...]  # a box of the logical tensor: the indices along each dimension

MATMUL_DTYPE = "matmul_dtype"
_MOST_STEPS = 99  # as in torch

RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
RATE_FACTORS["original"] = RATE_FACTORS[None]

_CHOICES: dict[str, list[object]] = {
    "adjust_lr_fn": list(RATE_FACTORS),
    MATMUL_DTYPE: [None, torch.bfloat16, torch.float32, torch.float64],
    "parts_dim": [-2, -1],
}


class Matrix(NamedTuple):
    box: Ranges
    rows: int
    columns: int


class Cutting(NamedTuple):
    """The options of a group that say where its matrices lie."""

    parts: int | tuple[int, ...]
    parts_dim: int
    flatten: bool

    def matrices_of(self, name: str, shape: Sequence[int]) -> list[Matrix]:
        """Three dimensions are a stack. More, or with `flatten`, are a row for each first index."""
        is_stack = len(shape) == 3 and not self.flatten
        row_dim = 1 if is_stack else 0
        dim, parts = row_dim + (self.parts_dim == -1), self.parts
        lengths = (shape[dim] // parts,) * parts if isinstance(parts, int) else parts
        if sum(lengths) != shape[dim]:
            raise ArgumentError(
                f"parts={parts} does not divide the {shape[dim]} rows or columns of {name}. Give each kind "
                "of fused weight a group of its own."
            )
        choices = [[range(size)] for size in shape]
        choices[dim] = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
        if is_stack:
            choices[0] = [range(index, index + 1) for index in range(shape[0])]
        boxes = filter(all, itertools.product(*choices))
        return [Matrix(box, len(box[row_dim]), math.prod(map(len, box[row_dim + 1 :]))) for box in boxes]


def checked_options(options: Options) -> tuple[Cutting, list[Coefficients]]:
    """Refuses what cannot work, and returns the options that take some reading."""
    if isinstance(lr := options["lr"], Tensor) and lr.numel() != 1:
        raise ArgumentError(f"A tensor lr must have one element, not {lr.numel()}.")
    for name in ("lr", "weight_decay", "momentum", "eps"):
        value = options[name]
        # Reading a tensor's value would make the host wait, and lr is checked in every step.
        if not (isinstance(value, Tensor) or (isinstance(value, Real) and float(value) >= 0)):
            raise ArgumentError(f"{name} must be 0 or more, not {value!r}.")
    for name, choices in _CHOICES.items():
        if options[name] not in choices:
            raise ArgumentError(f"{name} must be one of {choices}, not {options[name]!r}.")
    parts = options["parts"]
    lengths = tuple(parts) if isinstance(parts, Sequence) else (parts,)
    if not (lengths and all(isinstance(length, int) and length > 0 for length in lengths)):
        raise ArgumentError(f"parts must be a positive count, or the length of each part, not {parts!r}.")
    parts = parts if isinstance(parts, int) else lengths
    return Cutting(parts, options["parts_dim"], bool(options["flatten"])), _steps_of(options)


def _steps_of(options: Options) -> list[Coefficients]:
    """The coefficients of each iteration. Where there are fewer triples than steps, the last one repeats."""
    given, count = options["ns_coefficients"], options["ns_steps"]
    if not (isinstance(count, int) and 0 <= count <= _MOST_STEPS):
        raise ArgumentError(f"ns_steps must be a whole number from 0 to {_MOST_STEPS}, not {count!r}.")
    try:
        listed = given if isinstance(given[0], Sequence) else [given]
        triples = [(float(a), float(b), float(c)) for a, b, c in listed]
    except (TypeError, ValueError, IndexError):
        raise ArgumentError(
            f"ns_coefficients must be three numbers, or three for each step, not {given!r}."
        ) from None
    if len(triples) > max(count, 1):
        raise ArgumentError(f"ns_coefficients has {len(triples)} triples for {count} steps. Raise ns_steps.")
    return [triples[min(step, len(triples) - 1)] for step in range(count)]
