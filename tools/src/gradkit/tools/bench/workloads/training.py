"""Whole training steps, forward and backward included, each checked against one fp64 process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.tools.bench.harness.workload import ACTIVITY, OURS, Numerics, Workload, worst
from gradkit.tools.bench.peers import training as contenders
from gradkit.tools.bench.peers.trainer import CHECKED_STEPS, Contender, Trainer, chosen, whole
from gradkit.tools.bench.peers.training import TrainingJob
from gradkit.tools.bench.workloads.one_line import Options, Script, with_and_without

# A ReLU whose input rounds to the other side of 0 in fp32 moves a tensor's gradient by some thousandths,
# and in bf16 by some hundredths.
TOLERANCES = {torch.float32: 0.02, torch.bfloat16: 0.15}

_FP32 = Numerics("fp32", "all fp32")
_ZERO1 = partial(contenders.gradkit, shard="dp")
_TUNED_DDP = partial(contenders.ddp, clip_in_adamw=True)

GRADKIT: Contender[TrainingJob] = Contender(f"{OURS}, ZeRO-1", _ZERO1, _FP32)
PEERS: dict[str, Contender[TrainingJob]] = {
    "static": Contender(f"{OURS}, ZeRO-1, static_graph", partial(_ZERO1, static_graph=True), _FP32),
    "replicate": Contender(f"{OURS}, replicated", contenders.gradkit, _FP32),
    "ddp": Contender("DDP, clip, fused AdamW", contenders.ddp, _FP32),
    "ddp-tuned": Contender("DDP, clip inside AdamW", _TUNED_DDP, _FP32),
    "ddp-layers": Contender(
        "DDP, clip inside AdamW, a bucket a layer", partial(_TUNED_DDP, bucket_a_layer=True), _FP32
    ),
    "fsdp2": Contender("FSDP2", contenders.fsdp2, _FP32),
}


class _Exact(NamedTuple):
    norms: list[float]
    before: list[Tensor]
    after: list[Tensor]


def training_step(job: TrainingJob, peers: Sequence[str]) -> Workload:
    everyone, exact = [GRADKIT, *chosen(PEERS, peers)], _on_one_process(job, dist.get_world_size())
    millions = job.hyperparameters.numel / 1e6
    label = f"width {job.width}: {millions:.1f}M parameters, {job.batch} x {job.context} tokens a rank"
    errors: dict[str, float] = {}
    workload = Workload(label, {}, errors.__getitem__, TOLERANCES[job.dtype], TOLERANCES[job.dtype])
    for contender in everyone:
        ACTIVITY.info("setting up %s", contender.name)
        trainer = contender.build(job)
        errors[contender.name] = _error_of_steps(trainer, exact)
        workload.contenders[contender.name] = trainer.step
        workload.numerics[contender.name] = contender.numerics
    return workload


def added_line(label: str, job: TrainingJob, options: Options | None) -> Workload:
    return with_and_without(
        label,
        options,
        Script(
            partial(contenders.script, job),
            partial(contenders.script, replace(job, layers=1)),
            lambda ranks: partial(_error_of_steps, exact=_on_one_process(job, ranks)),
            TOLERANCES[job.dtype],
            job.hyperparameters.numel,
            job.device,
        ),
    )


def _on_one_process(job: TrainingJob, ranks: int) -> _Exact:
    """Plain torch in fp64, on the rows of that many ranks at once."""
    model = job.model().double()
    weights = list(model.parameters())
    before, norms = [weight.detach().clone() for weight in weights], []
    optimizer = torch.optim.AdamW(weights, **job.hyperparameters.adamw)
    batches = torch.cat([job.batches(rank)[:CHECKED_STEPS] for rank in range(ranks)], dim=3)
    for batch in batches.double():
        contenders.backward(model, batch)
        norms.append(float(nn.utils.clip_grad_norm_(weights, job.hyperparameters.max_norm)))
        optimizer.step()
        optimizer.zero_grad()
    return _Exact(norms, before, [weight.detach() for weight in weights])


def _error_of_steps(trainer: Trainer, exact: _Exact) -> float:
    """The worst of any step's norm, and of any tensor as a share of how far it should have moved.

    Each step may also round the weights to their dtype. Biases start at 0, so that hides nothing of theirs.
    """
    errors = [abs(float(whole(trainer.step())) / norm - 1) for norm in exact.norms]
    for weight, before, after in zip(trainer.model.parameters(), exact.before, exact.after, strict=True):
        rounding = CHECKED_STEPS * torch.dist(after.to(weight.dtype).double(), after)
        excess = torch.dist(whole(weight).double(), after) - rounding
        errors.append(float(excess / torch.dist(before, after)))
    return worst(*errors)
