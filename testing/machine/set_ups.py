"""The axes along which runs differ."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from examples.own_rules import AdEMAMix
from gradkit.clip import AutoClip
from gradkit.step import ClipAdaptive, ClipNorm, ClipUnitwise, ClipValue, FusedAdamW, Muon
from gradkit.step.optimizers.torchs import FusedAdam, FusedSGD
from testing.buffers import HSDP_PATHS, PATHS
from testing.muon import ExactMuon
from testing.rules import Eager
from testing.sizes import as_if_large
from testing.user_wire import Fp24Wire

# Shapes by block. A run starts with the first block, and adds the others as groups. Each has its own buffers.
BLOCKS = [
    [(7, 5), (3,), (4, 3, 2, 2), (), (33, 41), (0, 3), (1,), (2, 150)],
    [(5, 3), (2,)],
    [(70,), (2, 2)],
]
LOSS_SCALE = {"initial": 8.0, "growth_interval": 3}


class Wire(NamedTuple):
    wire: object
    tolerance: float = 1e-5  # as a share of how far the weights have moved, or of a norm or a state


class Rule(NamedTuple):
    ours: type
    torchs: type
    options: dict
    needs_matrices: bool = False

    @property
    def has_formats(self):
        return self.ours in (FusedAdamW, FusedAdam, FusedSGD, AdEMAMix)


class Clip(NamedTuple):
    stages: Callable  # makes gradkit's
    follow: Callable  # does the same to an oracle
    rounds_gradients: bool = False  # if they are bf16


class Formats(NamedTuple):
    options: dict  # for the groups that have formats, or for the buffers
    tolerance: float = 0.0  # as a wire's


def _formats(master, moment, tolerance):
    return Formats({"master_dtype": master, "moment_dtype": moment}, tolerance)


# With a usual eps, these rules hardly notice a gradient of the wrong scale, and magnify a wire's rounding.
ADAMW = {"lr": 0.1, "eps": 0.3, "betas": (0.8, 0.6), "weight_decay": 0.1}
FUSED = Rule(FusedAdamW, torch.optim.AdamW, ADAMW)
AMSGRAD = Rule(FusedAdamW, torch.optim.AdamW, {**ADAMW, "amsgrad": True})
TORCH_ADAMW = Rule(torch.optim.AdamW, torch.optim.AdamW, ADAMW)
SGD = Rule(torch.optim.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.7})
# As `compose` builds them, with all of torch's options.
ADAM = Rule(FusedAdam, torch.optim.Adam, torch.optim.Adam([torch.ones(1)], **ADAMW).defaults)
DAMPENED = Rule(FusedSGD, torch.optim.SGD, torch.optim.SGD([torch.ones(1)], 0.1, 0.7, 0.25, 0.1).defaults)
MIXED = {**ADAMW, "betas": (0.8, 0.6, 0.9), "alpha": 0.5, "warmup": 3}
OWN = Rule(AdEMAMix, functools.partial(Eager, fused=AdEMAMix), MIXED)
ADAFACTOR = Rule(torch.optim.Adafactor, torch.optim.Adafactor, {"lr": 0.1, "eps": (0.3, 0.5)}, True)
# A gentle iteration, since the usual one magnifies a wire's rounding 500 times.
GENTLE = {"lr": 0.1, "momentum": 0.7, "ns_coefficients": (1.5, -0.5, 0.1), "ns_steps": 2, "eps": 1.0}
MUON = Rule(Muon, ExactMuon, {**GENTLE, "weight_decay": 0.1, "matmul_dtype": torch.float32})

AXES = {
    "path": {"no buffers": None, **PATHS, **HSDP_PATHS},
    "split": {
        "elements": lambda parameter: "elements",
        "tensors": lambda parameter: "tensors",
        "both": lambda parameter: "tensors" if parameter.dim() == 2 else "elements",
    },
    "overlap": {"on": True, "off": False},
    "overlap_gather": {"on": True, "off": False},
    "bucket_bytes": {"tiny": 16, "small": 400, "medium": 4096, "default": None},
    "sizes": {"as they are": contextlib.nullcontext, "as if large": as_if_large},
    "batch_elements": {"a bucket": 1, "a few buckets": 200, "all buckets": 1 << 20},
    # The gradients have so few bits that bf16 holds all their sums and means exactly.
    "wire": {
        "full": Wire(None),
        "bf16": Wire(torch.bfloat16),
        "int8": Wire(torch.int8, 3e-2),
        "user's": Wire(Fp24Wire(), 2e-4),
    },
    # The parameters take these in turn, and the groups take the rules in turn.
    "dtype": {"fp32": [torch.float32], "bf16": [torch.bfloat16], "both": [torch.bfloat16, torch.float32]},
    "rules": {
        "fused": [FUSED],
        "amsgrad": [AMSGRAD],
        "torch's AdamW": [TORCH_ADAMW],
        "SGD": [SGD],
        "Adafactor": [ADAFACTOR],
        "fused, amsgrad": [FUSED, AMSGRAD],
        "a user's, Adam": [OWN, ADAM],
        "dampened SGD, a user's": [DAMPENED, OWN],
        "fused, SGD": [FUSED, SGD],
        "Adafactor, amsgrad, torch's AdamW": [ADAFACTOR, AMSGRAD, TORCH_ADAMW],
    },
    "clip": {
        "none": Clip(list, lambda oracle: None),
        "norm": Clip(lambda: [ClipNorm(12.0)], lambda oracle: oracle.clip_norm(12.0)),
        "largest": Clip(lambda: [ClipNorm(0.5, "inf")], lambda oracle: oracle.clip_norm(0.5, torch.inf)),
        "value": Clip(lambda: [ClipValue(0.5)], lambda oracle: oracle.clip_value(0.5)),
        "unitwise": Clip(lambda: [ClipUnitwise(0.5, 0.5)], lambda oracle: oracle.clip_units(0.5, 0.5), True),
        "adaptive": Clip(lambda: [ClipAdaptive(AutoClip(30))], lambda oracle: oracle.clip_to_quantile(0.3)),
    },
    "loss_scale": {"off": False, "on": True},
    "offload_state": {"off": False, "on": True},  # of the groups that can
    "sums": {"fp32": Formats({}), "compact": Formats({"compact_sums": True}, 2e-3)},
    "formats": {
        "fp32": Formats({}),
        "int16, bf16": _formats(torch.int16, torch.bfloat16, 2e-2),
        "int8, int8": _formats(torch.int8, torch.int8, 3e-2),
        "none, int8": _formats(None, torch.int8, 3e-2),
    },
}
# No seed draws these. A test asks for them by name.
ON_REQUEST = {"rules": {"Muon, fused": [MUON, FUSED]}}
# These may change within a run, when its state moves to another layout.
LAYOUT = ("path", "split", "overlap", "overlap_gather", "bucket_bytes")


def choices(axis, ranks):
    """The names of the values that this many ranks can take."""
    needs = {"no buffers": 1, **dict.fromkeys(HSDP_PATHS, 4)} if axis == "path" else {}
    return [name for name in AXES[axis] if needs.get(name, ranks) == ranks]


def set_up_of(seed, ranks, lean=False):
    """Consecutive seeds deal each axis like a pack of cards, so that a few of them reach every value.

    Narrow state and compact sums widen the tolerances, so only `lean` runs draw them. Those always have
    narrow state, and a use for it.
    """
    set_up = {}
    for axis in AXES:
        names = choices(axis, ranks)
        if axis == "formats" or (lean and axis == "dtype"):
            names = [name for name in names if (name != "fp32") == lean]
        if axis == "sums" and not lean:
            names = ["fp32"]
        if lean and axis == "rules":
            names = [name for name in names if AXES[axis][name][0].has_formats]
        deal, card = divmod(seed, len(names))
        set_up[axis] = random.Random(f"{axis} {ranks} {deal}").sample(names, len(names))[card]
    return set_up
