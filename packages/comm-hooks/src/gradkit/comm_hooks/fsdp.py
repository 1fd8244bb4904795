"""gradkit's transport under FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.comm_hooks.quantized import Feedback
from gradkit.comm_hooks.reducing import shared_transport
from gradkit.comm_hooks.torch_private import premultiplier
from gradkit.core import ArgumentError
from gradkit.core.internal import Team, WireLike, as_wire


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
    feedback = Feedback()
    for index, module in enumerate(modules):
        module.set_custom_reduce_scatter(_ReduceScatter(wire, feedback, index))  # type: ignore[arg-type]


class _ReduceScatter:
    def __init__(self, wire: WireLike, feedback: Feedback, index: int) -> None:
        self._wire, self._feedback, self._index = wire, feedback, index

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
        feeds_back = transport.wire.error_feedback
        residuals = self._feedback.residuals(self._index) if feeds_back else None
        reduction = transport.reduce_scatter(
            output_tensor, input_tensor, scale=_scale(op, group), residuals=residuals, squares=feeds_back
        )
        reduction.wait()  # on a GPU this is FSDP's own side stream
        if feeds_back:
            self._feedback.record(self._index, reduction, Team.of(group))


def _scale(op: Any, group: dist.ProcessGroup) -> float:
    if op == dist.ReduceOp.SUM:
        return 1.0
    return 1 / group.size() if op == dist.ReduceOp.AVG else float(premultiplier(op))
