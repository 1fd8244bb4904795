"""The transport, the hooks and the distributed clip beside torch's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from gradkit.clip import clip_grad_norm_
from gradkit.comm_hooks import allreduce_hook, bf16_hook, fp16_hook
from gradkit.core import Residuals, Transport
from gradkit.core.internal import all_gather_single, reduce_scatter_single
from gradkit.tools.bench.harness.workload import OURS, Run, Workload, relative_error

_WIRES = {OURS: None, f"{OURS}, bf16 wire": torch.bfloat16, f"{OURS}, int8 wire": torch.int8}
_LOSSY = dict.fromkeys(list(_WIRES)[1:], 0.012)  # two hops
_DTENSORS = 300


class _Values:
    """`rank + 1` times a pattern, so every rank knows the mean. It stands in for DDP's bucket too."""

    def __init__(self, megabytes: float, device: torch.device) -> None:
        self.ranks, self.label, self.device = dist.get_world_size(), f"{megabytes:g} MB of fp32", device
        row = max(1, int(megabytes * 2**20) // 4 // self.ranks)
        generator = torch.Generator().manual_seed(0)
        self.pattern = torch.rand(self.ranks * row, generator=generator).to(device)
        self.flat = torch.empty_like(self.pattern)

    def refill(self) -> None:
        torch.mul(self.pattern, dist.get_rank() + 1, out=self.flat)

    def buffer(self) -> Tensor:
        return self.flat

    def mean(self) -> Tensor:
        return self.pattern.double() * (self.ranks + 1) / 2

    def workload(
        self, name: str, contenders: dict[str, Run], out: Tensor, expected: Tensor, tolerance: float
    ) -> Workload:
        def error_of(contender: str) -> float:
            out.zero_()
            self.refill()
            contenders[contender]()
            return relative_error([out], [expected])

        label, nbytes = f"{name}, {self.label}", self.flat.nbytes
        return Workload(
            label, contenders, error_of, tolerance, lossy=_LOSSY, nbytes=nbytes, before=self.refill
        )


def _over_each_wire(values: _Values, call: Callable[[Transport, Residuals], Any]) -> dict[str, Run]:
    def contender(transport: Transport, residuals: Residuals) -> Run:
        return lambda: call(transport, residuals).wait()

    return {
        name: contender(Transport(None, values.device, wire=wire), Residuals())
        for name, wire in _WIRES.items()
    }


def reduce_scatter(megabytes: float, device: torch.device) -> Workload:
    values = _Values(megabytes, device)
    out = torch.empty(len(values.flat) // values.ranks, device=device)
    contenders = _over_each_wire(
        values, lambda t, residuals: t.reduce_scatter(out, values.flat, residuals=residuals)
    )
    contenders["torch"] = lambda: reduce_scatter_single(out, values.flat, _world())
    expected = values.mean().view(values.ranks, -1)[dist.get_rank()] * values.ranks
    return values.workload("reduce-scatter", contenders, out, expected, 1e-6)


def all_reduce(megabytes: float, device: torch.device) -> Workload:
    values = _Values(megabytes, device)
    contenders = _over_each_wire(values, lambda t, residuals: t.all_reduce(values.flat, residuals=residuals))
    contenders["torch"] = lambda: dist.all_reduce(values.flat)
    return values.workload("all-reduce", contenders, values.flat, values.mean() * values.ranks, 1e-6)


def all_gather(megabytes: float, device: torch.device) -> Workload:
    values, transport = _Values(megabytes, device), Transport(None, device)
    own = values.flat.view(values.ranks, -1)[dist.get_rank()]
    contenders: dict[str, Run] = {
        OURS: lambda: transport.all_gather(values.flat).wait(),
        "torch": lambda: all_gather_single(values.flat, own, _world()),
    }
    senders = torch.arange(1, values.ranks + 1, device=device).repeat_interleave(len(own))
    return values.workload("all-gather", contenders, values.flat, values.pattern.double() * senders, 1e-7)


def _hooks(name: str, ours: Any, theirs: Any, tolerance: float) -> Callable[[float, torch.device], Workload]:
    def build(megabytes: float, device: torch.device) -> Workload:
        values = _Values(megabytes, device)
        contenders: dict[str, Run] = {
            OURS: lambda: ours(None, values).wait(),
            f"torch's {theirs.__name__}": lambda: theirs(None, values).wait(),
        }
        return values.workload(name, contenders, values.flat, values.mean(), tolerance)

    return build


def clip_dtensors(_: float, device: torch.device) -> Workload:
    mesh, parameters = init_device_mesh(device.type, (dist.get_world_size(),)), []
    for _ in range(_DTENSORS):
        parameter = torch.nn.Parameter(
            distribute_tensor(torch.zeros(64, 64), mesh, [Shard(0)], src_data_rank=None)
        )
        parameter.grad = torch.ones_like(parameter)
        parameters.append(parameter)
    grads: list[Tensor] = [parameter.grad.to_local() for parameter in parameters]  # type: ignore[union-attr]
    contenders: dict[str, Run] = {
        OURS: lambda: clip_grad_norm_(parameters, 1.0),
        "torch, foreach": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True),
    }

    def refill() -> None:
        for grad in grads:
            grad.fill_(1.0)

    def error_of(contender: str) -> float:
        refill()
        contenders[contender]()
        return relative_error(
            grads, [torch.full_like(g, (_DTENSORS * 64 * 64) ** -0.5).double() for g in grads]
        )

    return Workload(
        f"clip_grad_norm_, {_DTENSORS} DTensors of 64x64", contenders, error_of, 1e-6, before=refill
    )


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


WORKLOADS: dict[str, Callable[[float, torch.device], Workload]] = {
    "reduce-scatter": reduce_scatter,
    "all-reduce": all_reduce,
    "all-gather": all_gather,
    "allreduce-hook": _hooks("allreduce_hook", allreduce_hook, default_hooks.allreduce_hook, 1e-6),
    "bf16-hook": _hooks("bf16_hook", bf16_hook, default_hooks.bf16_compress_hook, 2**-7),
    "fp16-hook": _hooks("fp16_hook", fp16_hook, default_hooks.fp16_compress_hook, 2**-10),
    "clip-dtensors": clip_dtensors,
}
