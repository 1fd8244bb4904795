"""The private names of torch that this package uses."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.kernels.internal import untraced

NO_BACKWARD = -1


def direct_contents(module: nn.Module) -> list[object]:
    """A module's own parameters and children, at a small part of the cost of the public generators."""
    return [*module._parameters.values(), *module._modules.values()]


def pickled_attributes(tensor: Tensor) -> Any:
    """What pickling saves beside the values: a dictionary, or a pair of that and the slots."""
    return torch._utils._get_obj_state(tensor)


def parameters_of_tolerant_ddp() -> list[Tensor]:
    """Those of each running DDP that allows unused ones. torch keeps no list, so this searches memory.

    It misses one that `gc.freeze()` hides. That DDP then wastes its traffic, and the gradients stay right.
    """
    classes = [nn.parallel.DistributedDataParallel, *nn.parallel.DistributedDataParallel.__subclasses__()]
    wrappers = [vars(found) for found in gc.get_referrers(*classes) if type(found) in classes]
    tolerant = (ddp for ddp in wrappers if ddp.get("find_unused_parameters") or ddp.get("static_graph"))
    return [
        parameter for ddp in tolerant if ddp.get("_lazy_init_ran") for parameter in ddp["_module_parameters"]
    ]


# Tells apart backward passes, and the inner passes that reentrant checkpointing starts.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def after_this_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the running pass ends, after the callbacks queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(untraced(callback))


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the user's own `backward()` ends, even if called from an inner pass."""

    def at_end() -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

        @untraced
        def back_outside(*_: object) -> None:
            handle.remove()
            after_outermost_backward(callback)

        handle = enclosing.register_hook(back_outside)

    after_this_backward(at_end)


def backward_reaches(parameter: Tensor) -> bool:
    """Whether the running pass leads to the parameter. It does not see into reentrant checkpoints."""
    if not parameter.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    return bool(torch._C._will_engine_execute_node(node))


def has_own_step_hooks(optimizer: torch.optim.Optimizer) -> tuple[bool, bool]:
    """Whether some run before its step, and whether some run after."""
    return bool(optimizer._optimizer_step_pre_hooks), bool(optimizer._optimizer_step_post_hooks)


# torch.distributed.pipelining has no public base classes, and no hooks.

RUNS_MICROBATCHES = "_step_microbatches"  # the method of a schedule that `step` and `eval` both end in
CHECKS_INPUTS = "_check_inputs"  # the first that each of torch's calls, before it communicates


def pipeline_classes() -> tuple[Any, Any]:
    """The base of all schedules, and that of all pipeline stages."""
    from torch.distributed.pipelining.schedules import _PipelineSchedule
    from torch.distributed.pipelining.stage import _PipelineStageBase

    return _PipelineSchedule, _PipelineStageBase


def local_stages(schedule: Any) -> list[Any]:
    return [schedule._stage] if hasattr(schedule, "_stage") else list(schedule._stages)


def runs_backward(schedule: Any) -> bool:
    return bool(schedule._has_backward)


def microbatches(schedule: Any) -> int:
    return int(schedule._n_microbatches)


def gradient_divisor(schedule: Any) -> int:
    """What the schedule divides each `.grad` by. One that lists its actions does so only in REDUCE_GRAD."""
    if not schedule.scale_grads:
        return 1
    actions = getattr(schedule, "pipeline_order_with_comms", None)
    divides = not actions or any(a.computation_type.name == "REDUCE_GRAD" for a in actions[schedule.rank])
    return microbatches(schedule) if divides else 1
