"""Ways to train a small fp32 transformer: forward, backward, reduce, clip and AdamW."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer
from gradkit.tools.bench.peers.trainer import Hyperparameters, Trainer, step_with_clip

HEADS = 4
BATCHES = 8  # made beforehand, and taken in turn


@dataclass(frozen=True)
class TrainingJob:
    width: int
    layers: int
    batch: int
    context: int
    device: torch.device

    @property
    def layer_numel(self) -> int:
        return 12 * self.width**2 + 13 * self.width

    @property
    def hyperparameters(self) -> Hyperparameters:
        """Every step clips, and the decay is large enough to be missed."""
        return Hyperparameters(lr=1e-4, weight_decay=1.0, max_norm=0.01, numel=self.layers * self.layer_numel)

    def model(self) -> nn.Sequential:
        """The same on every rank, and at every call."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layers = [
                nn.TransformerEncoderLayer(self.width, HEADS, 4 * self.width, dropout=0.0, batch_first=True)
                for _ in range(self.layers)
            ]
        return nn.Sequential(*layers).to(self.device)

    def batches(self, rank: int) -> Tensor:
        """Each holds inputs and targets."""
        shape = BATCHES, 2, self.batch, self.context, self.width
        return torch.randn(shape, generator=torch.Generator().manual_seed(1 + rank)).to(self.device)

    def trainer(self, model: nn.Module, update: Callable[[], Tensor]) -> Trainer:
        batches = itertools.cycle(self.batches(dist.get_rank()))

        def step() -> Tensor:
            backward(model, next(batches))
            return update()

        return Trainer(model, step)


def backward(model: nn.Module, batch: Tensor) -> None:
    loss: Any = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()


def gradkit(job: TrainingJob, **options: Any) -> Trainer:
    model = job.model()
    GradBuffers(model, **options)  # the parameters' hooks keep them alive
    optimizer = ComposedOptimizer(
        model.parameters(), stages=[ClipNorm(job.hyperparameters.max_norm)], **job.hyperparameters.adamw
    )

    def update() -> Tensor:
        optimizer.step()
        return optimizer.report["grad_norm"]

    return job.trainer(model, update)


def ddp(job: TrainingJob, clip_in_adamw: bool = False, bucket_a_layer: bool = False) -> Trainer:
    model = nn.parallel.DistributedDataParallel(
        job.model(),
        gradient_as_bucket_view=True,
        static_graph=True,
        bucket_cap_mb=4 * job.layer_numel / 2**20 if bucket_a_layer else None,
    )
    return _with_torch_optimizer(job, model, clip_in_adamw)


def fsdp2(job: TrainingJob) -> Trainer:
    """Weights stay gathered from forward to backward."""
    from torch.distributed.fsdp import fully_shard

    model = job.model()
    for module in (*model, model):
        fully_shard(module, reshard_after_forward=False)
    return _with_torch_optimizer(job, model, clip_in_adamw=False)


def _with_torch_optimizer(job: TrainingJob, model: nn.Module, clip_in_adamw: bool) -> Trainer:
    weights, hyperparameters = list(model.parameters()), job.hyperparameters
    optimizer = torch.optim.AdamW(weights, fused=True, **hyperparameters.adamw)

    def update() -> Tensor:
        if clip_in_adamw:
            norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
            step_with_clip(optimizer, hyperparameters.clip_divisor(norm))
        else:
            norm = nn.utils.clip_grad_norm_(weights, hyperparameters.max_norm, foreach=True)
            optimizer.step()
        optimizer.zero_grad()
        return norm

    return job.trainer(model, update)
