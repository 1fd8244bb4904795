"""Small models with their optimizers, and single steps of them, for the tests of the step."""

import contextlib
import math
import warnings

import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, compose
from testing.buffers import batch, mlp, weights, world_size
from testing.checkpoints import rank
from testing.layouts import device_mesh

BUFFERS = [None, {}, {"shard": "dp"}, {"shard": "dp", "split": "tensors"}]


def composed_weights(options, *shapes, kind=optim.SGD, dtype=torch.float32, **arguments):
    model = weights(*shapes, dtype=dtype)
    buffers = None if options is None else GradBuffers(model, **options)
    return model, buffers, ComposedOptimizer(model, kind, **{"lr": 1.0} | arguments)


def sgd_step(stages, grad, start=0.0):
    weight = nn.Parameter(torch.full((len(grad),), start))
    optimizer = ComposedOptimizer([weight], optim.SGD, stages=stages, lr=1.0)
    weight.grad = torch.tensor(grad)
    optimizer.step()
    assert weight.grad is None
    return (start - weight).tolist(), optimizer.report


def ones(*, dtype=torch.float32, size=5):
    return nn.ParameterDict({name: torch.ones(size, dtype=dtype) for name in "ab"})


def step_along(optimizer, weight, gradient=1.0):
    (weight * gradient).sum().backward()
    optimizer.step()


def under_fsdp2(model, **shape):
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=device_mesh(**(shape or {"dp": world_size()})))
    return model


def set_ups(stages, fsdp=True):
    """Each is a model and its optimizer."""
    wrapped = [(mlp(), {"zero_stage": stage}) for stage in range(3)]
    wrapped += [(DistributedDataParallel(mlp()), {"wire": torch.int8})]
    wrapped += [(under_fsdp2(mlp()), {})] * fsdp
    for model, options in wrapped:
        yield model, compose(model, torch.optim.AdamW(model.parameters()), stages=stages(), **options)


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


def step_mlp(model, optimizer, poisoned=False):
    """The NaN arises behind the LayerNorm, so the last two layers stay finite. Returns the warnings."""
    layers = getattr(model, "module", model)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if poisoned:
            stack.enter_context(layers[2].register_forward_hook(lambda *given: Poison.apply(given[-1])))
        model(batch(rank())).square().sum().backward()
        optimizer.step()
    return [str(each.message) for each in caught if "skip" in str(each.message)]
