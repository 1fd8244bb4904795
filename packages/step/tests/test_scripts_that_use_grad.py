"""Small scripts that use `.grad` after `compose`, with values worked out by hand.

Weights start at 0, the optimizer is SGD with a rate of 1, and `by_rank` lists each rank's value.
"""

import functools
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradkit.core import GradkitError
from gradkit.step import compose
from testing.buffers import assert_near
from testing.layouts import by_rank


class Linear(nn.Module):
    """Its input is its gradient. None leaves a weight unused."""

    def __init__(self, *sizes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, *gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * torch.tensor(each)).sum() for weight, each in pairs if each is not None)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


def switched(module, outside=(), *, zero_stage, keeps_ddp, **flags):
    """The model that the script calls, and its optimizer."""
    model = DistributedDataParallel(module, **flags) if keeps_ddp else module
    flags = {} if keeps_ddp else {name: flags[name] for name in flags.keys() & {"broadcast_buffers"}}
    return model, compose(model, sgd([*module.parameters(), *outside]), zero_stage=zero_stage, **flags)


def six_and_eight(model):
    return model(by_rank([6.0, 0.0], [0.0, 8.0]))


def torchs_clips(switch):
    for clip, expected in ((clip_grad_norm_, [-0.6, -0.8]), (clip_grad_value_, [-1, -1])):
        model, optimizer = switch(module := Linear(2))
        six_and_eight(model).backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        assert_near(module.weights[0], expected)


def logs_the_norm(switch):
    model, optimizer = switch(module := Linear(2))
    six_and_eight(model).backward()
    assert module.weights[0].grad.norm() == 5
    optimizer.step()
    assert module.weights[0].grad.norm() == 5
    optimizer.zero_grad()
    assert module.weights[0].grad is None


def zeroes_the_model(switch):
    for set_to_none in (True, False):
        model, optimizer = switch(module := Linear(2))
        model(100.0).backward()
        model.zero_grad(set_to_none)
        model(1.0).backward()
        optimizer.step()
        assert_near(module.weights[0], -1)


def scales_the_loss(switch):
    model, optimizer = switch(module := Linear(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for gradient in (by_rank([6.0, 0.0], [math.inf, 8.0]), by_rank([6.0, 0.0], [0.0, 8.0])):
        scaler.scale(model(gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_near(module.weights[0], [-3, -4])
    assert scaler.get_scale() == 512


def clips_each_microbatch(switch):
    model, optimizer = switch(module := Linear(2))
    for norm in (5, 6):
        six_and_eight(model).backward()
        assert_near(clip_grad_norm_(model.parameters(), 1.0), norm)
    optimizer.step()
    assert_near(module.weights[0], [-0.6, -0.8])


def trains_a_parameter_outside(switch):
    temperature = nn.Parameter(torch.zeros(()))
    model, optimizer = switch(module := Linear(2), [temperature])
    for step in (1, 2):
        (model(1.0) + temperature * by_rank(0, 4)).backward()
        optimizer.step()
        assert (temperature, module.weights[0][0]) == (-2 * step, -step)


def adds_a_group_through_the_schedulers_optimizer(switch):
    model, optimizer = switch(module := Linear(2))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    late = nn.Parameter(torch.zeros(200))
    model(1.0).backward()
    optimizer.step()
    scheduler.optimizer.add_param_group({"params": [late]})
    for step in (1, 2):
        with optimizer.no_sync():
            (model(1.0) + late.sum() * by_rank(0, 4)).backward()
        (model(1.0) + late.sum()).backward()
        assert_near(clip_grad_norm_([late], 1e9), 3 * 200**0.5)
        optimizer.step()
        assert_near(late, -3 * step)
    assert_near(module.weights[0], -5)


def unfreezes_a_weight(switch):
    module = Linear(2, 2)
    module.weights[1].requires_grad_(False)
    optimizer = compose(module, sgd([module.weights[0]]), zero_stage=switch.keywords["zero_stage"])
    optimizer.add_param_group({"params": [module.weights[1].requires_grad_()]})
    module(1.0, by_rank(1.0, 3.0)).backward()
    optimizer.step()
    assert_near(torch.cat(list(module.weights)), [-1, -1, -2, -2])


class Counting(Linear):
    def __init__(self, counts):
        super().__init__(2)
        self.register_buffer("counts", torch.tensor(counts))

    def forward(self, counted):
        self.counts += torch.tensor(counted)
        return super().forward(1.0)


def sums_a_module_buffer_after_the_step(switch):
    model, optimizer = switch(module := Counting([0, 0]))
    model(by_rank([3, 0], [0, 5])).backward()
    optimizer.step()
    dist.all_reduce(module.counts)
    assert module.counts.tolist() == [3, 5]


def keeps_module_buffers_apart(switch):
    model, optimizer = switch(module := Counting(by_rank(1, 11)), broadcast_buffers=False)
    for _ in range(2):
        model(0).backward()
        optimizer.step()
    assert module.counts == by_rank(1, 11)


def uses_a_weight_only_under_no_sync(switch):
    model, optimizer = switch(module := Linear(2, 2), find_unused_parameters=True)
    with optimizer.no_sync():
        model(1.0, by_rank(1.0, 3.0)).backward()
    model(1.0, None).backward()
    optimizer.step()
    assert_near(torch.cat(list(module.weights)), -2)


def passes_over_an_empty_batch_on_one_rank(switch):
    model, optimizer = switch(module := Linear(2))
    for _ in range(3):
        for _ in range(by_rank(1, 2)):
            optimizer.zero_grad()
        model(by_rank(1.0, 3.0)).backward()
        optimizer.step()
    assert_near(module.weights[0], -6)


def joins_uneven_inputs(switch):
    model, optimizer = switch(module := Linear(2))
    if model is not module:
        for join in (model.join, lambda: dist.algorithms.Join([model])):
            with pytest.raises(GradkitError, match="equally many batches"), join():
                pytest.fail("It must refuse on entering.")
    with nullcontext() if model is module else model.join(enable=False):
        model(by_rank(1.0, 3.0)).backward()
    optimizer.step()
    assert_near(module.weights[0], -2)


def on_every_path(case):
    for zero_stage in range(3):
        for keeps_ddp in (False, True):
            case(functools.partial(switched, zero_stage=zero_stage, keeps_ddp=keeps_ddp))


@pytest.mark.parametrize(
    "case",
    [
        torchs_clips,
        logs_the_norm,
        zeroes_the_model,
        scales_the_loss,
        clips_each_microbatch,
        trains_a_parameter_outside,
        adds_a_group_through_the_schedulers_optimizer,
        unfreezes_a_weight,
        sums_a_module_buffer_after_the_step,
        keeps_module_buffers_apart,
        uses_a_weight_only_under_no_sync,
        passes_over_an_empty_batch_on_one_rank,
        joins_uneven_inputs,
    ],
)
def test_case(ranks, case):
    ranks(2, on_every_path, case, timeout=60)
