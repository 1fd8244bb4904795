"""Small models for the hooks' tests, and the gradients that one process gets for them in fp64."""

import copy

import torch
import torch.distributed as dist
from torch import nn


class Branches(nn.Module):
    """A convolution, layers that fill several buckets, and a branch that a caller may skip."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last = nn.Linear(33, 3)  # declared first, so that DDP's first buckets are in the wrong order
        self.conv = nn.Conv2d(3, 5, 2)
        self.branch = nn.Linear(33, 33)
        self.first = nn.Linear(20, 33)

    def forward(self, images, branch=True):
        hidden = self.first(self.conv(images).flatten(1)).tanh()
        return self.last(self.branch(hidden) if branch else hidden).square().mean()


def images_of(rank, step, dtype=torch.float32):
    return torch.randn(4, 3, 3, 3, generator=torch.Generator().manual_seed(100 * step + rank)).to(dtype)


def exact_sums(model, steps, members=None, uses_branch=lambda rank: True):
    """By name, the gradient summed over these steps and ranks. None where nothing used the parameter."""
    model = copy.deepcopy(model).double()
    for rank in members or range(dist.get_world_size()):
        for step in steps:
            model(images_of(rank, step, torch.float64), uses_branch(rank)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_gradients(gradients, sums, scale, rounding, case):
    """Each error is at most `rounding` times the largest gradient."""
    limit = rounding * scale * max(each.abs().max().item() for each in sums.values() if each is not None)
    for name, total in sums.items():
        if total is None:
            assert gradients[name] is None or not gradients[name].any(), (case, name)
        else:
            error = (gradients[name].double() - total * scale).abs().max()
            assert error <= limit, (case, name, error, limit)


class Weights(nn.Module):
    """Parameters whose gradients are the inputs."""

    def __init__(self, *lengths, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(length, dtype=dtype) for length in lengths)

    def forward(self, *gradients):
        return sum((weight * each).sum() for weight, each in zip(self.weights, gradients, strict=True))
