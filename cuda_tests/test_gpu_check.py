"""Every check of `make gpu-check`, on 1, 2 and 4 ranks, and faults that it must find."""

import contextlib
import re
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpu_checks.checks import buffers, capture, checkpoints
from gpu_checks.commands import ROOT
from gpu_checks.set_ups import FSDP, SetUp
from gpu_checks.training import trains
from gradkit.core.transport import lanes
from gradkit.step import ClipNorm
from gradkit.step.checkpoint import staging

from .training import trial_on_gpu

pytestmark = pytest.mark.stand_ins


def test_every_check_passes(tmp_path):
    flags = ["--all", "--short", "--worlds=2", "--seconds=6000", "--patience=600", "--out", tmp_path]
    # This file is one of the tests. The others need torch.compile's kernels, or are too large.
    flags += ["--skip", "tests", "time-compiled", "time-ranks"]
    done = subprocess.run([sys.executable, ROOT / "tools/scripts/gpu_check.py", *flags], capture_output=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, done.stderr.decode() + report[:20_000]
    assert "| not run | 0.0 |" not in report


SUBMIT, CLIP = lanes._StreamLane.submit, ClipNorm.__call__


def does_not_wait_for_the_caller(lane, job, tensors=()):
    with lane.streams.use(lane.stream):
        return SUBMIT(lane, job, tensors)


def is_slow(lane, job, tensors=()):
    return SUBMIT(lane, lambda: (torch.cuda._sleep(5 * 10**8), job())[1], tensors)


def reads_on_the_host(stage, grads):
    grads.norm().item()
    CLIP(stage, grads)


def keeps_its_first_factor(stage, grads):
    """As Python would that a replay leaves out."""
    if not torch.cuda.is_current_stream_capturing():
        stage._factor = min(1.0, stage.max_norm / grads.norm().item())
    grads.scale(stage._factor)


def leaves_a_stream_loose(stage, grads):
    CLIP(stage, grads)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ones(1, device="cuda")


def mixes_devices(stage, grads):
    grads.scale((grads.norm().expand(2) * torch.ones(2)).sum())


def differs_between_ranks(stage, grads):
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device="cuda"))
    CLIP(stage, grads)


def snapshot_in_flight(tensors, are_computed, owner):
    torch.cuda._sleep(10**10)
    return [
        copy.copy_(t, non_blocking=True)
        for copy, t in zip(staging._memory_for(tensors, owner), tensors, strict=True)
    ]


ZERO = SetUp("ZeRO-1")
REDUCES, TRAINS, REPLAYS = (partial(check, ZERO) for check in (buffers.reduces, trains, capture.replays))
RESUMES = partial(checkpoints.resumes, ZERO, SetUp(FSDP), in_background=True)
LANE = "gradkit.core.transport.lanes._StreamLane.submit"
JOB = "gradkit.core.transport.lanes._DeviceJob.wait"
STAGE = "gradkit.step.ClipNorm.__call__"
SNAPSHOT = "gradkit.step.checkpoint.contents.snapshot_of"
LONG_LAG = {"gpu_checks.cuda._LAG_SECONDS": 0.5}  # so that even a slow host runs ahead
WRONG = r"Comparison\(what=[^=]*(norm|gradient|movement)"
# The check, what is replaced, and what the failure must say.
FAULTS = {
    "a lane that does not wait": (REDUCES, {LANE: does_not_wait_for_the_caller, **LONG_LAG}, WRONG),
    "a caller that does not wait": (REDUCES, {LANE: is_slow, JOB: lambda job: job._result}, WRONG),
    "a read on the host": (TRAINS, {STAGE: reads_on_the_host}, "the host does not wait"),
    "a value that a graph freezes": (REPLAYS, {STAGE: keeps_its_first_factor}, WRONG),
    "a snapshot that is not waited for": (RESUMES, {SNAPSHOT: snapshot_in_flight}, WRONG),
    "a CPU tensor": (TRAINS, {STAGE: mixes_devices}, "two devices"),
    "a loose stream in a graph": (REPLAYS, {STAGE: leaves_a_stream_loose}, "CaptureUnjoined"),
    "a collective that differs": (TRAINS, {STAGE: differs_between_ranks}, "cudaErrorAssert"),
}
ENDS_THE_RANKS = list(FAULTS)[-2:]


def what_is_wrong(fault, folder):
    check, replacements, _ = FAULTS[fault]
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        try:
            with trial_on_gpu(folder) as trial:
                check(trial)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return ""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(nccl_ranks, tmp_path, fault):
    found = "\n".join(nccl_ranks(2, what_is_wrong, fault, tmp_path, timeout=300))
    if fault in ENDS_THE_RANKS:
        nccl_ranks.discard(2)
    assert re.search(FAULTS[fault][2], found), found
