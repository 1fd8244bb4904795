"""The first steps of the handover model in fp64, and how far a contender strays from them.

Its gradients repeat along each tensor, so one period of each is the whole answer, at any size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.tools.bench.handover_model import PERIOD, WEIGHT, period_of, tiled
from gradkit.tools.bench.step_contenders import Job
from gradkit.tools.bench.trainer import CHECKED_STEPS, Trainer, whole
from gradkit.tools.bench.workload import worst


class ExactStep(NamedTuple):
    norm: float
    weights: Tensor  # afterwards: one period for each tensor


def exact_steps(job: Job) -> list[ExactStep]:
    lengths = torch.tensor([math.prod(shape) for layer in job.layers for shape in layer])[:, None]
    occurrences = lengths // PERIOD + (torch.arange(PERIOD) < lengths % PERIOD)
    weights = torch.full((len(lengths), PERIOD), WEIGHT, dtype=torch.float64)
    optimizer, steps = torch.optim.AdamW([weights], **job.recipe.adamw), []
    for step in range(CHECKED_STEPS):
        grad = torch.stack([_mean_gradient(job, step, tensor) for tensor in range(len(lengths))])
        norm = (grad.square() * occurrences).sum().sqrt()
        weights.grad = grad / job.recipe.clip_divisor(norm)
        optimizer.step()
        steps.append(ExactStep(float(norm), weights.clone()))
    return steps


def _mean_gradient(job: Job, step: int, tensor: int) -> Tensor:
    ranks, total = dist.get_world_size(), torch.zeros(PERIOD, dtype=torch.float64)
    for rank in range(ranks):
        for backward in range(step * job.microbatches, (step + 1) * job.microbatches):
            total += period_of(rank, backward, tensor, total.device)
    return total / ranks


def error_of_steps(trainer: Trainer, exact: Sequence[ExactStep]) -> float:
    """The worst of any step's norm, and of any weight as a share of the largest change so far."""
    errors = []
    for norm, periods in exact:
        errors.append(abs(float(whole(trainer.step())) / norm - 1))
        change = float((periods - WEIGHT).abs().max())
        for weight, period in zip(map(whole, trainer.model.parameters()), periods, strict=True):
            expected = tiled(period.to(weight.device, torch.float32), weight.shape)
            errors.append(float(expected.sub_(weight).abs_().max()) / change)
    return worst(*errors)
