"""The composed step on every path, and each of its stages."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from gpu_checks import cuda
from gpu_checks.model import Batch, batch_of
from gpu_checks.oracle import MAX_NORM, Clip, norm_of
from gpu_checks.set_ups import COMPACT, NO_BUFFERS, STATIC, SetUp, paths_for
from gpu_checks.training import WARM_FROM, Training, trains
from gpu_checks.trial import Check, Trial
from gradkit.clip import AutoClip
from gradkit.core import ReplicaMismatchError
from gradkit.step import (
    CheckReplicas,
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    LossScale,
    NoiseScale,
    ReportNorms,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    compose,
)
from gradkit.step.internal import Stage

LIMIT = 0.05  # of a value, or of a unit's norm over its weights'
SCALE = 1024.0


def by_value() -> tuple[Stage, Clip]:
    return ClipValue(LIMIT), lambda weights: nn.utils.clip_grad_value_(weights, LIMIT)


def by_unit() -> tuple[Stage, Clip]:
    def clip(weights: list[Tensor]) -> None:
        for weight in weights:
            assert weight.grad is not None
            most = LIMIT * weight.norm(dim=-1, keepdim=True)
            weight.grad *= (most / weight.grad.norm(dim=-1, keepdim=True)).clamp(max=1)

    return ClipUnitwise(LIMIT), clip


def by_history() -> tuple[Stage, Clip]:
    norms: list[Tensor] = []

    def clip(weights: list[Tensor]) -> None:
        norms.append(nn.utils.get_total_norm([torch.as_tensor(weight.grad) for weight in weights]))
        nn.utils.clip_grad_norm_(weights, float(torch.stack(norms).quantile(0.1)))

    return ClipAdaptive(AutoClip(10)), clip


def clips(rule: Callable[[], tuple[Stage, Clip]], trial: Trial) -> None:
    stage, clip = rule()
    training = Training(trial, SetUp("ZeRO-1"), lambda _: [stage], clip=clip)
    training.train(range(WARM_FROM + 1))
    training.compare_weights()
    training.close()


def scales_counts_and_skips(set_up: SetUp, trial: Trial) -> None:
    """Ranks have different numbers of tokens, and in one step only the last rank overflows."""
    scale, tokens, overflows = LossScale(SCALE), TokenMean(), 1
    training = Training(trial, set_up, lambda _: [scale, tokens, SkipNonFinite(), ClipNorm(MAX_NORM)])

    def loss_of(microbatch: Batch) -> Tensor:
        tokens.add(microbatch.counted.sum())
        return scale.scale(microbatch.summed_loss(training.model))

    for step in range(4):
        rows, whole = training.rows(step, padded=True), batch_of(step, padded=True)
        if step == overflows and trial.rank == trial.ranks - 1:
            rows.targets[0].fill_(math.inf)
        with cuda.no_host_waits(trial, when=step >= WARM_FROM):
            training.backward(rows, loss_of)
            training.optimizer.step()
        report = training.optimizer.report
        trial.near(f"whether step {step} is skipped", report["skipped"], step == overflows, 0)
        trial.near(f"step {step}'s tokens", report["tokens"], whole.counted.sum(), 0)
        trial.near(f"step {step}'s loss scale", report["loss_scale"], SCALE / (1 + (step > overflows)), 0)
        if step != overflows:
            trial.near(
                f"step {step}'s norm", report["grad_norm"], training.oracle.step(whole), training.norm_error
            )
    training.compare_weights()
    training.close()


def reports_norms(trial: Trial) -> None:
    def stages(model: nn.Module) -> list[Stage]:
        return [ReportNorms({"first": model.get_submodule("0")}), ClipNorm(MAX_NORM)]

    def norm_of_first(tensors: dict[str, Tensor]) -> float:
        return norm_of({name: tensor for name, tensor in tensors.items() if name.startswith("0.")})

    training = Training(trial, SetUp("ZeRO-1"), stages)
    oracle = training.oracle
    gradients = oracle.gradients(batch_of(0))
    training.train([0])
    updates = {name: master - oracle.start[name] for name, master in oracle.masters.items()}
    for kind, exact in {"grad": gradients, "weight": oracle.masters, "update": updates}.items():
        found = training.optimizer.report[f"{kind}_norm/first"]
        trial.near(f"the {kind} norm", found, norm_of_first(exact), training.norm_error)
    training.close()


def watches_a_run(trial: Trial) -> None:
    """After `compose`, where rank r's gradient is r + 1 everywhere, and once a thousand times that."""
    model, ranks, spike = nn.Linear(4096, 1, bias=False, device=trial.device), trial.ranks, 4
    stages: list[Stage] = [SkipNonFinite(), SkipSpikes(warmup=2), NoiseScale(1), CheckReplicas(spike + 2)]
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=stages)
    mean, variance = (ranks + 1) / 2, ranks * (ranks + 1) / 12
    for step in range(spike + 2):
        with cuda.no_host_waits(trial, when=step >= WARM_FROM):
            (model.weight.sum() * (trial.rank + 1) * (1000 if step == spike else 1)).backward()
            optimizer.step()
        trial.near(f"whether step {step} is skipped", optimizer.report["skipped"], step == spike, 0)
    trial.near(
        "the noise scale", optimizer.report["noise_scale"], variance / (mean**2 - variance / ranks), 1e-5
    )
    model.weight.data.view(torch.int32)[0, 7] ^= int(trial.rank == ranks - 1)
    try:
        optimizer.step()
        is_caught = False
    except ReplicaMismatchError:
        is_caught = True
    trial.near("whether a flipped bit is caught", torch.tensor(is_caught), True, 0)
    assert optimizer.buffers is not None
    optimizer.buffers.close()


def checks(ranks: int) -> list[Check]:
    bf16, paths = torch.bfloat16, paths_for(ranks) if ranks > 1 else [NO_BUFFERS, "all-reduce"]
    set_ups = [SetUp(path) for path in paths]
    set_ups += [SetUp(path, "full" if path == NO_BUFFERS else "bf16", bf16) for path in paths]
    set_ups.append(SetUp("all-reduce", options=COMPACT))
    if ranks > 1:
        set_ups += [
            SetUp("ZeRO-1", "int8"),
            *(SetUp(path, options=STATIC) for path in paths),
            SetUp("ZeRO-1", options={"split": "tensors"}),
            SetUp("ZeRO-1", options={"overlap_gather": True}),
            SetUp("ZeRO-2", "bf16", bf16, options={"overlap_gather": True, "split": "tensors"}),
            SetUp("ZeRO-1", large=True, options={"overlap_gather": True}),
        ]
    if ranks == 4:
        set_ups.append(SetUp("ZeRO-1", "bf16", options={"algorithm": "two_level", "hosts": 2}))
    skipping = [SetUp("ZeRO-1"), SetUp("all-reduce", "int8"), SetUp("ZeRO-2", options=STATIC)]
    found = [
        *(Check(str(set_up), partial(trains, set_up)) for set_up in set_ups),
        *(
            Check(f"LossScale, TokenMean and SkipNonFinite: {each}", partial(scales_counts_and_skips, each))
            for each in skipping
        ),
        Check("ClipValue", partial(clips, by_value)),
        Check("ClipUnitwise", partial(clips, by_unit)),
        Check("ClipAdaptive", partial(clips, by_history)),
        Check("ReportNorms", reports_norms),
    ]
    if ranks > 1:
        found.append(Check("compose, with SkipSpikes, NoiseScale and CheckReplicas", watches_a_run))
    return found
