"""Ways to accumulate, reduce, clip and update a bf16 model, each in its fastest known configuration."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer
from gradkit.tools.bench.handover_model import handover_model
from gradkit.tools.bench.torch_private import foreach_copy_
from gradkit.tools.shapes import Layer

LR = 2.0**-8
MAX_NORM = 1.0
EPS = 1e-3  # near the clipped gradients, so that the first update shows whether they were clipped
_ADAMW: dict[str, Any] = {"lr": LR, "eps": EPS, "weight_decay": 0.01}


@dataclass(frozen=True)
class Job:
    layers: Sequence[Layer]
    microbatches: int
    device: torch.device

    def model(self, dtype: torch.dtype = torch.bfloat16) -> nn.Sequential:
        return handover_model(self.layers, dist.get_rank(), dtype, self.device)

    def signal(self) -> Tensor:
        return torch.zeros((), dtype=torch.bfloat16, device=self.device)

    def backward(self, model: nn.Module, no_sync: Callable[[], AbstractContextManager[Any]]) -> None:
        with no_sync():
            for _ in range(self.microbatches - 1):
                model(self.signal()).backward()
        model(self.signal()).backward()


class Trainer(NamedTuple):
    model: nn.Module
    step: Callable[[], Any]  # all microbatches and the update; returns the gradient norm


def gradkit(job: Job, zero_stage: int = 1) -> Trainer:
    model = job.model()
    buffers = GradBuffers(model, shard="dp", zero_stage=zero_stage, wire=torch.bfloat16, broadcast=False)
    optimizer = ComposedOptimizer(model.parameters(), stages=[ClipNorm(MAX_NORM)], **_ADAMW)

    def step() -> Tensor:
        job.backward(model, buffers.no_sync)
        optimizer.step()
        return optimizer.report["grad_norm"]

    return Trainer(model, step)


def flat_buffers(job: Job) -> Trainer:
    """What a careful user writes in plain torch: one flat fp32 gradient and one flat master."""
    model, ranks = job.model(), dist.get_world_size()
    weights: list[Tensor] = list(model.parameters())
    master = torch.cat([weight.detach().flatten() for weight in weights]).float()
    master.grad = flat = torch.zeros_like(master)
    optimizer = torch.optim.AdamW([master], fused=True, **_ADAMW)

    def views(tensor: Tensor) -> list[Tensor]:
        return [
            part.view_as(w)
            for part, w in zip(tensor.split([w.numel() for w in weights]), weights, strict=True)
        ]

    def drain(total: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        total.add_(weight.grad)
        weight.grad = None

    for weight, total in zip(weights, views(flat), strict=True):
        weight.register_post_accumulate_grad_hook(functools.partial(drain, total))
    masters = views(master)

    def step() -> Tensor:
        job.backward(model, contextlib.nullcontext)
        with torch.no_grad():
            dist.all_reduce(flat)
            norm = torch.dot(flat, flat).sqrt() / ranks
            flat.mul_((MAX_NORM / (norm + 1e-6)).clamp(max=1.0) / ranks)  # one pass both averages and clips
            optimizer.step()
            foreach_copy_(weights, masters)
            flat.zero_()
        return norm

    return Trainer(model, step)


def fsdp2(job: Job) -> Trainer:
    """Weights stay gathered through the step, and gradients are reduced once."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model: Any = job.model(torch.float32)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)

    @contextlib.contextmanager
    def no_sync() -> Any:
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
            model.set_is_last_backward(is_last)
            if not is_last:
                yield

    return _with_torch_optimizer(job, model, no_sync)


def ddp_bf16(job: Job) -> Trainer:
    """Less accurate than the rest: sums, moments and weights are all bf16."""
    model = nn.parallel.DistributedDataParallel(job.model(), gradient_as_bucket_view=True, init_sync=False)
    return _with_torch_optimizer(job, model, model.no_sync)


def _with_torch_optimizer(
    job: Job, model: nn.Module, no_sync: Callable[[], AbstractContextManager[Any]]
) -> Trainer:
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True, **_ADAMW)

    def step() -> Tensor:
        job.backward(model, no_sync)
        norm = nn.utils.clip_grad_norm_(weights, MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return Trainer(model, step)


def deepspeed_zero1(job: Job) -> Trainer:
    os.environ.setdefault("DS_ACCELERATOR", job.device.type)
    os.environ.setdefault("LOCAL_RANK", str(job.device.index or 0))
    import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler, and bypasses gloo
    model = job.model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": job.microbatches,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": 1},
        "steps_per_print": 2**62,
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **_ADAMW)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> Any:
        for _ in range(job.microbatches):
            engine.backward(engine(job.signal()))
            engine.step()
        return engine.get_global_grad_norm()

    return Trainer(model, step)
