"""gradkit's transport under FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.comm_hooks.buckets import shared_transport
from gradkit.comm_hooks.torch_private import premultiplier
from gradkit.core.agreement import gather_values
from gradkit.core.team import Team
from gradkit.core.transport.wires import Residuals, WireLike, as_wire, clear_residuals_if
from gradkit.kernels.errors import ArgumentError


def compress_fsdp(model: torch.nn.Module, wire: WireLike = torch.bfloat16) -> None:
    """Makes every `fully_shard` module of `model` reduce-scatter over `wire`, with fp32 sums.

    Set FSDP's `reduce_dtype` to float32: it casts to that first, and the sum is stored in it. The all-reduce
    between HSDP's replicas is FSDP's own, and stays as it is.
    """
    from torch.distributed.fsdp import FSDPModule

    as_wire(wire, torch.float32)
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ArgumentError("The model has no FSDP2 module. Call fully_shard first, then compress_fsdp.")
    overflows = _Overflows()
    for module in modules:
        module.set_custom_reduce_scatter(_ReduceScatter(wire, overflows))  # type: ignore[arg-type]


class _Overflows:
    """How many reductions of the model were not finite, counted on the device and alike on all ranks."""

    count: Tensor | None = None

    def record(self, group: dist.ProcessGroup, squares: Tensor) -> None:
        overflowed = ~gather_values(Team.of(group), squares).sum().isfinite()
        self.count = overflowed.long() if self.count is None else self.count + overflowed


class _ReduceScatter:
    def __init__(self, wire: WireLike, overflows: _Overflows) -> None:
        self._wire, self._overflows, self._residuals = wire, overflows, Residuals()
        self._overflows_seen: Tensor | int = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        transport = shared_transport(group, input_tensor, self._wire)
        if self._overflows.count is not None:
            clear_residuals_if(self._overflows.count != self._overflows_seen, [self._residuals])
            self._overflows_seen = self._overflows.count
        pending = transport.reduce_scatter(
            output_tensor, input_tensor, scale=_scale(op, group), residuals=self._residuals
        )
        squares = pending.wait()  # on a GPU this is FSDP's own side stream
        if transport.wire.error_feedback and squares is not None:
            self._overflows.record(group, squares)


def _scale(op: Any, group: dist.ProcessGroup) -> float:
    if op == dist.ReduceOp.SUM:
        return 1.0
    return 1 / group.size() if op == dist.ReduceOp.AVG else float(premultiplier(op))
