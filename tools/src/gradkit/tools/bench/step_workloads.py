"""The whole step, from the first gradient to the updated weights on every rank."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from gradkit.step import CheckReplicas, NoiseScale, SkipNonFinite, SkipSpikes
from gradkit.step.internal import Stage
from gradkit.tools.bench import step_contenders as contenders
from gradkit.tools.bench.activity import ACTIVITY
from gradkit.tools.bench.deepspeed_peer import deepspeed_zero1, has_shared_memory
from gradkit.tools.bench.peak_memory import PeakMemory
from gradkit.tools.bench.step_check import error_of_steps, exact_steps
from gradkit.tools.bench.step_contenders import Job
from gradkit.tools.bench.trainer import Contender, chosen
from gradkit.tools.bench.tuned_zero1 import tuned_zero1
from gradkit.tools.bench.workload import OURS, Numerics, Workload
from gradkit.tools.shapes import layers_of

_MIXED = "bf16 weights, fp32 sums and state"
_NARROW, _FULL = Numerics("bf16", _MIXED), Numerics("fp32", _MIXED)

GRADKIT: Contender[Job] = Contender(f"{OURS}, ZeRO-1", contenders.gradkit, _NARROW)
PEERS: dict[str, Contender[Job]] = {
    "default-wire": Contender(f"{OURS}, ZeRO-1, default wire", partial(contenders.gradkit, wire=None), _FULL),
    "zero2": Contender(f"{OURS}, ZeRO-2", partial(contenders.gradkit, zero_stage=2), _NARROW),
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
    others: Sequence[Contender[Job]], model: str, microbatches: int, device: torch.device
) -> Workload:
    job = Job(layers_of(model), microbatches, device)
    numel, exact = job.recipe.numel, exact_steps(job)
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
        errors[contender.name] = error_of_steps(trainer, exact)
        trainer.step()
        memory.restart_peak()
        trainer.step()
        workload.contenders[contender.name] = trainer.step
        workload.numerics[contender.name] = contender.numerics
        if (peak := memory.peak_bytes()) is not None:
            workload.bytes_per_parameter[contender.name] = peak / numel
    return workload
