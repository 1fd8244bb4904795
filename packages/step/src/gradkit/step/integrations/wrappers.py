"""The DDP or FSDP2 that a model may already be under."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, stores_of
from gradkit.grad_buffers.internal import check_can_take_over, ddps_in
from gradkit.kernels.internal import never_traced
from gradkit.step.torch_private import ignored_by_ddp


class Wrappers:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.fsdp = model, fsdp_modules(model)
        self.ddp = ddps_in(model)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self.ddp[0].process_group if self.ddp else None

    def check(self, optimizer: Optimizer, of_model: Collection[int], buffer_options: Sequence[str]) -> None:
        """`of_model` are the ids of the model's parameters."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and _modules(self._model, fsdp.FullyShardedDataParallel):
            raise ArgumentError("FullyShardedDataParallel is not supported. Use FSDP2's fully_shard.")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        is_stale = self.fsdp and any(not is_dtensor(p) and id(p) not in of_model for p in parameters)
        # A further optimizer may train only what is outside the model.
        is_further = self.fsdp or stores_of(self._model.parameters())
        if parameters and (is_stale or not (is_further or any(id(p) in of_model for p in parameters))):
            raise ArgumentError(
                "The optimizer's parameters are not those of this model. Build the optimizer after anything "
                "that replaces them, such as fully_shard, and register any other one in the model. If they "
                "are your own fp32 copies, drop those: compose() keeps masters of 16-bit weights."
            )
        if self.fsdp and buffer_options:
            raise ArgumentError(
                f"FSDP2 already shards and reduces, so there are no buffers to take {buffer_options[0]}. "
                "Leave it out. gradkit.comm_hooks.compress_fsdp gives FSDP2 a narrow wire."
            )
        for ddp in self.ddp:
            check_can_take_over(ddp)
        if ignored := sorted(
            {*ignored_by_ddp(self._model)}.union(*(d.parameters_to_ignore for d in self.ddp))
        ):
            raise ArgumentError(
                f"The model keeps {ignored} from DDP, and the buffers would reduce them. Build GradBuffers "
                "yourself, from only the other parameters."
            )
        if len({ddp.process_group for ddp in self.ddp}) > 1:
            raise ArgumentError("The model's DDPs have different process groups. Build GradBuffers for each.")

    def no_syncs(self) -> list[Callable[[], Any]]:
        """As in torch, an optimizer does not keep its model alive."""
        if self.fsdp:
            return [functools.partial(_without_fsdp_sync, weakref.WeakSet(self.fsdp))]
        return [functools.partial(_without_ddp_sync, weakref.ref(ddp)) for ddp in self.ddp]


def fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # which takes a second to import
    return _modules(model, fsdp.FSDPModule) if fsdp else []


def _modules(model: nn.Module, kind: type) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def _without_ddp_sync(reference: Callable[[], Any]) -> Any:
    return contextlib.nullcontext() if (ddp := reference()) is None else ddp.no_sync()


@contextlib.contextmanager
@never_traced
def _without_fsdp_sync(modules: Collection[Any]) -> Iterator[None]:
    for module in modules:
        module.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for module in modules:
            module.set_requires_gradient_sync(True, recurse=False)
