"""Compact sums in plain torch, which defines them. Each function takes a vector that has its own blocks."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit.kernels.compact import BLOCK, LEAST_EXPONENT, TOP, Compact

_FRACTION_BITS, _BIAS = 23, 127


def loaded(vector: Tensor) -> Tensor:
    if not isinstance(vector, Compact):
        return vector
    return vector.codes.float() * _powers_of_two(vector.exponents[: -(-len(vector) // BLOCK)], len(vector))


def store(vector: Tensor, values: Tensor) -> None:
    if not isinstance(vector, Compact):
        vector.copy_(values)
        return
    values = values.float()
    magnitudes = pad(values.nan_to_num(0, 0, 0).abs(), (0, -len(values) % BLOCK))
    largest = magnitudes.view(-1, BLOCK).amax(1).view(torch.int32) >> _FRACTION_BITS
    exponents = (largest - TOP).clamp(min=LEAST_EXPONENT)
    vector.codes.copy_(values * _powers_of_two(2 * _BIAS - exponents, len(values)))
    vector.exponents[: len(exponents)] = exponents


def _powers_of_two(exponents: Tensor, numel: int) -> Tensor:
    powers = (exponents.int() << _FRACTION_BITS).view(torch.float32)
    return powers[:, None].expand(-1, BLOCK).reshape(-1)[:numel]
