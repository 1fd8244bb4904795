"""Saving on one layout, and going on from there on another."""

from functools import partial

import torch

from gpu_checks.model import batch_of
from gpu_checks.set_ups import FSDP, FSDP_OFFLOAD, SetUp
from gpu_checks.training import Training
from gpu_checks.trial import Check, Trial
from gradkit.step import async_save_checkpoint, load_checkpoint, save_checkpoint

SAVED_AFTER = 2


def resumes(saved_on: SetUp, loaded_on: SetUp, trial: Trial, *, in_background: bool) -> None:
    first = Training(trial, saved_on)
    first.train(range(SAVED_AFTER - 1))
    first.oracle.step(batch_of(SAVED_AFTER - 1))
    last, next_ = first.rows(SAVED_AFTER - 1), first.rows(SAVED_AFTER)
    first.step(last)  # a GPU is still at it when the save begins
    if in_background:
        saving = async_save_checkpoint(trial.folder, first.model, first.optimizer, extra=SAVED_AFTER)
        first.step(next_)  # must not reach the checkpoint
        saving.result()
    else:
        save_checkpoint(trial.folder, first.model, first.optimizer, extra=SAVED_AFTER)
    first.close()

    second = Training(trial, loaded_on, seed=1)
    second.oracle = first.oracle
    trial.holds(
        "extra comes back", load_checkpoint(trial.folder, second.model, second.optimizer) == SAVED_AFTER
    )
    second.compare_weights()
    second.train([SAVED_AFTER])  # it goes wrong without the moments and the count of steps
    second.compare_weights()
    second.close()


def checks(ranks: int) -> list[Check]:
    zero1, bf16 = SetUp("ZeRO-1"), torch.bfloat16
    moves = [
        (SetUp("ZeRO-1", options={"overlap_gather": True}), SetUp("all-reduce")),
        (SetUp("ZeRO-2", dtype=bf16), SetUp("ZeRO-1", dtype=bf16, options={"split": "tensors"})),
        (zero1, SetUp(FSDP)),
        (SetUp(FSDP_OFFLOAD), zero1),
    ]
    if ranks == 4:
        moves = [(SetUp("HSDP-1"), zero1), (SetUp(FSDP), SetUp("HSDP-2"))]
    return [
        Check(f"{name} on {old}; load on {new}", partial(resumes, old, new, in_background=in_background))
        for old, new in moves
        for name, in_background in [("save_checkpoint", False), ("async_save_checkpoint", True)]
    ]
