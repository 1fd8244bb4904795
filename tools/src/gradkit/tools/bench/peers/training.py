"""Ways to train a small transformer: forward, backward, reduce, clip and AdamW."""

import contextlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, compose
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
    dtype: torch.dtype = torch.float32
    microbatches: int = 1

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
        return nn.Sequential(*layers).to(self.device, self.dtype)

    def batches(self, rank: int) -> Tensor:
        """Each holds microbatches, and each of those inputs and targets."""
        shape = BATCHES, self.microbatches, 2, self.batch, self.context, self.width
        values = torch.randn(shape, generator=torch.Generator().manual_seed(1 + rank))
        return values.to(self.device, self.dtype)

    def trainer(self, model: nn.Module, update: Callable[[], Tensor]) -> Trainer:
        batches = itertools.cycle(self.batches(dist.get_rank()))

        def step() -> Tensor:
            backward(model, next(batches), getattr(model, "no_sync", contextlib.nullcontext))
            return update()

        return Trainer(model, step)


def backward(
    model: nn.Module,
    batch: Tensor,
    no_sync: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    for number, (inputs, targets) in enumerate(batch, 1):
        with no_sync() if number < len(batch) else contextlib.nullcontext():
            loss: Any = nn.functional.mse_loss(model(inputs), targets)
            (loss / len(batch)).backward()


def script(job: TrainingJob, is_distributed: bool, line: dict[str, Any] | None = None) -> Trainer:
    """A well-written script in plain torch. `line` has the options of the `compose` that is added to it."""
    model: nn.Module = job.model()
    if is_distributed:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _with_torch_optimizer(job, model, clip_in_adamw=False, line=line)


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


def _with_torch_optimizer(
    job: TrainingJob, model: nn.Module, clip_in_adamw: bool, line: dict[str, Any] | None = None
) -> Trainer:
    weights, hyperparameters = list(model.parameters()), job.hyperparameters
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(weights, fused=True, **hyperparameters.adamw)
    if line is not None:
        optimizer = compose(model, optimizer, **line)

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
