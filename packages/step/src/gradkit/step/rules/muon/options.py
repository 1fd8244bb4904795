"""Reading and checking the options of a Muon group."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.rules.muon.matrices import Cutting
from gradkit.step.rules.muon.newton_schulz import Coefficients
from gradkit.step.rules.rule import Options

MATMUL_DTYPE = "matmul_dtype"
_MOST_STEPS = 99  # as in torch

RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
RATE_FACTORS["original"] = RATE_FACTORS[None]


def check_options(options: Options) -> None:
    if isinstance(lr := options["lr"], Tensor) and lr.numel() != 1:
        raise ArgumentError(f"A tensor lr must have one element, not {lr.numel()}.")
    for name in ("lr", "weight_decay", "momentum", "eps"):
        # Reading a tensor's value would make the host wait, and lr is checked in every step.
        if not (
            isinstance(value := options[name], Tensor) or (isinstance(value, Real) and float(value) >= 0)
        ):
            raise ArgumentError(f"{name} must be 0 or more, not {value!r}.")
    for name, choices in (
        ("adjust_lr_fn", list(RATE_FACTORS)),
        (MATMUL_DTYPE, [None, torch.bfloat16, torch.float32, torch.float64]),
        ("parts_dim", [-2, -1]),
    ):
        if options[name] not in choices:
            raise ArgumentError(f"{name} must be one of {choices}, not {options[name]!r}.")
    cutting_of(options), steps_of(options)


def cutting_of(options: Options) -> Cutting:
    parts = options["parts"]
    lengths = tuple(parts) if isinstance(parts, Sequence) else (parts,)
    if not (lengths and all(isinstance(length, int) and length > 0 for length in lengths)):
        raise ArgumentError(f"parts must be a positive count, or the length of each part, not {parts!r}.")
    return Cutting(
        parts if isinstance(parts, int) else lengths, options["parts_dim"], bool(options["flatten"])
    )


def steps_of(options: Options) -> list[Coefficients]:
    """The coefficients of each iteration. Where there are fewer triples than steps, the last one repeats."""
    given, count = options["ns_coefficients"], options["ns_steps"]
    if not (isinstance(count, int) and 0 <= count <= _MOST_STEPS):
        raise ArgumentError(f"ns_steps must be a whole number from 0 to {_MOST_STEPS}, not {count!r}.")
    try:
        triples = [
            (float(a), float(b), float(c))
            for a, b, c in (given if isinstance(given[0], Sequence) else [given])
        ]
    except (TypeError, ValueError, IndexError):
        raise ArgumentError(
            f"ns_coefficients must be three numbers, or three for each step, not {given!r}."
        ) from None
    if len(triples) > max(count, 1):
        raise ArgumentError(f"ns_coefficients has {len(triples)} triples for {count} steps. Raise ns_steps.")
    return [triples[min(step, len(triples) - 1)] for step in range(count)]
