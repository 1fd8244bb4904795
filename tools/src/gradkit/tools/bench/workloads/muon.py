"""Muon on a transformer's matrices, sharded by rows as under FSDP2, beside torchtitan's and torch's."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import Optimizer

from gradkit.step import Muon
from gradkit.tools.bench.harness.peak_memory import PeakMemory
from gradkit.tools.bench.harness.workload import OURS, Numerics, Workload, worst
from gradkit.tools.bench.peers.trainer import whole
from gradkit.tools.bench.torch_private import collectives_so_far

Named = list[tuple[str, nn.Parameter]]

LR, DECAY, MOMENTUM = 0.02, 0.5, 0.5  # each large enough for a mistake in it to show
OPTIONS: dict[str, Any] = {"lr": LR, "weight_decay": DECAY, "momentum": MOMENTUM}
TOLERANCE = 0.04  # of a matrix's change. A bf16 iteration is off by 1 to 2%.
CHECKED_STEPS = 2


def transformer(width: int, layers: int, device: torch.device) -> Workload:
    shapes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)]
    numel = layers * 12 * width**2
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))

    def random(*key: int) -> Tensor:
        """Layers repeat, so that one of them is the whole answer."""
        generator = torch.Generator().manual_seed(hash(key))
        return (torch.randn(shapes[key[0]], generator=generator) / math.sqrt(width)).to(device)

    def sharded(*key: int) -> Tensor:
        return distribute_tensor(random(*key), mesh, [Shard(0)], src_data_rank=None)

    exact = [
        _exact(random(at), [random(at, step) for step in range(CHECKED_STEPS)]) for at in range(len(shapes))
    ]

    def error_of(weight: Tensor, at: int) -> float:
        return float(
            torch.dist(whole(weight).double(), exact[at]) / torch.dist(random(at).double(), exact[at])
        )

    errors: dict[str, float] = {}
    label = f"Muon, {layers} layers of width {width}: {numel / 1e6:.1f}M parameters"
    workload = Workload(label, {}, errors.__getitem__, TOLERANCE, TOLERANCE)
    for name, build in _contenders().items():
        build([("0.0", nn.Parameter(sharded(0)))], 1)  # its code is not its memory
        memory = PeakMemory(device)
        places = [(layer, at) for layer in range(layers) for at in range(len(shapes))]
        named = [(f"{layer}.{at}", nn.Parameter(sharded(at))) for layer, at in places]
        optimizer = build(named, layers)
        for step in range(CHECKED_STEPS):
            for (_, weight), (_, at) in zip(named, places, strict=True):
                weight.grad = sharded(at, step)
            memory.restart_peak()
            before = collectives_so_far(device)
            optimizer.step()
        workload.collectives[name] = collectives_so_far(device) - before
        if (peak := memory.peak_bytes()) is not None:
            workload.bytes_per_parameter[name] = peak / numel
        errors[name] = worst(
            *(error_of(weight, at) for (_, weight), (_, at) in zip(named, places, strict=True))
        )
        workload.contenders[name] = optimizer.step
        workload.numerics[name] = Numerics("bf16", "fp32 weights and momentum, bf16 products")
    return workload


def _contenders() -> dict[str, Callable[[Named, int], Optimizer]]:
    """Both peers multiply only in bf16."""
    titan = {"torchtitan's DistMuon": _dist_muon} if importlib.util.find_spec("torchtitan") else {}
    return {
        OURS: lambda named, _: Muon(named, matmul_dtype=torch.bfloat16, **OPTIONS),
        **titan,
        "torch's Muon on DTensors": lambda named, _: torch.optim.Muon(named, **OPTIONS),
    }


def _dist_muon(named: Named, layers: int) -> Optimizer:
    """An owner for each matrix, and a bucket for each layer."""
    flex = _flex_shard()
    layout = flex.ComputeLayout(shardings_by_mesh_axis={"dp": flex.Owned()}, compute_dtype=torch.bfloat16)
    optimizer: Optimizer = flex.DistMuon(
        [{"params": [weight for _, weight in named], "param_names": [name for name, _ in named]}],
        compute_sharding_by_fqn={name: layout for name, _ in named},
        bucket_configs=[flex.BucketConfig((f"{layer}.*",)) for layer in range(layers)],
        **OPTIONS,
    )
    return optimizer


def _flex_shard() -> Any:
    """That package needs only torch, and those around it a dozen libraries. So it gets another parent."""
    spec: Any = importlib.util.find_spec("torchtitan")
    name = "gradkit_torchtitan_distributed"
    parent = sys.modules.setdefault(name, ModuleType(name))
    parent.__path__ = [str(Path(spec.origin).parent / "distributed")]
    return importlib.import_module(f"{name}.flex_shard")


def _exact(weight: Tensor, grads: list[Tensor]) -> Tensor:
    weight, momentum = weight.double(), torch.zeros_like(weight, dtype=torch.float64)
    rows, columns = weight.shape
    for grad in map(Tensor.double, grads):
        direction = grad.lerp(momentum.lerp_(grad, 1 - MOMENTUM), MOMENTUM)
        matrix = (direction.T if rows > columns else direction) / direction.norm()
        for _ in range(5):
            gram = matrix @ matrix.T
            matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
        update = (matrix.T if rows > columns else matrix) * math.sqrt(max(1, rows / columns))
        weight = weight * (1 - LR * DECAY) - LR * update
    return weight
