"""Two pipeline stages with two replicas each, against one fp64 process."""

import pytest
import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from gpu_checks.model import ROWS, batch_of, model_of
from gpu_checks.oracle import ADAMW, MAX_NORM, Oracle
from gradkit.grad_buffers import attach_schedule
from gradkit.step import ClipNorm, SkipNonFinite, compose

from .training import trial_on_gpu

pytestmark = pytest.mark.gpu

WIDTHS, MICROBATCHES = (67, 31, 29, 23, 89), 4


def loss_of(outputs, targets):
    return (outputs - targets).square().sum() / (ROWS / 2 / MICROBATCHES)


def follows_one_process(cases):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp"))
    place, replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
    for name, zero_stage, is_attached in cases:
        with trial_on_gpu() as trial:
            kind = getattr(pipelining, name)
            count = 4 if "Interleaved" in name else 2
            whole = model_of(torch.float32, widths=WIDTHS)
            oracle, layers = Oracle(whole), 4 // count
            parts = {at: whole[at * layers : (at + 1) * layers].cuda() for at in range(place, count, 2)}
            model = torch.nn.ModuleList(parts.values())
            adamw, stages = (
                torch.optim.AdamW(model.parameters(), **ADAMW),
                [SkipNonFinite(), ClipNorm(MAX_NORM)],
            )
            optimizer = compose(model, adamw, zero_stage=zero_stage, stages=stages, mesh=mesh)
            own = [
                pipelining.PipelineStage(part, at, count, trial.device, group=mesh["pp"].get_group())
                for at, part in parts.items()
            ]
            schedule = kind(own if count == 4 else own[0], MICROBATCHES, loss_fn=loss_of)
            if is_attached:
                attach_schedule(schedule)
            for step in range(2):
                rows = batch_of(step).part(replica, 2).to(trial.device)
                schedule.step(target=rows.targets) if place else schedule.step(rows.inputs)
                optimizer.step()
                trial.near(f"{name}'s norm", optimizer.report["grad_norm"], oracle.step(batch_of(step)), 2e-6)
            for key, weight in whole.named_parameters():
                start = oracle.start[key]
                if weight.is_cuda:
                    trial.near(f"{name}'s {key}", weight.cpu() - start, oracle.masters[key] - start, 1e-5)
            optimizer.buffers.close()


def test_schedules(nccl_ranks):
    cases = [("ScheduleGPipe", 0, False), ("Schedule1F1B", 1, True), ("ScheduleInterleaved1F1B", 2, True)]
    cases += [("ScheduleInterleavedZeroBubble", 1, True), ("ScheduleInterleavedZeroBubble", 0, False)]
    nccl_ranks(4, follows_one_process, cases, timeout=600)
