"""AdamW with each format of its state, beside the 8-bit optimizers of other libraries."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkit.step import FusedAdamW
from gradkit.tools.bench.harness.peak_memory import PeakMemory
from gradkit.tools.bench.harness.workload import ACTIVITY, OURS, Numerics, Workload
from gradkit.tools.bench.torch_private import inner_tensors
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.choices import MasterName, MomentName

Build = Callable[..., Optimizer]

# An eps near the gradients makes an update show their scale. The update is far above bf16's rounding.
OPTIONS: dict[str, Any] = {"lr": 0.5, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}
TOLERANCE, PEER_TOLERANCE = 0.02, 0.05  # of the change, in the 2-norm
CHECKED_STEPS = 3

FORMATS = [
    (MasterName.fp32, MomentName.fp32),
    (MasterName.int16, MomentName.fp32),
    (MasterName.int16, MomentName.bf16),
    (MasterName.int8, MomentName.bf16),
    (MasterName.none, MomentName.bf16),
    (MasterName.int8, MomentName.int8),
    (MasterName.none, MomentName.int8),
]


def formats(case: Case, with_peers: bool = True) -> Workload:
    errors: dict[str, float] = {}
    workload = Workload(f"AdamW on bf16, {case.label}", {}, errors.__getitem__, TOLERANCE, PEER_TOLERANCE)
    contenders: dict[str, Build] = {
        f"{OURS}, {master.value} master, {moment.value} moments": partial(
            FusedAdamW, master_dtype=master.dtype, moment_dtype=moment.dtype
        )
        for master, moment in FORMATS
    }
    if with_peers:
        contenders.update(_installed_peers())
    for name, build in contenders.items():
        ACTIVITY.info("setting up %s", name)
        errors[name] = _error_of(build, case)  # it also loads the code, which is not its memory
        memory = PeakMemory(case.device)
        optimizer = build(_with_gradients(case), **OPTIONS)
        optimizer.step()
        memory.restart_peak()
        optimizer.step()
        if (peak := memory.peak_bytes()) is not None:
            workload.bytes_per_parameter[name] = peak / case.numel
        workload.contenders[name] = optimizer.step
        workload.numerics[name] = Numerics("none", f"{state_bytes(optimizer) / case.numel:.2f} B of state")
    return workload


def state_bytes(optimizer: Optimizer) -> int:
    values = (
        value for own in optimizer.state.values() for value in own.values() if isinstance(value, Tensor)
    )
    storages = (tensor.untyped_storage() for value in values for tensor in inner_tensors(value))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _installed_peers() -> Iterator[tuple[str, Build]]:
    if importlib.util.find_spec("bitsandbytes"):
        yield "bitsandbytes AdamW8bit", importlib.import_module("bitsandbytes.optim").AdamW8bit
    if importlib.util.find_spec("torchao"):
        torchao: Any = importlib.import_module("torchao.optim")
        yield "torchao AdamW8bit", torchao.AdamW8bit


def _with_gradients(case: Case) -> list[nn.Parameter]:
    weights = [
        nn.Parameter(torch.empty(shape, dtype=case.dtype, device=case.device)) for shape in case.shapes
    ]
    for weight in weights:
        weight.grad = torch.empty_like(weight.data.uniform_(-1, 1)).uniform_(-1, 1)
    return weights


def _error_of(build: Build, case: Case) -> float:
    weights = _with_gradients(case)
    start, exact = ([weight.detach().double() for weight in weights] for _ in range(2))
    optimizer, oracle = build(weights, **OPTIONS), torch.optim.AdamW(exact, foreach=False, **OPTIONS)
    for _ in range(CHECKED_STEPS):
        for weight, twin in zip(weights, exact, strict=True):
            assert weight.grad is not None
            twin.grad = weight.grad.uniform_(-1, 1).double()
        optimizer.step()
        oracle.step()
    return _distance(weights, exact) / _distance(start, exact)


def _distance(tensors: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    each = [torch.dist(one.detach().double(), other) for one, other in zip(tensors, exact, strict=True)]
    return float(torch.stack(each).norm())
