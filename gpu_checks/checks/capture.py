"""Forward, backward and the step in one CUDA graph. On a CPU, each "replay" is an eager step."""

import math
from collections.abc import Callable
from functools import partial

import torch

from gpu_checks import cuda
from gpu_checks.model import Batch, batch_of
from gpu_checks.set_ups import COMPACT, NO_BUFFERS, STATIC, SetUp
from gpu_checks.training import Training
from gpu_checks.trial import Check, Trial
from gradkit.core import StateError

WARM_UP, STEPS, SKIPPED = 2, 6, 3


def replays(set_up: SetUp, trial: Trial) -> None:
    """Each replay gets new rows, and one of them a NaN on the last rank."""

    def rows_of(step: int) -> Batch:
        rows = graphed.rows(step)
        if step == SKIPPED and trial.rank == trial.ranks - 1:
            rows.targets[0].fill_(math.nan)
        return rows

    graphed = _warm(trial, set_up)
    static = graphed.rows(0)
    replay = cuda.captured(trial.device, partial(graphed.step, static))
    for step in range(WARM_UP, STEPS):
        for fixed, new in zip(static, rows_of(step), strict=True):
            fixed.copy_(new)
        replay()
        report = graphed.optimizer.report
        trial.near(f"whether step {step} is skipped", report["skipped"], step == SKIPPED, 0)
        if step != SKIPPED:
            exact = graphed.oracle.step(batch_of(step))
            trial.near(f"step {step}'s norm", report["grad_norm"], exact, graphed.norm_error)
    graphed.compare_weights()
    del replay
    graphed.close()

    eager = _warm(trial, set_up)
    for step in range(WARM_UP, STEPS):
        eager.step(rows_of(step))
    for (name, weight), twin in zip(graphed.parameters().items(), eager.model.parameters(), strict=True):
        trial.near(f"{name}, beside eager steps", weight, twin.cpu(), 0)
    eager.close()


def refuses_overlap_gather(trial: Trial) -> None:
    training = _warm(trial, SetUp("ZeRO-1", options={"overlap_gather": True}))
    _expect_refusal(trial, partial(cuda.captured, trial.device, partial(training.step, training.rows(0))))


def refuses_backward_alone(trial: Trial) -> None:
    training = _warm(trial, SetUp("ZeRO-1"))
    rows = training.rows(0)

    def attempt() -> None:
        cuda.captured(trial.device, partial(training.backward, rows))
        training.optimizer.step()

    _expect_refusal(trial, attempt)


def refuses_step_alone(trial: Trial) -> None:
    training = _warm(trial, SetUp("ZeRO-1"))
    training.backward(training.rows(0))
    _expect_refusal(trial, partial(cuda.captured, trial.device, training.optimizer.step))


def _warm(trial: Trial, set_up: SetUp) -> Training:
    training = Training(trial, set_up)
    with cuda.side_stream(trial.device):
        training.train(range(WARM_UP))
    return training


def _expect_refusal(trial: Trial, attempt: Callable[[], object]) -> None:
    try:
        attempt()
    except RuntimeError as error:
        # Ending a capture that was cut short can raise too, on top of the refusal.
        refusals = [each for each in (error, error.__context__) if isinstance(each, StateError)]
        if not refusals:
            raise
        trial.holds(f"the refusal names the graph: {refusals[0]}", "CUDA graph" in str(refusals[0]))
    else:
        trial.holds("the capture is refused", False)


def checks(ranks: int) -> list[Check]:
    set_ups = [SetUp("all-reduce"), SetUp("ZeRO-1", "bf16", torch.bfloat16), SetUp("ZeRO-2", options=COMPACT)]
    refusals = {"only the backward": refuses_backward_alone, "only the step": refuses_step_alone}
    if ranks == 1:
        set_ups.append(SetUp(NO_BUFFERS))
    else:
        set_ups += [
            SetUp("ZeRO-1"),
            SetUp("ZeRO-2"),
            SetUp("ZeRO-1", "int8"),
            SetUp("ZeRO-1", options=STATIC),
        ]
        refusals["overlap_gather"] = refuses_overlap_gather
    return [
        *(Check(str(set_up), partial(replays, set_up)) for set_up in set_ups),
        *(
            Check(f"{name} is refused", run, needs_gpu=True, spoils_ranks=True)
            for name, run in refusals.items()
        ),
    ]
