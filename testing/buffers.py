"""Models whose gradients are known exactly, and the paths that gradient buffers take."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from gradkit.core import Mesh

PATHS = {
    "all-reduce": {"replicate": "dp"},
    "zero-1": {"shard": "dp"},
    "zero-2": {"shard": "dp", "zero_stage": 2},
}
HSDP_PATHS = {
    "hsdp-1": {"shard": "dp", "replicate": "outer"},
    "hsdp-2": {"shard": "dp", "replicate": "outer", "zero_stage": 2},
}


@functools.cache
def mesh_of(**shape):
    return Mesh.create(shape)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def every_path():
    """Arguments of `GradBuffers` that reduce over the whole world, by name."""
    paths = {name: {"mesh": mesh_of(dp=world_size()), **path} for name, path in PATHS.items()}
    if world_size() == 4:
        paths |= {name: {"mesh": mesh_of(outer=2, dp=2), **path} for name, path in HSDP_PATHS.items()}
    return paths


def weights(*shapes, dtype=torch.float32):
    return nn.ParameterList(nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in shapes)


def give(parameters, gradients):
    """One backward pass that gives each parameter its gradient, the last first. None leaves it unused."""
    terms = [(p * g).sum() for p, g in zip(parameters, gradients, strict=True) if g is not None]
    sum(terms, torch.zeros((), requires_grad=True)).backward()


def mlp(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(5, 37), nn.Tanh(), nn.LayerNorm(37), nn.Linear(37, 11), nn.Tanh(), nn.Linear(11, 3)
    return nn.Sequential(*layers).to(dtype)


def batch(*key, dtype=torch.float32):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(hash(key) % 2**32)).to(dtype)


def assert_near(actual, expected, tolerance=2e-6, note=None):
    """Every element is right to `tolerance` times the largest expected one."""
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    assert expected.dim() == 0 or actual.shape == expected.shape, (actual.shape, expected.shape, note)
    if actual.numel():
        error, size = (actual.double() - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * size, f"off by {error:.3g} of {size:.3g}: {note}"


def assert_gradients(buffers, parameters, expected, tolerance=2e-6, note=None):
    for index, (parameter, gradient) in enumerate(zip(parameters, expected, strict=True)):
        assert_near(buffers.full_grad(parameter), gradient, tolerance, (index, note))
