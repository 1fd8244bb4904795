"""Ways to accumulate, reduce, clip and update a bf16 model, each in its fastest known configuration."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer
from gradkit.step.internal import Stage
from gradkit.tools.bench.peers.chunked import Widener
from gradkit.tools.bench.peers.handover_model import WEIGHT, handover_model
from gradkit.tools.bench.peers.trainer import Hyperparameters, Trainer, step_with_clip, views_of
from gradkit.tools.bench.torch_private import foreach_copy_
from gradkit.tools.shapes import Layer


@dataclass(frozen=True)
class StepJob:
    layers: Sequence[Layer]
    microbatches: int
    device: torch.device

    @functools.cached_property
    def hyperparameters(self) -> Hyperparameters:
        """The update and the decay each move a weight by far more than bf16 rounds it."""
        numel = sum(math.prod(shape) for layer in self.layers for shape in layer)
        return Hyperparameters(lr=WEIGHT, weight_decay=2.0, max_norm=1.0, numel=numel)

    def model(self, dtype: torch.dtype = torch.bfloat16) -> nn.Sequential:
        return handover_model(self.layers, dist.get_rank(), dtype, self.device)

    def signal(self) -> Tensor:
        return torch.zeros((), dtype=torch.bfloat16, device=self.device)

    def backward(self, model: nn.Module, no_sync: Callable[[], AbstractContextManager[Any]]) -> None:
        with no_sync():
            for _ in range(self.microbatches - 1):
                model(self.signal()).backward()
        model(self.signal()).backward()


def gradkit(
    job: StepJob,
    zero_stage: int = 1,
    wire: torch.dtype | None = torch.bfloat16,
    before_clip: Sequence[Callable[[], Stage]] = (),
    compact_sums: bool = False,
    **formats: Any,
) -> Trainer:
    model = job.model()
    buffers = GradBuffers(
        model, shard="dp", zero_stage=zero_stage, wire=wire, broadcast=False, compact_sums=compact_sums
    )
    stages = [*(build() for build in before_clip), ClipNorm(job.hyperparameters.max_norm)]
    optimizer = ComposedOptimizer(model.parameters(), stages=stages, **job.hyperparameters.adamw, **formats)

    def step() -> Tensor:
        job.backward(model, buffers.no_sync)
        optimizer.step()
        return optimizer.report["grad_norm"]

    return Trainer(model, step)


def flat_buffers(job: StepJob) -> Trainer:
    """What a careful user writes in plain torch: one flat fp32 gradient and one flat master."""
    model, ranks = job.model(), dist.get_world_size()
    weights: list[Tensor] = list(model.parameters())
    master = torch.cat([weight.detach().flatten() for weight in weights]).float()
    master.grad = flat = torch.zeros_like(master)
    optimizer = torch.optim.AdamW([master], fused=True, **job.hyperparameters.adamw)

    widener, filled = Widener(job.device), set[int]()

    def drain(total: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        if id(weight) in filled:
            widener.add_(total, weight.grad.view(-1))
        else:  # which saves zeroing the buffer
            total.copy_(weight.grad.view(-1))
            filled.add(id(weight))
        weight.grad = None

    for weight, total in zip(weights, views_of(flat, weights), strict=True):
        weight.register_post_accumulate_grad_hook(functools.partial(drain, total))
    masters = [view.view_as(weight) for view, weight in zip(views_of(master, weights), weights, strict=True)]

    def step() -> Tensor:
        filled.clear()
        job.backward(model, contextlib.nullcontext)
        with torch.no_grad():
            dist.all_reduce(flat)
            norm = torch.dot(flat, flat).sqrt() / ranks
            step_with_clip(optimizer, job.hyperparameters.clip_divisor(norm) * ranks)
            foreach_copy_(weights, masters)
        return norm

    return Trainer(model, step)


def fsdp2(job: StepJob, reduce_dtype: torch.dtype = torch.float32) -> Trainer:
    """Weights stay gathered through the step, and gradients are reduced once."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model: Any = job.model(torch.float32)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
    for module in (*model, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)

    def set_is_last(is_last: bool) -> None:
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        model.set_is_last_backward(is_last)

    @contextlib.contextmanager
    def no_sync() -> Any:
        set_is_last(False)
        yield
        set_is_last(True)

    return _with_torch_optimizer(job, model, no_sync)


def ddp_bf16(job: StepJob) -> Trainer:
    """Less accurate than the rest: sums, moments and weights are all bf16."""
    model = nn.parallel.DistributedDataParallel(job.model(), gradient_as_bucket_view=True, init_sync=False)
    return _with_torch_optimizer(job, model, model.no_sync)


def _with_torch_optimizer(
    job: StepJob, model: nn.Module, no_sync: Callable[[], AbstractContextManager[Any]]
) -> Trainer:
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True, **job.hyperparameters.adamw)

    def step() -> Tensor:
        job.backward(model, no_sync)
        norm = nn.utils.clip_grad_norm_(weights, job.hyperparameters.max_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return Trainer(model, step)
