"""Reducing in place of a DistributedDataParallel, which then keeps no gradients and sends none."""

import weakref
from collections.abc import Sequence
from typing import Any

from gradkit.core import ArgumentError
from gradkit.grad_buffers.reduce.intake import Intake
from gradkit.grad_buffers.torch_private import (
    check_reducer_can_stop,
    communication_hook_of,
    is_idle,
    reduces_outside_reducer,
    restart_reducer,
    stop_reducer,
)

_served = weakref.WeakKeyDictionary[Any, list[weakref.ref[Intake]]]()  # by DDP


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


def take_over(ddp: Any, intakes: Sequence[Intake]) -> None:
    """From now on, a backward syncs if the DDP's forward before it was outside `no_sync`."""
    if not is_idle(ddp):
        served = _served[ddp] = []

        def on_syncing_forward() -> None:
            for intake in filter(None, (reference() for reference in served)):
                intake.sync_next_backward()

        stop_reducer(ddp, on_syncing_forward)
    for intake in intakes:
        if weakref.ref(intake) not in _served[ddp]:
            _served[ddp].append(weakref.ref(intake))
        intake.is_under_ddp = True


def give_back(intake: Intake) -> None:
    """Any DDP that it has taken over reduces again."""
    for ddp, served in list(_served.items()):
        if intake in (intakes := [reference() for reference in served]):
            del _served[ddp]
            restart_reducer(ddp)
            for each in filter(None, intakes):
                each.is_under_ddp = False
