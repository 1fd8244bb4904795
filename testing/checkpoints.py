"""A small training run that is awkward to checkpoint, on each path that gradkit has."""

import contextlib
import copy
import resource

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from gradkit.core import Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, LossScale, SkipNonFinite

BUFFERS = {
    "replicate": {},
    "zero1": {"shard": "dp"},
    "zero1, small buckets": {"shard": "dp", "bucket_bytes": 256},
    "zero2": {"shard": "dp", "zero_stage": 2, "bucket_bytes": 1024},
    "tensors": {"shard": "dp", "split": "tensors"},
    "overlap": {"shard": "dp", "overlap_gather": True, "bucket_bytes": 512},
    "int8": {"shard": "dp", "wire": torch.int8},
}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        self.total += 2
        return x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Net(nn.Module):
    """Has a tied weight, a frozen one, an unused one, a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3)
        self.embed = nn.Embedding(37, 5)
        self.module = nn.Linear(5, 5)  # the name that DDP gives to what it wraps
        self.head = nn.Linear(5, 37)
        self.unused = nn.Parameter(torch.randn(3, 2))
        self.counter = Counter()
        self.head.weight = self.embed.weight
        self.module.bias.requires_grad_(False)

    def forward(self, images, tokens):
        hidden = self.conv(images).mean((2, 3)) + self.embed(tokens)
        return self.head(self.counter(self.module(hidden).tanh()))


class Run:
    """All ranks see the same batch, so that any number of them follows one process."""

    def __init__(self, path="plain", seed=0, dtype=torch.float32, optimizer=None):
        torch.manual_seed(seed)
        self.net = self.model = Net().to(dtype)
        self.dtype, self.buffers, self.scale = dtype, None, LossScale(initial=4.0, growth_interval=2)
        if path == "fsdp":
            fully_shard(self.net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        elif path == "wrapped":
            self.net.conv = checkpoint_wrapper(self.net.conv)
            self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
        else:
            self.net.to(memory_format=torch.channels_last)
        if path == "hsdp":
            mesh = Mesh.create({"replica": 2, "dp": dist.get_world_size() // 2})
            self.buffers = GradBuffers(self.net, mesh, replicate="replica", shard="dp", zero_stage=2)
        elif path in BUFFERS:
            self.buffers = GradBuffers(self.net, **BUFFERS[path])
        trained = [p for p in self.net.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() == 2]},
            {"params": [p for p in trained if p.dim() != 2], "lr": 0.02},
        ]
        stages = [self.scale, SkipNonFinite(), ClipNorm(1.0)]
        self.optimizer = optimizer(groups) if optimizer else ComposedOptimizer(groups, stages=stages, lr=0.01)
        self.scales_loss = optimizer is None
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def backward(self, number):
        generator = torch.Generator().manual_seed(number)
        images = torch.randn(4, 3, 4, 4, generator=generator).to(self.dtype)
        tokens = torch.randint(37, (4,), generator=generator)
        loss = nn.functional.cross_entropy(self.model(images, tokens).float(), tokens.flip(0))
        (self.scale.scale(loss) if self.scales_loss else loss).backward()

    def train(self, numbers):
        for number in numbers:
            self.backward(number)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def everything(self):
        """Model and optimizer, whole, found without the checkpoint's code."""
        saved = getattr(self.optimizer, "consolidate_state_dict", self.optimizer.state_dict)()
        if isinstance(self.optimizer, ComposedOptimizer) and any(map(is_dtensor, self.net.parameters())):
            trained = [p for group in self.optimizer.param_groups for p in group["params"]]
            saved["state"] = {number: self.optimizer.state.get(p) for number, p in enumerate(trained)}
        return whole(
            {
                "model": dict(self.net.state_dict()),
                "state": {number: state for number, state in saved["state"].items() if state},
                "rates": [(group["lr"], group["initial_lr"]) for group in saved["param_groups"]],
                "stages": saved.get("gradkit", {}).get("stages", {}),
            }
        )


def is_dtensor(value):
    return isinstance(value, DTensor)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if is_dtensor(value) else value).detach().clone()
    return copy.deepcopy(value)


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
