"""Comparing what was saved with what was loaded, on any rank."""

import contextlib
import copy
import io
import resource

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def whole(value):
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return copy.deepcopy(value)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def without_text(value):
    """A copy that assert_close can compare."""
    return tree_map(lambda leaf: list(leaf.encode()) if isinstance(leaf, str) else copy.deepcopy(leaf), value)


def assert_identical(found, expected, case=""):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"{case}: {text}")


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
