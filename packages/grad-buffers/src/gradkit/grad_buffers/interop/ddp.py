"""Reducing in place of a DistributedDataParallel, which then keeps no gradients and sends none."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradkit.core import ArgumentError
from gradkit.core.internal import Team
from gradkit.grad_buffers.grad.backward import Backward
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    backward_id,
    before_other_hooks,
    check_reducer_can_stop,
    communication_hook_of,
    is_idle,
    reduces_outside_reducer,
    restart_reducer,
    running_ddp,
    stop_reducer,
)
from gradkit.grad_buffers.weights.forward_overlap import Hook
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers
from gradkit.kernels.internal import never_traced

_served = weakref.WeakKeyDictionary[Any, weakref.WeakSet[Backward]]()  # by DDP


def ddps_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def check_can_take_over(ddp: Any) -> None:
    check_reducer_can_stop(ddp)
    hook = None if is_idle(ddp) else communication_hook_of(ddp)
    if hook not in (None, "fp32_accum_hook"):
        raise ArgumentError(
            f"This DDP has the communication hook {hook}, which the buffers would replace. Drop the hook: "
            "wire=torch.bfloat16 or torch.int8 compresses the gradients."
        )
    if reduces_outside_reducer(ddp):
        raise ArgumentError(
            "This DDP reduces or steps in hooks of its own: it has Dynamo's python_reducer, delayed "
            "parameters or optimizers in backward. Drop that option, or drop DDP: the buffers reduce on "
            "their own."
        )


def take_over(ddp: Any, backward: Backward) -> None:
    """From now on, a backward syncs if the DDP's forward before it was outside `no_sync`."""
    if not is_idle(ddp):
        served = _served[ddp] = weakref.WeakSet()

        def on_syncing_forward() -> None:
            for each in served:
                each.ddp_syncs = True

        stop_reducer(ddp, on_syncing_forward)
    _served[ddp].add(backward)
    backward.is_under_ddp = True


def give_back(backward: Backward) -> None:
    """Any DDP that it has taken over reduces again."""
    for ddp, served in list(_served.items()):
        if backward in served:
            del _served[ddp]
            restart_reducer(ddp)
            for each in served:
                each.is_under_ddp = False


def answer_hook(bucket: Any, backwards: Sequence[Backward]) -> Future[Tensor]:
    """For a DDP that the buffers have not found in a forward, so that its reducer still runs."""
    if (parameter := _first_unserved(bucket.parameters(), backwards)) is not None:
        raise ArgumentError(
            f"DDP has a parameter of shape {tuple(parameter.shape)} that is in none of the hook's "
            "buffers, so nothing would reduce it. Build the buffers from the whole model."
        )
    for backward in backwards:
        backward.sync_this_backward()
    untouched: Future[Tensor] = Future()
    untouched.set_result(bucket.buffer())
    return untouched


class BeforeForward:
    """A hook that finds a DDP around the model, or else broadcasts module buffers as DDP would."""

    def __init__(self, backward: Backward, module_buffers: ModuleBuffers, find: "_Find") -> None:
        """`find` gives those of all buffers that hold any of some parameters."""
        self._backward, self._module_buffers, self._find = backward, module_buffers, find
        self._members, self._is_inside = backward.reduction.members, False
        root, modules = self._members.root, []
        if root is not None and dist.is_available() and dist.is_initialized():
            modules = [] if isinstance(root, torch.jit.ScriptModule) else [root]
            modules += [ddp for ddp in ddps_in(root) if ddp is not root]
        hook = _Unsaved(self._run)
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
                self._take_over_found(ddp)
            if module is not self._members.root or not self._module_buffers.are_followed:
                return
            if is_training:
                self._module_buffers.before_training(self._backward.syncing)
            else:
                self._module_buffers.before_evaluation()

    def _take_over_found(self, ddp: Any) -> None:
        trained = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
        found = self._find(trained)
        if self not in found or _first_unserved(trained, [each._backward for each in found]) is not None:
            return  # then its first backward says what is wrong
        check_can_take_over(ddp)
        for each in found:
            team = each._backward.reduction.settings.reducing_team
            if not each._backward.is_hooked_into_ddp and team != Team.of(ddp.process_group):
                raise ArgumentError(
                    f"The model is under a DDP over {Team.of(ddp.process_group)}, and its buffers reduce "
                    f"over {team}. Give compose() the wrapped model."
                )
            each._module_buffers.leave_to_ddp(ddp.broadcast_buffers)
        for each in found:
            take_over(ddp, each._backward)


_Find = Callable[[Iterable[Tensor]], list[BeforeForward]]


class _Unsaved(Hook):
    """A pickled model must load without gradkit. Looking up a hook's arguments in `{}` gives them back."""

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return getattr, ({}, "get")

    def __deepcopy__(self, memo: object) -> "_Unsaved":
        return _Unsaved()


def _first_unserved(parameters: Iterable[Tensor], backwards: Sequence[Backward]) -> Tensor | None:
    return next((p for p in parameters if not any(b.reduction.members.serve(p) for b in backwards)), None)
