"""Other people's optimizers after `compose`, against the same class on fp64 weights in one process."""

from functools import partial

import pytest
import torch
from torch import optim

from gpu_checks.model import batch_of
from gpu_checks.oracle import MAX_NORM
from gpu_checks.set_ups import NO_BUFFERS, SetUp, Spread
from gradkit.core import ArgumentError
from gradkit.step import ClipNorm, SkipNonFinite, compose

from .training import trial_on_gpu

pytestmark = pytest.mark.gpu


class ByRows(optim.Optimizer):
    """It needs whole tensors, keeps a gradient, and counts on the host."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for weight in filter(lambda each: each.grad is not None, group["params"]):
                last, self.state[weight]["last"] = self.state[weight].get("last", 0), weight.grad
                ahead = 2 * weight.grad - last
                weight -= group["lr"] / self.steps * ahead / (ahead.norm(dim=-1, keepdim=True) + 0.1)


class ByTheWhole(optim.Optimizer):
    """It takes a statistic across its parameters."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        weights = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        total = sum(weight.grad.abs().sum() for weight in weights)
        for weight in weights:
            weight -= self.param_groups[0]["lr"] * weight.grad / total


MAKERS = {
    "SGD": partial(optim.SGD, lr=0.5, momentum=0.9, nesterov=True),
    "fused SGD": partial(optim.SGD, lr=0.5, momentum=0.9, fused=True),
    "Adam": partial(optim.Adam, lr=0.05, eps=1e-2),
    "fused Adam": partial(optim.Adam, lr=0.05, eps=1e-2, fused=True),
    "NAdam": partial(optim.NAdam, lr=0.05, eps=1e-2),
    "Adafactor": partial(optim.Adafactor, lr=0.05),
    "ByRows": partial(ByRows, lr=0.1),
    "ByTheWhole": partial(ByTheWhole, lr=100.0),
}


def follows_one_process(name):
    for zero_stage, dtype in [(0, torch.float32), (1, torch.float32), (2, torch.bfloat16)]:
        with trial_on_gpu() as trial:
            spread = Spread(trial, SetUp(NO_BUFFERS, dtype=dtype))
            spread.oracle._optimizer = MAKERS[name](spread.oracle.masters.values())
            theirs, stages = MAKERS[name](spread.model.parameters()), [SkipNonFinite(), ClipNorm(MAX_NORM)]
            if zero_stage and name == "ByTheWhole":
                with pytest.raises(ArgumentError, match="zero_stage=0"):
                    compose(spread.model, theirs, zero_stage=zero_stage, stages=stages)
                zero_stage = 0
            optimizer = compose(spread.model, theirs, zero_stage=zero_stage, stages=stages)
            spread.buffers = optimizer.buffers
            for step in range(3):
                spread.backward(spread.rows(step))
                optimizer.step()
                spread.oracle.step(batch_of(step))
            spread.compare_weights()
            spread.close()


@pytest.mark.parametrize("name", MAKERS)
def test_it_trains_as_in_one_process(nccl_ranks, name):
    nccl_ranks(2, follows_one_process, name, timeout=300)
