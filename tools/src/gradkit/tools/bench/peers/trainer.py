"""What the contenders of `bench step` and `bench training` have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gradkit.tools.bench.harness.workload import Numerics
from gradkit.tools.errors import CommandError

JobT = TypeVar("JobT")

CHECKED_STEPS = 3


class Trainer(NamedTuple):
    model: nn.Module
    step: Callable[[], Any]  # all microbatches and the update; returns the gradient norm


@dataclass(frozen=True)
class Contender(Generic[JobT]):
    name: str
    build: Callable[[JobT], Trainer]
    numerics: Numerics


@dataclass(frozen=True)
class Hyperparameters:
    """Clipping by norm, then AdamW."""

    lr: float
    weight_decay: float
    max_norm: float
    numel: int

    @property
    def adamw(self) -> dict[str, Any]:
        # Adam ignores the scale of gradients far above eps. At their own level, a wrong clip shows.
        eps = self.max_norm / math.sqrt(self.numel)
        return {"lr": self.lr, "eps": eps, "weight_decay": self.weight_decay}

    def clip_divisor(self, norm: Tensor) -> Tensor:
        return ((norm + 1e-6) / self.max_norm).clamp(min=1.0)


def step_with_clip(optimizer: Any, divisor: Tensor) -> None:
    """torch's fused AdamW divides gradients by `grad_scale` as it reads them, which saves the clip's pass."""
    optimizer.grad_scale = divisor
    optimizer.step()


def views_of(flat: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """A vector for each weight. Padding may follow the last."""
    lengths = [weight.numel() for weight in weights]
    return torch.split(flat.view(-1)[: sum(lengths)], lengths)


def whole(value: Any) -> Tensor:
    """A number, a tensor or all ranks' shards of a DTensor, as one plain tensor."""
    return torch.as_tensor(value.full_tensor() if hasattr(value, "full_tensor") else value).detach()


def chosen(peers: Mapping[str, Contender[JobT]], names: Sequence[str]) -> list[Contender[JobT]]:
    if unknown := [name for name in names if name not in peers]:
        raise CommandError(f"{unknown[0]!r} is unknown, or cannot run here. Choose from {', '.join(peers)}.")
    return [peers[name] for name in dict.fromkeys(names)]
