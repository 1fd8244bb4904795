"""A model with real parameters and no arithmetic: its backward only hands over fresh gradients."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.tools.shapes import Layer

PERIOD = 16 * 257  # no power of two, so that a shard in the wrong place has the wrong values
WEIGHT = 2.0**-4


@functools.cache
def _values(factor: int, device: torch.device) -> Tensor:
    """Small multiples of 1/64, so that sums of a few are exact even in bf16."""
    levels = torch.randint(-4, 5, (2 * PERIOD,), generator=torch.Generator().manual_seed(factor))
    return (levels * (factor / 64)).to(device, torch.bfloat16)


def period_of(rank: int, backward: int, tensor: int, device: torch.device) -> Tensor:
    """What a gradient repeats. It differs between ranks, backward passes and tensors."""
    start = 16 * (101 * rank + 37 * backward + tensor) % PERIOD
    return _values(1 + rank % 2 + backward % 3, device)[start : start + PERIOD]


def tiled(period: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor. It is only written, as the output of a real backward is."""
    fresh = period.new_empty(shape)
    rows, rest = divmod(fresh.numel(), PERIOD)
    if rows:
        fresh.view(-1)[: rows * PERIOD].view(rows, -1).copy_(period)
    if rest:
        fresh.view(-1)[-rest:].copy_(period[:rest])
    return fresh


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signal: Tensor, gradients: Callable[..., list[Tensor]], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> tuple[Tensor | None, ...]:
        return signal, None, *ctx.gradients(signal.device)


class HandoverLayer(nn.Module):
    def __init__(
        self, shapes: Layer, rank: int, first: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`first` is the number of its first tensor in the model."""
        super().__init__()
        self._shapes, self._rank, self._first, self._backwards = shapes, rank, first, itertools.count()
        for index, shape in enumerate(shapes):
            self.register_parameter(
                f"w{index}", nn.Parameter(torch.full(shape, WEIGHT, dtype=dtype, device=device))
            )

    def forward(self, signal: Tensor) -> Tensor:
        hand_over: Callable[..., Tensor] = _HandOver.apply
        return hand_over(signal, self._gradients, *self.parameters(recurse=False))

    def _gradients(self, device: torch.device) -> list[Tensor]:
        backward = next(self._backwards)
        return [
            tiled(period_of(self._rank, backward, tensor, device), shape)
            for tensor, shape in enumerate(self._shapes, self._first)
        ]


def handover_model(
    layers: Sequence[Layer], rank: int, dtype: torch.dtype, device: torch.device
) -> nn.Sequential:
    firsts = itertools.accumulate(map(len, layers), initial=0)
    return nn.Sequential(*(HandoverLayer(shapes, rank, next(firsts), dtype, device) for shapes in layers))
