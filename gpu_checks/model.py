"""The model and the batches of the checks."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

WIDTHS = (67, 131, 97, 89)  # odd, so that shards are uneven and rows are padded
LARGE_WIDTHS = (67, 2053, 2039, 89)  # megabytes, for which NCCL takes other protocols
BUCKET_BYTES = 56 << 10  # a layer of WIDTHS
ROWS = 16


class Layer(nn.Module):
    """It computes in fp64, so that a gradient is exact but for one rounding, on every device."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, generator=generator) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.randn(outputs, generator=generator) / 10)

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.weight.double().T + self.bias.double()).tanh()


def model_of(dtype: torch.dtype, *, widths: tuple[int, ...] = WIDTHS, seed: int = 0) -> nn.Sequential:
    generator = torch.Generator().manual_seed(seed)
    return nn.Sequential(*(Layer(*sizes, generator) for sizes in itertools.pairwise(widths))).to(dtype)


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    counted: Tensor  # 1 for each row that is a token, and 0 for padding

    def summed_loss(self, model: nn.Module) -> Tensor:
        errors: Tensor = model(self.inputs) - self.targets
        return (errors.square().sum(1) * self.counted).sum()

    def mean_loss(self, model: nn.Module) -> Tensor:
        return self.summed_loss(model) / len(self.inputs)

    def part(self, index: int, count: int) -> "Batch":
        return Batch(*(rows.chunk(count)[index] for rows in self))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(rows.to(device) for rows in self))


def batch_of(step: int, *, padded: bool = False) -> Batch:
    """All ranks' rows. The steps' norms differ, since Adam hides a factor that is common to all."""
    generator = torch.Generator().manual_seed(100 + step)
    inputs, targets = (torch.randn(ROWS, WIDTHS[end], generator=generator).double() for end in (0, -1))
    counted = torch.rand(ROWS, generator=generator) < (0.6 if padded else 1)
    return Batch(inputs, targets * (1 + 2 * (step % 2)), counted.double())
