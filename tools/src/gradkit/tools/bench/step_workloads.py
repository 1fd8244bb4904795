"""The whole step, from the first gradient to the updated weights on every rank."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.tools.bench import step_contenders as contenders
from gradkit.tools.bench.handover_model import WEIGHT, factor_of, gradient
from gradkit.tools.bench.peak_memory import PeakMemory
from gradkit.tools.bench.step_contenders import EPS, LR, MAX_NORM, Job, Trainer
from gradkit.tools.bench.workload import OURS, Workload
from gradkit.tools.errors import CommandError
from gradkit.tools.shapes import layers_of

PEERS: dict[str, tuple[str, Callable[[Job], Trainer]]] = {
    "zero2": (f"{OURS}, ZeRO-2", functools.partial(contenders.gradkit, zero_stage=2)),
    "flat": ("flat fp32 buffers in torch", contenders.flat_buffers),
    "fsdp2": ("FSDP2", contenders.fsdp2),
    "deepspeed": ("DeepSpeed ZeRO-1", contenders.deepspeed_zero1),
    "ddp": ("DDP wholly in bf16", contenders.ddp_bf16),
}


def installed_peers() -> list[str]:
    return [peer for peer in PEERS if peer != "deepspeed" or importlib.util.find_spec("deepspeed")]


def whole_step(model: str, microbatches: int, peers: Sequence[str], device: torch.device) -> Workload:
    if unknown := [peer for peer in peers if peer not in installed_peers()]:
        raise CommandError(
            f"{unknown[0]!r} is unknown or not installed. Choose from {', '.join(installed_peers())}."
        )
    job = Job(layers_of(model), microbatches, device)
    numel = sum(math.prod(shape) for layer in job.layers for shape in layer)
    label = f"{model}: {numel / 1e6:.1f}M parameters, {microbatches} microbatch{'es' * (microbatches > 1)}"
    errors: dict[str, float] = {}
    workload = Workload(label, {}, errors.__getitem__, tolerance=0.02, peer_tolerance=0.05)
    for name, build in [(f"{OURS}, ZeRO-1", contenders.gradkit), *(PEERS[peer] for peer in peers)]:
        build(replace(job, layers=layers_of("tiny"))).step()  # libraries and compiled code are not its memory
        memory = PeakMemory(device)
        trainer = build(job)
        errors[name] = _error_of_first_step(job, trainer)
        trainer.step()
        memory.restart_peak()
        trainer.step()
        workload.contenders[name] = trainer.step
        if (peak := memory.peak_bytes()) is not None:
            workload.bytes_per_parameter[name] = peak / numel
    return workload


@torch.no_grad()
def _error_of_first_step(job: Job, trainer: Trainer) -> float:
    """The norm is known, and Adam's first step moves a weight by `lr * g / (|g| + eps)` for clipped g."""
    with torch.enable_grad():
        norm = float(_whole(trainer.step()))
    weights, ranks, errors = list(trainer.model.parameters()), dist.get_world_size(), []
    unit_norm = math.sqrt(
        sum(float(gradient(w.shape, 1, job.device).double().square_().sum()) for w in weights)
    )
    exact = unit_norm * job.microbatches * sum(map(factor_of, range(ranks))) / ranks
    for weight in weights:
        clipped = gradient(weight.shape, 1, job.device).float() * (min(exact, MAX_NORM) / unit_norm)
        errors.append(
            (_whole(weight).float() - WEIGHT + LR * clipped / (clipped.abs() + EPS)).abs().max() / LR
        )
    return float(torch.stack([*errors, errors[0].new_tensor(abs(norm / exact - 1))]).max())


def _whole(value: Any) -> Tensor:
    return torch.as_tensor(value.full_tensor() if hasattr(value, "full_tensor") else value)
