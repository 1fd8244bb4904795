"""Muon on each way that its matrices travel, against fp64 singular values."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpu_checks.trial import Check, Trial
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, Muon, SkipNonFinite

PATHS: dict[str, dict[str, Any]] = {
    "all-reduce": {},
    "ZeRO-1": {"shard": "dp"},
    "ZeRO-2 by tensors": {"shard": "dp", "zero_stage": 2, "split": "tensors"},
}
TOLERANCES = {torch.float32: 1e-4, None: 0.04}


def orthogonalised(matrix: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    update: Tensor = left * values @ right * math.sqrt(max(1, len(matrix) / matrix.shape[1]))
    return update


def follows_fp64(path: str, dtype: torch.dtype | None, trial: Trial) -> None:
    """On a whole run, the first matrix is large enough to be multiplied in panels."""
    shapes = [(40, 40) if trial.short else (2100, 2100), (50, 201), (201, 50), (50, 201)]
    weights = [nn.Parameter(torch.zeros(shape, device=trial.device)) for shape in shapes]
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(shape, generator=generator).to(trial.device) for shape in shapes]
    buffers = GradBuffers(weights, **PATHS[path])
    optimizer = ComposedOptimizer(
        weights, Muon, stages=[SkipNonFinite()], lr=0.5, weight_decay=0.0, matmul_dtype=dtype
    )
    for factor in (1.0, math.nan, 1.0):
        torch.autograd.backward(weights, [grad * factor for grad in grads])
        optimizer.step()
    for weight, grad in zip(weights, grads, strict=True):
        trial.near(
            f"a matrix of {tuple(grad.shape)}",
            -weight,
            orthogonalised(grad.double()).cpu(),
            TOLERANCES[dtype],
        )
    trial.same_on_all_ranks("every weight", dict(zip("abcd", weights, strict=True)))
    buffers.close()


def checks(ranks: int) -> list[Check]:
    choices = [*((path, torch.float32) for path in PATHS), ("ZeRO-1", None)]
    return [
        Check(f"{path}, matmul_dtype={dtype}", partial(follows_fp64, path, dtype)) for path, dtype in choices
    ]
