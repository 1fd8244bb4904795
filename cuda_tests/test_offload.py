"""Under FSDP2's CPUOffloadPolicy, the step is on the CPU, and what a script tells it is on the GPU."""

import math

import pytest
import torch

from gpu_checks.model import batch_of
from gpu_checks.oracle import ADAMW, MAX_NORM
from gpu_checks.set_ups import FSDP_OFFLOAD, SetUp, Spread
from gpu_checks.training import Training
from gradkit.clip import ZClip
from gradkit.step import (
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    LossScale,
    ReportNorms,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    WeightEMA,
    compose,
)

from .training import trial_on_gpu

pytestmark = pytest.mark.gpu


def runs_every_stage():
    def sums_on_the_gpu(grads):
        grads.report("ranks", grads.sum(torch.ones((), device="cuda"), over="dp"))
        grads.scale(torch.ones((), device="cuda"))
        grads.skip_if(torch.zeros((), dtype=torch.bool, device="cuda"))

    def stages(model):
        judges = [SkipNonFinite(), SkipSpikes(), ReportNorms({"all": model}), sums_on_the_gpu]
        idle_clips = [ClipAdaptive(ZClip()), ClipValue(1e9), ClipUnitwise(1e9)]
        return [scale, tokens, *judges, *idle_clips, ClipNorm(MAX_NORM), WeightEMA(0.5)]

    def loss_of(microbatch):
        tokens.add(microbatch.counted.sum())
        return scale.scale(microbatch.summed_loss(training.model))

    with trial_on_gpu() as trial:
        scale, tokens = LossScale(1024.0), TokenMean(over="dp", averaged=True)
        training = Training(trial, SetUp(FSDP_OFFLOAD), stages)
        for step in range(3):
            rows, whole = training.rows(step, padded=True), batch_of(step, padded=True)
            if step == 1 and trial.rank:
                rows.targets[0].fill_(math.inf)
            training.backward(rows, loss_of)
            training.optimizer.step()
            report = training.optimizer.report
            trial.near("the skip", report["skipped"], step == 1, 0)
            trial.near("the tokens", report["tokens"], whole.counted.sum(), 0)
            trial.near("a stage's sum", report["ranks"], trial.ranks, 0)
            if step != 1:
                trial.near("the norm", report["grad_norm"], training.oracle.step(whole), 2e-6)
        training.compare_weights()


def test_every_stage(nccl_ranks):
    nccl_ranks(2, runs_every_stage, timeout=300)


def runs_torchs_optimizer():
    with trial_on_gpu() as trial:
        spread = Spread(trial, SetUp(FSDP_OFFLOAD))
        spread.oracle._optimizer = torch.optim.Adam(spread.oracle.masters.values(), **ADAMW)
        adam = torch.optim.Adam(spread.model.parameters(), **ADAMW)
        optimizer = compose(spread.model, adam, stages=[SkipNonFinite(), ClipNorm(MAX_NORM)])
        for step in range(2):
            spread.backward(spread.rows(step))
            optimizer.step()
            spread.oracle.step(batch_of(step))
        spread.compare_weights()


def test_compose_with_torchs_optimizer(nccl_ranks):
    nccl_ranks(2, runs_torchs_optimizer, timeout=300)
