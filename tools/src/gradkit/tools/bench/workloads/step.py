"""The whole step, from the first gradient to the updated weights on every rank."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.step import CheckReplicas, NoiseScale, SkipNonFinite, SkipSpikes
from gradkit.step.internal import Stage
from gradkit.tools.bench.harness.peak_memory import PeakMemory
from gradkit.tools.bench.harness.workload import ACTIVITY, OURS, Numerics, Workload, worst
from gradkit.tools.bench.peers import step as contenders
from gradkit.tools.bench.peers.deepspeed_zero1 import deepspeed_zero1, has_shared_memory
from gradkit.tools.bench.peers.handover_model import PERIOD, WEIGHT, period_of, tiled
from gradkit.tools.bench.peers.step import StepJob
from gradkit.tools.bench.peers.trainer import CHECKED_STEPS, Contender, Trainer, chosen, whole
from gradkit.tools.bench.tuned_zero1 import tuned_zero1
from gradkit.tools.shapes import layers_of

_MIXED = "bf16 weights, fp32 sums and state"
_NARROW, _FULL = Numerics("bf16", _MIXED), Numerics("fp32", _MIXED)

GRADKIT: Contender[StepJob] = Contender(f"{OURS}, ZeRO-1", contenders.gradkit, _NARROW)
PEERS: dict[str, Contender[StepJob]] = {
    "default-wire": Contender(f"{OURS}, ZeRO-1, default wire", partial(contenders.gradkit, wire=None), _FULL),
    "zero2": Contender(f"{OURS}, ZeRO-2", partial(contenders.gradkit, zero_stage=2), _NARROW),
    "compact": Contender(
        f"{OURS}, ZeRO-1, compact sums",
        partial(contenders.gradkit, compact_sums=True),
        Numerics("bf16", "bf16 weights, compact sums, fp32 state"),
    ),
    "lean": Contender(
        f"{OURS}, ZeRO-1, int8 state",
        partial(contenders.gradkit, master_dtype=torch.int8, moment_dtype=torch.int8),
        Numerics("bf16", "bf16 weights, fp32 sums, int8 state"),
    ),
    "tuned": Contender("tuned ZeRO-1 in torch", tuned_zero1, _NARROW),
    "flat": Contender("flat fp32 buffers in torch", contenders.flat_buffers, _FULL),
    "fsdp2": Contender("FSDP2", contenders.fsdp2, _FULL),
    "fsdp2-bf16": Contender(
        "FSDP2, bf16 reduction",
        partial(contenders.fsdp2, reduce_dtype=torch.bfloat16),
        Numerics("bf16", "bf16 weights and sums, fp32 state"),
    ),
    "deepspeed": Contender("DeepSpeed ZeRO-1", deepspeed_zero1, _NARROW),
    "deepspeed-shm": Contender(
        "DeepSpeed ZeRO-1, shared memory", partial(deepspeed_zero1, shared_memory=True), _NARROW
    ),
    "ddp": Contender("DDP wholly in bf16", contenders.ddp_bf16, Numerics("bf16", "all bf16")),
}
_WATCHERS: dict[str, list[Callable[[], Stage]]] = {
    "nothing more, to show the noise": [],
    "SkipNonFinite": [SkipNonFinite],
    "SkipSpikes": [SkipSpikes],
    "NoiseScale": [partial(NoiseScale, 1)],
    "CheckReplicas in every step": [partial(CheckReplicas, 1)],
}
_ONLY_ON_A_CPU = ("tuned", "deepspeed-shm")


def installed_peers(device: torch.device) -> list[str]:
    return [
        peer
        for peer in PEERS
        if (device.type == "cpu" or peer not in _ONLY_ON_A_CPU)
        and (not peer.startswith("deepspeed") or importlib.util.find_spec("deepspeed"))
    ]


def whole_step(model: str, microbatches: int, peers: Sequence[str], device: torch.device) -> Workload:
    others = chosen({peer: PEERS[peer] for peer in installed_peers(device)}, peers)
    if "deepspeed-shm" in peers and not has_shared_memory():
        others.remove(PEERS["deepspeed-shm"])
    return _beside_gradkit(others, model, microbatches, device)


def with_diagnostic_stages(model: str, device: torch.device) -> Workload:
    others = [
        Contender(f"{OURS}, with {name}", partial(contenders.gradkit, before_clip=stages), _NARROW)
        for name, stages in _WATCHERS.items()
    ]
    return _beside_gradkit(others, model, 1, device)


def _beside_gradkit(
    others: Sequence[Contender[StepJob]], model: str, microbatches: int, device: torch.device
) -> Workload:
    job = StepJob(layers_of(model), microbatches, device)
    numel, exact = job.hyperparameters.numel, _exact_steps(job)
    label = f"{model}: {numel / 1e6:.1f}M parameters, {microbatches} microbatch{'es' * (microbatches > 1)}"
    errors: dict[str, float] = {}
    # Rounding a weight to bf16 costs up to 0.8% of the change. torch's fp32 norms drift on long tensors.
    workload = Workload(label, {}, errors.__getitem__, tolerance=0.015, peer_tolerance=0.05)
    workload.lossy[PEERS["lean"].name] = workload.peer_tolerance
    for contender in [GRADKIT, *others]:
        ACTIVITY.info("setting up %s", contender.name)
        # Libraries and compiled code are not its memory.
        contender.build(replace(job, layers=layers_of("tiny"))).step()
        memory = PeakMemory(device)
        trainer = contender.build(job)
        errors[contender.name] = _error_of_steps(trainer, exact)
        workload.contenders[contender.name] = trainer.step
        workload.numerics[contender.name] = contender.numerics
        if (peak := memory.peak_of_warm(trainer.step)) is not None:
            workload.bytes_per_parameter[contender.name] = peak / numel
    return workload


class _ExactStep(NamedTuple):
    norm: float
    weights: Tensor  # afterwards: one period for each tensor


def _exact_steps(job: StepJob) -> list[_ExactStep]:
    """The first steps in fp64. Gradients repeat along each tensor, so one period is the whole answer."""
    lengths = torch.tensor([math.prod(shape) for layer in job.layers for shape in layer])[:, None]
    occurrences = lengths // PERIOD + (torch.arange(PERIOD) < lengths % PERIOD)
    weights = torch.full((len(lengths), PERIOD), WEIGHT, dtype=torch.float64)
    optimizer, steps = torch.optim.AdamW([weights], **job.hyperparameters.adamw), []
    for step in range(CHECKED_STEPS):
        grad = torch.stack([_mean_gradient(job, step, tensor) for tensor in range(len(lengths))])
        norm = (grad.square() * occurrences).sum().sqrt()
        weights.grad = grad / job.hyperparameters.clip_divisor(norm)
        optimizer.step()
        steps.append(_ExactStep(float(norm), weights.clone()))
    return steps


def _mean_gradient(job: StepJob, step: int, tensor: int) -> Tensor:
    ranks, total = dist.get_world_size(), torch.zeros(PERIOD, dtype=torch.float64)
    for rank in range(ranks):
        for backward in range(step * job.microbatches, (step + 1) * job.microbatches):
            total += period_of(rank, backward, tensor, total.device)
    return total / ranks


def _error_of_steps(trainer: Trainer, exact: Sequence[_ExactStep]) -> float:
    """The worst of any step's norm, and of any weight as a share of the largest change so far."""
    errors = []
    for norm, periods in exact:
        errors.append(abs(float(whole(trainer.step())) / norm - 1))
        change = float((periods - WEIGHT).abs().max())
        for weight, period in zip(map(whole, trainer.model.parameters()), periods, strict=True):
            expected = tiled(period.to(weight.device, torch.float32), weight.shape)
            errors.append(float(expected.sub_(weight).abs_().max()) / change)
    return worst(*errors)
