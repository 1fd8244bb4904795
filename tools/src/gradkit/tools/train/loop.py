"""The training loop of `gradkit train`. It needs nothing from this package, so it can be copied as it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite, muon_groups


def set_up(
    model: nn.Module,
    lr: float,
    formats: Mapping[str, Any] | None = None,
    muon: bool = False,
    **reduction: Any,
) -> tuple[GradBuffers, ComposedOptimizer]:
    """For a bf16 model: fp32 gradients, and fp32 state or `formats`. By default ZeRO-1 over a bf16 wire."""
    buffers = GradBuffers(model, **(reduction or {"shard": "dp", "wire": torch.bfloat16}))
    stages = SkipNonFinite(), ClipNorm(1.0)
    # With that adjustment, Muon takes AdamW's rate and decay.
    for_muon = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.01}
    groups = muon_groups(model, muon=for_muon) if muon else model.parameters()
    optimizer = ComposedOptimizer(groups, stages=stages, lr=lr, **formats or {})
    return buffers, optimizer


def train_step(
    model: nn.Module,
    buffers: GradBuffers,
    optimizer: ComposedOptimizer,
    microbatches: Sequence[Tensor],
    tokens: float,
) -> Tensor:
    """One update. `tokens` is how many a rank predicts in a step, on average. Returns this rank's loss."""

    def backward(microbatch: Tensor) -> Tensor:
        loss = summed_loss(model, microbatch) / tokens
        loss.backward()
        return loss.detach()

    *first, last = microbatches
    with buffers.no_sync():
        losses = [backward(microbatch) for microbatch in first]
    losses.append(backward(last))  # reduces while backward still runs
    optimizer.step()
    return torch.stack(losses).sum()


def summed_loss(model: nn.Module, rows: Tensor) -> Tensor:
    """The cross-entropy of each next token, summed."""
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten(), reduction="sum")
