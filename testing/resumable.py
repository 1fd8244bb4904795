"""A run with every kind of state, for torch's own checkpoint route."""

import copy
import functools
import io

import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_map

from gradkit.clip import AutoClip, ZClip
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipAdaptive, ComposedOptimizer, FusedAdamW, LossScale, SkipNonFinite
from testing.buffers import mesh_of, world_size

SHAPES = [(7, 5, 3, 3), (130,), (), (9, 40), (3, 2)]  # the last is unused until the fourth step
PATHS = {
    "no buffers": None,
    "all-reduce": {},
    "zero-1": {"shard": "dp"},
    "zero-2": {"shard": "dp", "zero_stage": 2, "bucket_bytes": 512},
    "tensors": {"shard": "dp", "split": "tensors"},
    "fsdp": None,
    "hsdp": {"shard": "dp", "replicate": "outer"},
    "tp": {"shard": "dp", "bucket_bytes": 512},
}
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


@functools.cache
def device_mesh(**shape):
    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


class Smooth:
    element_state = {"average": torch.float32}  # noqa: RUF012

    def __call__(self, grads):
        for shard in grads.shards():
            if shard.parameter.dim() > 1:
                shard.grad.add_(shard.state["average"].lerp_(shard.grad, 0.25))


class Run:
    """Every rank has the same gradients, so that any layout gives one answer."""

    def __init__(self, path, seed=0, rules=(FusedAdamW, optim.SGD), dtype=torch.bfloat16):
        torch.manual_seed(seed)
        shapes = [shape or (1,) for shape in SHAPES] if path in ("fsdp", "tp") else SHAPES
        model = nn.Module()
        for index, shape in enumerate(shapes):
            model.register_parameter(f"w{index}", nn.Parameter(torch.randn(shape).to(dtype)))
        self.model, options = model, PATHS[path]
        if path == "fsdp":
            fully_shard(model, mesh=device_mesh(dp=world_size()))
        elif path == "tp":
            mesh = device_mesh(dp=2, tp=2)
            for name, p in list(model.named_parameters()):
                model.register_parameter(
                    name, nn.Parameter(distribute_tensor(p.data, mesh["tp"], [Shard(0)]))
                )
            options = {**options, "mesh": mesh}
        else:
            model.w0.data = model.w0.data.contiguous(memory_format=torch.channels_last)
        if options is not None:
            self.buffers = GradBuffers(
                model, **({"mesh": mesh_of(outer=2, dp=2)} if path == "hsdp" else {}) | options
            )
        named, self.scale = list(model.named_parameters()), LossScale(4.0, growth_interval=3)
        momentum = {"momentum": 0.5} if rules[1] is optim.SGD else {}
        groups = [{"params": named[:2]}, {"params": named[2:], "optimizer_class": rules[1], **momentum}]
        stages = [self.scale, SkipNonFinite(), Smooth(), ClipAdaptive(AutoClip(50)), ClipAdaptive(ZClip())]
        self.optimizer = ComposedOptimizer(groups, rules[0], stages=stages, lr=0.125)

    def __del__(self):
        if hasattr(self, "buffers"):
            self.buffers.close()  # its threads would otherwise wait for the garbage collector

    def train(self, steps):
        for step in steps:
            for index, p in enumerate(list(self.model.parameters())[: 4 if step < 3 else 5]):
                values = ((torch.arange(p.numel()) * (step + index + 2)) % 7 - 3).view(
                    p.shape
                ) * self.scale.value
                grad = values.to(p.dtype) if step != 1 else torch.full(p.shape, torch.inf, dtype=p.dtype)
                if isinstance(p, DTensor):
                    grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
                p.grad = grad
            self.optimizer.step()
        return self

    def outcome(self):
        saved = self.optimizer.consolidate_state_dict()
        model = {
            k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in self.model.state_dict().items()
        }
        # The route allocates a stage's state even for the parameters that the stage never looks at.
        state = {
            number: kept
            for number, own in saved["state"].items()
            if (kept := {k: v for k, v in own.items() if not k.startswith("stage.") or v.any()})
        }
        return without_text((model, state, saved["gradkit"]["stages"], saved["param_groups"]))

    def dicts(self, options=None):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer, options=options), strict=True)
        )

    def set(self, dicts, options=None):
        if options and options.broadcast_from_rank0:  # set_state_dict hangs where the dicts are empty
            set_model_state_dict(
                self.model, {k: v.contiguous() for k, v in dicts["model"].items()}, options=options
            )
            set_optimizer_state_dict(self.model, self.optimizer, dicts["optim"], options=options)
        else:
            given = {"model_state_dict": dicts["model"], "optim_state_dict": dicts["optim"]}
            set_state_dict(self.model, self.optimizer, **given, options=options)
        return self

    def load(self, folder, options=None):
        dcp.load(dicts := self.dicts(options), checkpoint_id=folder)
        return self.set(dicts, options)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def without_text(value):
    """A copy that assert_close can compare."""
    return tree_map(lambda leaf: list(leaf.encode()) if isinstance(leaf, str) else copy.deepcopy(leaf), value)
