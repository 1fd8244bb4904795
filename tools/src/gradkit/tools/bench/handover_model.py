"""A model with real parameters and no arithmetic: its backward only hands over fresh gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.tools.shapes import Layer

PATTERN_LENGTH = 4096
WEIGHT = 2.0**-6


@functools.cache
def _pattern(factor: int, device: torch.device) -> Tensor:
    """Whole multiples of 1/64 that are never 0, so that sums over a few ranks are exact even in bf16."""
    levels = torch.arange(PATTERN_LENGTH, device=device) % 8 - 3.5
    return (levels * (factor / 32)).bfloat16()


def gradient(shape: Sequence[int], factor: int, device: torch.device) -> Tensor:
    """A new bf16 tensor. It is only written, as the output of a real backward is."""
    fresh, pattern = torch.empty(shape, dtype=torch.bfloat16, device=device), _pattern(factor, device)
    rows, rest = divmod(fresh.numel(), PATTERN_LENGTH)
    if rows:
        fresh.view(-1)[: rows * PATTERN_LENGTH].view(rows, -1).copy_(pattern)
    if rest:
        fresh.view(-1)[-rest:].copy_(pattern[:rest])
    return fresh


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signal: Tensor, factor: int, *weights: Tensor) -> Tensor:
        ctx.factor, ctx.shapes = factor, [weight.shape for weight in weights]
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> tuple[Tensor | None, ...]:
        return signal, None, *(gradient(shape, ctx.factor, signal.device) for shape in ctx.shapes)


class HandoverLayer(nn.Module):
    def __init__(self, shapes: Layer, factor: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._factor = factor
        for index, shape in enumerate(shapes):
            self.register_parameter(
                f"w{index}", nn.Parameter(torch.full(shape, WEIGHT, dtype=dtype, device=device))
            )

    def forward(self, signal: Tensor) -> Tensor:
        hand_over: Callable[..., Tensor] = _HandOver.apply
        return hand_over(signal, self._factor, *self.parameters(recurse=False))


def handover_model(
    layers: Sequence[Layer], rank: int, dtype: torch.dtype, device: torch.device
) -> nn.Sequential:
    """Odd ranks hand over twice the gradients of even ones."""
    return nn.Sequential(*(HandoverLayer(shapes, factor_of(rank), dtype, device) for shapes in layers))


def factor_of(rank: int) -> int:
    return 1 + rank % 2
