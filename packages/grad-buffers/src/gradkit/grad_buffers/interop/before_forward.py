"""The hook before the model's forward: it finds a DDP around the model, or does for module buffers as DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.core import ArgumentError
from gradkit.core.internal import Team, stores_of
from gradkit.grad_buffers.interop.ddp import check_can_take_over, take_over
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.reduce.intake import Intake
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    backward_id,
    before_other_hooks,
    is_idle,
    running_ddp,
)
from gradkit.grad_buffers.weights.forward_overlap import Hook
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers
from gradkit.kernels.internal import never_traced


class BeforeForward:
    def __init__(self, members: Members, intake: Intake, module_buffers: ModuleBuffers) -> None:
        self._intake, self._module_buffers = intake, module_buffers
        root, modules = members.root, []
        if root is not None and dist.is_available() and dist.is_initialized():
            modules = [] if isinstance(root, torch.jit.ScriptModule) else [root]
            modules += [ddp for ddp in ddps_in(root) if ddp is not root]
        self._is_inside = False
        self._members, hook = members, _Unsaved(self._run)
        self._handles = [before_other_hooks(module, hook) for module in modules]

    def remove_if_needless(self) -> None:
        """Once a backward has shown how the model is run. Some code, such as TorchScript, takes no hooks."""
        if not self._module_buffers.are_followed:
            self.remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @contextmanager
    def as_one_forward(self) -> Iterator[None]:
        """For a framework whose DDP would wrap another method, which may call `forward` or not."""
        root = self._members.root
        assert root is not None
        self._run(root, False)
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    @never_traced
    def _run(self, module: nn.Module, _: bool) -> None:
        if self._is_inside or backward_id() != NO_BACKWARD:  # or a checkpoint's second forward
            return
        is_training = torch.is_grad_enabled() and module.training
        ddp = module if isinstance(module, DistributedDataParallel) else running_ddp()
        with torch.inference_mode(False), torch.no_grad():
            if ddp is not None and not is_idle(ddp):
                _take_over_found(ddp, self._intake)
            if module is not self._members.root or not self._module_buffers.are_followed:
                return
            if is_training:
                self._module_buffers.before_training(self._intake.syncing)
            else:
                self._module_buffers.before_evaluation()


class _Unsaved(Hook):
    """A pickled model must load without gradkit. Looking up a hook's arguments in `{}` gives them back."""

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return getattr, ({}, "get")

    def __deepcopy__(self, memo: object) -> "_Unsaved":
        return _Unsaved()


def ddps_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _take_over_found(ddp: Any, intake: Intake) -> None:
    trained = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
    stores: list[Any] = stores_of(trained)
    intakes = [store.intake for store in stores]
    if intake not in intakes or not all(any(each.serves(p) for each in intakes) for p in trained):
        return  # then its first backward says what is wrong
    check_can_take_over(ddp)
    for store in stores:
        if not store.intake.is_hooked_into_ddp and store.reducing_team != Team.of(ddp.process_group):
            raise ArgumentError(
                f"The model is under a DDP over {Team.of(ddp.process_group)}, and its buffers reduce over "
                f"{store.reducing_team}. Give compose() the wrapped model."
            )
        store.module_buffers.leave_to_ddp(ddp.broadcast_buffers)
    take_over(ddp, intakes)
