"""Refusing a pipeline schedule that would divide `.grad` while the gradients lie in buffers.

torch offers no hook, and the buffers' own come too late: a rank that raises in the middle of a schedule
leaves its neighbours waiting, and zero-bubble schedules fire none on most stages. So two of torch's methods
are wrapped. Neither changes anything for stages without buffers.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from gradkit.core import StateError
from gradkit.core.internal import stores_of
from gradkit.grad_buffers.torch_private import (
    CHECKS_INPUTS,
    gradient_divisor,
    local_stages,
    pipeline_classes,
    runs_backward,
)

attached: "weakref.WeakSet[Any]" = weakref.WeakSet()  # schedules
divided_by: dict[int, int] = {}  # by the id of each stage that an attached one is running: the product so far


def watch_schedules() -> None:
    if dist.is_available() and dist.is_initialized():  # a pipeline needs that, and the import takes a while
        _wrap_methods()


@functools.cache
def _wrap_methods() -> None:
    schedule_class, stage_class = pipeline_classes()
    check_inputs, scale_grads = getattr(schedule_class, CHECKS_INPUTS), stage_class.scale_grads

    @functools.wraps(check_inputs)
    def checking_schedule(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        if schedule not in attached and runs_backward(schedule):
            _check(local_stages(schedule), gradient_divisor(schedule))
        return check_inputs(schedule, *args, **kwargs)

    @functools.wraps(scale_grads)
    def checking_stage(stage: Any, grad_scale_factor: int) -> None:
        if id(stage) in divided_by:
            divided_by[id(stage)] *= grad_scale_factor
        elif stage.has_backward:  # a user's own schedule
            _check([stage], grad_scale_factor)
        scale_grads(stage, grad_scale_factor)

    setattr(schedule_class, CHECKS_INPUTS, checking_schedule)
    stage_class.scale_grads = checking_stage


def _check(stages: list[Any], divisor: int) -> None:
    if divisor != 1 and any(stores_of(stage.submod.parameters()) for stage in stages):
        raise StateError(
            f"This pipeline schedule divides `.grad` by {divisor}, but gradient buffers drain `.grad`, so "
            f"the gradients would be {divisor} times too large. Call "
            "gradkit.grad_buffers.attach_schedule(schedule) first, or give the schedule scale_grads=False "
            f"and the buffers scale=1/{divisor}."
        )
