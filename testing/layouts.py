"""Gradients laid out over real ranks, beside the whole fp64 values that they stand for."""

import functools
import math
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

from gradkit.core import set_layout


@functools.cache
def device_mesh(**shape):
    """A DeviceMesh on the CPU, made once a rank: each new one costs new process groups."""
    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


def by_rank(*values):
    return values[dist.get_rank()]


def with_grad(grad, dtype=torch.float32, mesh=None, **layout):
    """A parameter of ones that has this gradient, and with `mesh`, this layout."""
    grad = grad if isinstance(grad, Tensor) else torch.tensor(grad, dtype=dtype)
    if isinstance(grad, DTensor):
        parameter = nn.Parameter(like(grad, torch.ones_like(grad.to_local())))
    else:
        parameter = nn.Parameter(torch.ones(grad.shape, dtype=grad.dtype, device=grad.device))
    parameter.grad = grad
    if mesh is not None:
        set_layout(parameter, mesh, **layout)
    return parameter


def like(model, local):
    return DTensor.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def placed(values, mesh, *placements, shape=None, dtype=torch.float32):
    """A DTensor of this rank's `values`. Uneven shards need the whole `shape`."""
    local = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    stride = None if shape is None else torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=shape and torch.Size(shape), stride=stride)


def exact_norm(tensors, p=2.0):
    sizes = [tensor.detach().to(torch.complex128).abs().flatten() for tensor in tensors]
    sizes = torch.cat([*sizes, torch.zeros(0, dtype=torch.float64)])
    return torch.linalg.vector_norm(sizes, p).item() if len(sizes) else 0.0


class Drawn(NamedTuple):
    parameter: nn.Parameter | None  # None on the pipeline stages that lack it
    weight: Tensor  # whole
    grad: Tensor | None  # whole and summed, in fp64; None if no rank has one
    local: Tensor | None  # this rank's gradient as drawn, in fp64
    cut: object  # takes a whole tensor to this rank's part of it
    partial_ranks: list  # for each axis over which the gradient is partial: its group, and "sum" or "avg"

    def gradient_now(self):
        """This rank's part of the gradient in fp64, summed if it is partial."""
        grad = self.parameter.grad
        grad = (
            self.cut(self.weight) * 0
            if grad is None
            else grad.to_local()
            if isinstance(grad, DTensor)
            else grad
        )
        grad = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float64), copy=True).contiguous()
        for group, reduction in self.partial_ranks:
            dist.all_reduce(grad, group=group)
            grad /= group.size() if reduction == "avg" else 1
        return grad


REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
WORLDS = ({"dp": 4}, {"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}, {"dp": 2, "pp": 2}, {"pp": 4, "tp": 1})


def draw_model(seed, dtypes=(*REAL, torch.complex64), worlds=WORLDS):
    """A mesh of 4 ranks and some parameters on it. All ranks draw the same, and keep their own parts."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    world = device_mesh(**rng.choice(worlds))
    return world, [_draw(rng, generator, world, rng.choice(dtypes)) for _ in range(rng.randint(1, 7))]


def _draw(rng, generator, world, dtype):
    mesh, axes, stage = _draw_mesh(rng, world)
    shape = [rng.choice([0, 1, 2, 3, 3, 5, 7, 8, 8]) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
    roles = {
        axis: rng.choice(["copy", "sum", "avg", *range(len(shape)), *range(len(shape))]) for axis in axes
    }
    is_dtensor = rng.random() < 0.5
    if not is_dtensor or {"sum", "avg"} <= set(roles.values()):  # a DTensor takes one kind of Partial
        roles = {axis: "sum" if role == "avg" else role for axis, role in roles.items()}
    partial = [axis for axis, role in roles.items() if role in ("sum", "avg")]
    cut = functools.partial(_cut, mesh, {axis: role for axis, role in roles.items() if isinstance(role, int)})

    def values(*size):
        return torch.randn(size, generator=generator, dtype=torch.promote_types(dtype, torch.float32)).to(
            dtype
        )

    count, index = 1, 0
    for axis in partial:
        count, index = count * mesh[axis].size(), index * mesh[axis].size() + mesh.get_local_rank(axis)
    weight, parts = values(*shape), values(count, *shape)
    present = [rng.random() < 0.8 for _ in range(count)]
    wide = parts.to(torch.promote_types(dtype, torch.float64))
    divisor = math.prod(mesh[axis].size() for axis in partial if roles[axis] == "avg")
    grad = wide[present].sum(0) / divisor if any(present) else None
    storage = rng.choice(["contiguous", "transposed", "gaps", "contiguous" if is_dtensor else "sparse"])
    groups = [(mesh.get_group(axis), roles[axis]) for axis in partial]
    if stage is not None and stage != world.get_local_rank("pp"):
        return Drawn(None, weight, grad, None, cut, groups)

    wrap = functools.partial(_distribute, mesh, roles, shape) if is_dtensor else lambda local: local
    parameter = nn.Parameter(wrap(cut(weight).clone()))
    if not is_dtensor:
        dims = {axis: role for axis, role in roles.items() if isinstance(role, int)}
        set_layout(parameter, mesh, sharded=dims, partial=tuple(partial))
    if stage is None and "pp" in world.mesh_dim_names:
        _tie(parameter, world, roles, partial)
    if present[index]:
        parameter.grad = wrap(_stored(cut(parts[index]), storage))
    return Drawn(parameter, weight, grad, cut(wide[index]) if present[index] else None, cut, groups)


def _draw_mesh(rng, world):
    """A mesh, the axes of it that a tensor uses, and its pipeline stage: None for all of them."""
    if "pp" in world.mesh_dim_names:
        axes = [axis for axis in world.mesh_dim_names if axis != "pp"]
        return world[axes[0]], axes, rng.choice([None, 0, 0, 1, 1])
    # As an expert mesh does, these name the same ranks differently.
    mesh = rng.choice([world, device_mesh(ep=2, edp=2), device_mesh(all=4)])
    if rng.random() < 0.3:
        mesh = mesh[rng.choice(mesh.mesh_dim_names)]
    return mesh, mesh.mesh_dim_names, None


def _tie(parameter, world, roles, partial):
    dims = {axis: role for axis, role in roles.items() if isinstance(role, int)}
    layout = {} if isinstance(parameter, DTensor) else {"sharded": dims, "partial": tuple(partial)}
    set_layout(parameter, world, tied="pp", **layout)


def _cut(mesh, dims, whole):
    for axis, dim in dims.items():
        length = -(-whole.shape[dim] // mesh[axis].size())
        start = min(length * mesh.get_local_rank(axis), whole.shape[dim])
        whole = whole.narrow(dim, start, min(length, whole.shape[dim] - start))
    return whole


def _distribute(mesh, roles, shape, local):
    kinds = {"copy": Replicate(), "sum": Partial("sum"), "avg": Partial("avg")}
    placements = [Shard(role) if isinstance(role, int) else kinds[role] for role in roles.values()]
    return placed(local, mesh, *placements, shape=shape)


def _stored(values, storage):
    if storage == "sparse" and values.dim():
        return values.to_sparse(1)
    if storage == "gaps":
        return torch.stack([values, torch.full_like(values, math.nan)], -1)[..., 0]
    if storage == "transposed" and values.dim() > 1:
        return values.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
    return values.clone()
