"""Offloaded state has the bits of resident state, and its copies overlap each other and the updates."""

from functools import partial
from typing import Any

import torch
from torch import nn

from gpu_checks import cuda
from gpu_checks.oracle import ADAMW, MAX_NORM
from gpu_checks.set_ups import FSDP, NO_BUFFERS, SetUp, Spread
from gpu_checks.training import WARM_FROM
from gpu_checks.trial import Check, Trial
from gradkit.core.internal import local_tensor
from gradkit.step import ClipNorm, ComposedOptimizer, Muon, SkipNonFinite, WeightEMA
from gradkit.step.internal import Stage
from gradkit.tools.bench.harness.timing import measure_apart
from gradkit.tools.bench.harness.workload import OURS, Run, Workload

FORMATS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "int8": {"master_dtype": torch.int8, "moment_dtype": torch.int8},
}
# Many slots' worth of state in either format: an embedding that is cut, and layers that are not.
TIMED_SHAPES = [(2**15, 4096), *[(1024, 4096)] * 32]
TOY_SHAPES = [(2**9, 128), *[(32, 128)] * 4]


def _trained(
    set_up: SetUp, formats: str, with_muon: bool, offloads: bool, trial: Trial
) -> list[torch.Tensor]:
    spread = Spread(trial, set_up)
    matrices = [p for p in spread.model.parameters() if with_muon and p.dim() > 1]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in spread.model.parameters() if not (with_muon and p.dim() > 1)]}
    ]
    if matrices:
        groups.append({"params": matrices, "optimizer_class": Muon, "eps": 1e-7})
    stages: list[Stage] = [SkipNonFinite(), ClipNorm(MAX_NORM), WeightEMA(0.5)]
    optimizer = ComposedOptimizer(groups, stages=stages, offload_state=offloads, **ADAMW, **FORMATS[formats])
    for step, rows in enumerate([spread.rows(step) for step in range(WARM_FROM + 2)]):
        with cuda.no_host_waits(trial, when=offloads and step >= WARM_FROM):
            spread.backward(rows)
            cuda.lag(trial.device)
            optimizer.step()
    # The state is read first, while its copies are still behind the lag.
    state = [own[name] for own in optimizer.state.values() for name in sorted(own)]
    found = [
        local_tensor(each).detach().to("cpu", copy=True) for each in (*state, *spread.model.parameters())
    ]
    if offloads and trial.device.type == "cuda":
        trial.holds(
            "the state is pinned", all(local_tensor(each).is_pinned() for each in state if each.dim())
        )
    spread.close()
    return found


def has_resident_bits(set_up: SetUp, formats: str, with_muon: bool, trial: Trial) -> None:
    resident, offloaded = (
        _trained(set_up, formats, with_muon, offloads, trial) for offloads in (False, True)
    )
    is_same = len(resident) == len(offloaded) and all(map(torch.equal, resident, offloaded))
    trial.holds("weights and state have the bits of a resident run", is_same)


def overlap(formats: str, trial: Trial) -> None:
    """With no overlap, the step takes as long as the other three together, and at best as the longest."""
    device, generator = trial.device, torch.Generator(trial.device).manual_seed(0)
    shapes = TOY_SHAPES if trial.short else TIMED_SHAPES
    grads = [torch.randn(shape, generator=generator, device=device).bfloat16() for shape in shapes]
    models = {offloads: [nn.Parameter(grad.flip(0)) for grad in grads] for offloads in (True, False)}
    optimizers = {
        offloads: ComposedOptimizer(weights, offload_state=offloads, **ADAMW, **FORMATS[formats])
        for offloads, weights in models.items()
    }

    def give(offloads: bool) -> None:
        for weight, grad in zip(models[offloads], grads, strict=True):
            weight.grad = grad

    def error_of(_: str) -> float:
        for offloads, optimizer in optimizers.items():
            give(offloads)
            optimizer.step()
        return float(not all(map(torch.equal, *models.values())))

    error_of(OURS)
    nbytes = sum(each.nbytes for own in optimizers[False].state.values() for each in own.values())
    on_host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    on_device = torch.empty_like(on_host, device=device)
    ours, resident = f"{OURS}, offloaded", "resident"
    contenders: dict[str, Run] = {
        ours: optimizers[True].step,
        resident: optimizers[False].step,
        "its bytes up, in one copy": partial(on_device.copy_, on_host, non_blocking=True),
        "its bytes down, in one copy": partial(on_host.copy_, on_device, non_blocking=True),
    }
    prepare: dict[str, Run] = {ours: partial(give, True), resident: partial(give, False)}
    name = f"a step on {nbytes / 2**20:,.1f} MiB of {formats} state"
    workload = Workload(name, contenders, error_of, tolerance=0, peer_tolerance=0, prepare=prepare)
    trial.timings += measure_apart(workload, device, repeats=2 if trial.short else 7)
    trial.at_most(f"{name} gives the weights of resident state", error_of(OURS), 0)


def checks(ranks: int) -> list[Check]:
    paths = [NO_BUFFERS] if ranks == 1 else ["ZeRO-2", FSDP]
    return [
        Check(
            f"{path}, {'Muon' if with_muon else 'AdamW'}, {formats} state",
            partial(has_resident_bits, SetUp(path, dtype=torch.bfloat16, large=True), formats, with_muon),
        )
        for path in paths
        for formats, with_muon in (("int8", False), ("fp32", True))
    ]
