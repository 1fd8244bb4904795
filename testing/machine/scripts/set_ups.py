"""The axes along which scripts differ, and the model that they train."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from testing.buffers import HSDP_PATHS
from testing.sizes import as_if_large

SHAPES = {"a": (5, 3), "b": (3,), "c": (), "d": (9, 11), "e": (2, 3, 2), "f": (1,)}
NAMES = "".join(SHAPES)  # each name is one letter, so a string names several parameters
HALVES = ("abc", "def")

# With a usual eps, Adam hardly notices a gradient of the wrong scale.
ADAMW = functools.partial(torch.optim.AdamW, lr=0.1, eps=2.0, betas=(0.8, 0.6), weight_decay=0.1)
SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.7)


class Part(NamedTuple):
    """One optimizer, and the parameters that it trains."""

    names: str
    make: Callable
    composed: bool = True


AXES = {
    "path": {
        "all-reduce": {},
        "zero-1": {"zero_stage": 1},
        "zero-2": {"zero_stage": 2},
        "hsdp-1": {"zero_stage": 1, "replicate": "outer"},
        "hsdp-2": {"zero_stage": 2, "replicate": "outer"},
    },
    # The reference has a DDP with these flags, even where the candidate has dropped it.
    "ddp": {
        "dropped": {"find_unused_parameters": True},
        "kept": {},
        "kept, views": {"gradient_as_bucket_view": True},
        "kept, unused": {"find_unused_parameters": True},
        "kept, views, unused": {"gradient_as_bucket_view": True, "find_unused_parameters": True},
    },
    "broadcast_buffers": {"on": {}, "off": {"broadcast_buffers": False}},
    "stages": {"none": None, "skip, clip": 6.0},  # the largest norm
    "optimizers": {
        "AdamW": [Part(NAMES, ADAMW)],
        "SGD": [Part(NAMES, SGD)],
        "two composed": [Part(HALVES[0], SGD), Part(HALVES[1], ADAMW)],
        "beside a plain one": [Part(HALVES[0], ADAMW), Part(HALVES[1], SGD, composed=False)],
    },
    "bucket_bytes": {"tiny": {"bucket_bytes": 16}, "default": {}},
    "sizes": {"as they are": contextlib.nullcontext, "as if large": as_if_large},
    "overlap": {"on": {}, "off": {"overlap": False}},
    "dtype": {"fp32": torch.float32, "bf16": torch.bfloat16},
}


class SetUp(dict):
    """The name of each axis's value."""

    def value(self, axis):
        return AXES[axis][self[axis]]

    @property
    def zero_stage(self):
        return self.value("path").get("zero_stage", 0)

    @property
    def has_compact_sums(self):
        """No seed draws them, since they widen the tolerance. A test asks for them."""
        return self.get("compact_sums", False)

    @property
    def dtypes(self):
        """A plain optimizer has no masters, so only on fp32 weights can it follow the reference."""
        return {
            name: self.value("dtype") if part.composed else torch.float32
            for part in self.value("optimizers")
            for name in part.names
        }


def choices(axis, size):
    """The names of the values that this many ranks can take."""
    return [name for name in AXES[axis] if size == 4 or name not in HSDP_PATHS]


def set_up_of(seed, size):
    """Consecutive seeds deal each axis like a pack of cards, so that a few of them reach every value."""
    set_up = SetUp()
    for axis in AXES:
        names = choices(axis, size)
        # Without DDP is how most scripts run, and fp32 shows the smallest errors.
        names += {"ddp": ["dropped"], "dtype": ["fp32"]}.get(axis, [])
        deal, card = divmod(seed, len(names))
        set_up[axis] = random.Random(f"{axis} {size} {deal}").sample(names, len(names))[card]
    return set_up


def device_type():
    return "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"


def whole_numbers(name, data, rank=0):
    """They are small, so that bf16 holds their sums, and their means over four ranks."""
    generator = torch.Generator().manual_seed((data * 8 + rank) * 8 + NAMES.index(name))
    return torch.randint(-2, 5, SHAPES[name], generator=generator).float().to(device_type())


class Model(nn.Module):
    """Its loss is linear, so its input is its gradient, however its weights are rounded."""

    def __init__(self, dtypes, rank):
        super().__init__()
        for name in NAMES:
            weight = whole_numbers(name, 0, rank) / 16
            self.register_parameter(name, nn.Parameter(weight.to(dtypes[name])))
        self.register_buffer("running", torch.zeros(2, device=device_type()))

    def forward(self, gradients, statistic):
        self.running.mul_(0.5).add_(statistic)
        return sum((getattr(self, name) * gradient).sum() for name, gradient in gradients.items())
