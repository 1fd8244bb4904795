"""Muon in fp64 on whole tensors, and a run of gradkit's on any layout."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from gradkit.core import set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, Muon, SkipNonFinite
from testing.buffers import mesh_of, world_size
from testing.layouts import device_mesh
from testing.narrow import precise
from testing.resumable import Weights, gradient

LR, DECAY, MOMENTUM, LIMIT = 0.05, 0.2, 0.7, 20.0
USUAL = [(3.4445, -4.775, 2.0315)] * 5
# Groups: their options, and their shapes. With 3 or 4 ranks, shards are uneven and some are empty.
GROUPS = [
    ({}, [(6, 4, 3, 3), (13, 40), (40, 13), (13, 40), (2, 9), (17, 17), (5, 12, 10), (4, 6, 14)]),
    ({"parts": (8, 4, 4)}, [(16, 22), (3, 16, 6)]),
    ({"parts": 2, "parts_dim": -1, "flatten": True}, [(10, 6, 3)]),
]
SHAPES = [shape for _, shapes in GROUPS for shape in shapes]
BUFFERS = {
    "all-reduce": {},
    "zero-1": {"shard": "dp", "bucket_bytes": 2048},
    "zero-2": {"shard": "dp", "zero_stage": 2},
    "tensors": {"shard": "dp", "split": "tensors"},
    "zero-2 tensors": {"shard": "dp", "zero_stage": 2, "split": "tensors", "overlap_gather": True},
}
ON_FOUR = ["hsdp", "hsdp tensors", "fsdp hsdp", "fsdp tp", "tp zero", "tp tensors", "plain tp zero"]


def orthogonalised(matrix, steps=USUAL, eps=1e-7):
    """From the singular values, which is all that the iteration changes."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=eps)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def update_of(direction, parts=1, parts_dim=-2, flatten=False):
    if direction.dim() == 3 and not flatten:
        return torch.stack([update_of(each, parts, parts_dim) for each in direction])
    matrix = direction.flatten(1)
    pieces = matrix.chunk(parts, parts_dim) if isinstance(parts, int) else matrix.split(parts, parts_dim)
    updates = [orthogonalised(each) * math.sqrt(max(1, each.shape[0] / each.shape[1])) for each in pieces]
    return torch.cat(updates, parts_dim).view(direction.shape)


class ExactMuon(torch.optim.Optimizer):
    """For matrices and convolutions in fp64."""

    def __init__(self, weights, **options):
        super().__init__(weights, options)

    def step(self):
        (group,) = self.param_groups
        steps, momentum, lr = [group["ns_coefficients"]] * group["ns_steps"], group["momentum"], group["lr"]
        for weight in group["params"]:
            if weight.grad is not None and weight.numel():
                kept = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                matrix = weight.grad.lerp(kept.lerp_(weight.grad, 1 - momentum), momentum).flatten(1)
                update = orthogonalised(matrix, steps, group["eps"]) * math.sqrt(
                    max(1, len(matrix) / matrix.shape[1])
                )
                weight.mul_(1 - lr * group["weight_decay"]).sub_(update.view(weight.shape), alpha=lr)


def first_weights():
    return [
        torch.randn(shape, generator=torch.Generator().manual_seed(at)).bfloat16()
        for at, shape in enumerate(SHAPES)
    ]


def exact(steps, unused=()):
    """How far each weight moves. `unused` are those that have no gradient in step 1."""
    weights = [weight.double() for weight in first_weights()]
    momenta, options = list(map(torch.zeros_like, weights)), [own for own, shapes in GROUPS for _ in shapes]
    for step in steps:
        used = [at for at in range(len(SHAPES)) if step != 1 or at not in unused]
        grads = {at: gradient(step, at, SHAPES[at]).double() for at in used}
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        for at, grad in grads.items():
            grad *= min(1, LIMIT / (norm + 1e-6))
            direction = grad.lerp(momenta[at].lerp_(grad, 1 - MOMENTUM), MOMENTUM)
            weights[at] = weights[at] * (1 - LR * DECAY) - LR * update_of(direction, **options[at])
    return [after - before for after, before in zip(weights, first_weights(), strict=True)]


class Run:
    """Every rank has the same gradients, and they are clipped."""

    def __init__(self, path, dtype=torch.float32, **options):
        self.model = model = Weights(weight.to(dtype) for weight in first_weights())
        self.path, where, mesh = path, BUFFERS.get(path), None
        if "tp" in path:
            mesh = device_mesh(dp=world_size() // 2, tp=2)
            where = {"mesh": mesh, "shard": "dp", "split": "tensors" if "tensors" in path else "elements"}
            where = where if path.endswith(("zero", "tensors")) else None
            for at, weight in enumerate(model):
                if "plain" in path:
                    model[at] = nn.Parameter(self.local(at, weight.data).clone())
                    set_layout(model[at], mesh, sharded={"tp": self.cut(at)})
                else:
                    model[at] = distribute_tensor(weight.data, mesh["tp"], [Shard(self.cut(at))])
        elif path.startswith("hsdp"):
            split = "tensors" if "tensors" in path else "elements"
            where = {"mesh": mesh_of(outer=2, dp=2), "replicate": "outer", "shard": "dp", "split": split}
        if path.startswith("fsdp"):
            sharding = {
                "fsdp": lambda: device_mesh(dp=world_size()),
                "fsdp hsdp": lambda: device_mesh(outer=2, dp=2),
            }
            fully_shard(model, mesh=sharding.get(path, lambda: mesh["dp"])())
        elif "tp" not in path:
            model[0].data = model[0].data.contiguous(memory_format=torch.channels_last)
        self.buffers = None if where is None else GradBuffers(model, **where)
        weights = iter(model)
        groups = [{"params": [next(weights) for _ in shapes], **own} for own, shapes in GROUPS]
        options = {
            "lr": LR,
            "weight_decay": DECAY,
            "momentum": MOMENTUM,
            "matmul_dtype": torch.float32,
            **options,
        }
        self.optimizer = ComposedOptimizer(
            groups, Muon, stages=[SkipNonFinite(), ClipNorm(LIMIT)], mesh=mesh, **options
        )

    def __del__(self):
        if getattr(self, "buffers", None):
            self.buffers.close()

    @staticmethod
    def cut(at):
        """FSDP2 can shard the rows again only where they divide evenly."""
        return 0 if SHAPES[at][0] % 4 == 0 else 1

    def local(self, at, whole):
        return whole.tensor_split(2, self.cut(at))[dist.get_rank() % 2] if "plain" in self.path else whole

    def train(self, steps, unused=(), poisoned=()):
        for step in steps:
            for at, weight in enumerate(self.model):
                grad = self.local(at, gradient(step, at, SHAPES[at])).to(weight.dtype)
                grad = grad * (torch.nan if step in poisoned else 1)
                if isinstance(weight, DTensor):
                    grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)
                weight.grad = None if step == 1 and at in unused else grad
            self.optimizer.step()
        return self

    def moves(self):
        state = self.optimizer.consolidate_state_dict()["state"]
        weights = [w.full_tensor() if isinstance(w, DTensor) else w for w in self.model]
        return [
            precise(weight.detach(), state.get(at, {})) - self.local(at, first)
            for at, (weight, first) in enumerate(zip(weights, first_weights(), strict=True))
        ]

    def assert_follows(self, expected, tolerance):
        for at, (found, wanted) in enumerate(zip(self.moves(), expected, strict=True)):
            error = torch.dist(found, self.local(at, wanted)) / wanted.norm()
            assert error < tolerance, (self.path, at, error)
