"""A run with narrow state on any path, and its state as plain numbers."""

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, FusedAdamW, SkipNonFinite
from testing.buffers import world_size
from testing.resumable import PATHS, device_mesh

BF16, FP16, FP32, INT16, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int16, torch.int8
SHAPES = [(7, 5, 3, 3), (130,), (1,), (9, 40), (5, 256), (5, 256)]
OPTIONS = {"lr": 2**-10, "betas": (0.8, 0.9), "eps": 0.3}


class Weights(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self):
        return [weight.clone() for weight in self]


class Run:
    """Every rank has the same gradients, whose means over the ranks are exact."""

    def __init__(
        self, path, master=INT8, moment=INT8, *, seed=0, dtype=BF16, stages=(), shapes=SHAPES, **options
    ):
        torch.manual_seed(seed)
        self.model = model = Weights(torch.randn(shape).to(dtype) for shape in shapes)
        where = PATHS.get(path)
        if path == "fsdp":
            fully_shard(model, mesh=device_mesh(dp=world_size()))
        elif path == "tp":
            where = {**where, "mesh": (mesh := device_mesh(dp=world_size() // 2, tp=2))}
            for index, weight in enumerate(model):
                model[index] = distribute_tensor(weight.data, mesh["tp"], [Shard(weight.dim() - 1)])
        elif path == "hsdp":
            where = {**where, "mesh": device_mesh(outer=2, dp=2)}
        if path not in ("fsdp", "tp") and model[0].dim() == 4:
            model[0].data = model[0].data.contiguous(memory_format=torch.channels_last)
        self.buffers = None if where is None else GradBuffers(model, **where)
        options = {**OPTIONS, **options}
        if path == "torch":
            self.optimizer = torch.optim.AdamW(model.parameters(), **options)
        elif path == "alone":
            self.optimizer = FusedAdamW(
                model.parameters(), master_dtype=master, moment_dtype=moment, **options
            )
        else:
            self.optimizer = ComposedOptimizer(
                model, stages=[SkipNonFinite(), *stages], master_dtype=master, moment_dtype=moment, **options
            )

    def __del__(self):
        if getattr(self, "buffers", None):
            self.buffers.close()

    def train(self, steps, poisoned=(), unused=()):
        for step in steps:
            for index, weight in enumerate(self.model):
                grad = gradient(step, index, weight.shape).to(weight.dtype) * (
                    torch.nan if step in poisoned else 1
                )
                if isinstance(weight, DTensor):
                    grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)
                weight.grad = None if index in unused else grad
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return [(w.full_tensor() if isinstance(w, DTensor) else w).detach().clone() for w in self.model]

    def saved(self):
        """The whole state dict."""
        return getattr(self.optimizer, "consolidate_state_dict", self.optimizer.state_dict)()

    def numbers(self):
        """By parameter, the precise weight and each moment in fp64."""
        state = self.saved()["state"]
        return [
            {"weight": precise(weight, state[index])}
            | {name: state[index][name].double() for name in ("exp_avg", "exp_avg_sq", "step")}
            for index, weight in enumerate(self.weights())
        ]

    def formats(self):
        states = self.optimizer.state.values()
        return {(name, value.dtype) for state in states for name, value in state.items()}

    def torchs_dicts(self, options=None):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer, options=options), strict=True)
        )

    def set(self, dicts, options=None):
        given = {"model_state_dict": dicts["model"], "optim_state_dict": dicts["optim"]}
        set_state_dict(self.model, self.optimizer, **given, options=options)
        return self


def gradient(step, index, shape):
    generator = torch.Generator().manual_seed(1000 * step + index)
    return (
        torch.randint(-8, 9, shape, generator=generator)
        * 0.75
        * 2.0 ** -torch.randint(4, shape, generator=generator)
    )


def precise(weight, state):
    """A weight with its master, worked out in fp64 from the spacing of its dtype."""
    if "master" in state:
        return state["master"].where(state["master"].to(weight.dtype) == weight, weight).double()
    remainder = state.get("master.int16", state.get("master.int8"))
    if remainder is None:
        return weight.double()
    share, magnitude = remainder.double() / 2 ** (8 * remainder.element_size()), weight.abs()
    neighbour = magnitude.nextafter(torch.where(share < 0, 0, torch.inf).to(weight.dtype))
    return magnitude.double().lerp(neighbour.double(), share.abs()).copysign(weight)
