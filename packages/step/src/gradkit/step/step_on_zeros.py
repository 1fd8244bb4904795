"""The step on zeros by which torch's checkpoint code, and torchtitan's, make an optimizer's state appear.

Only the ranks that have no state take it, so it must not communicate, reach a hook or count as an update.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkit.core.internal import local_tensor
from gradkit.kernels.internal import never_traced
from gradkit.step.torch_private import hidden_from_schedulers, is_view, mark_as_stepped

F = TypeVar("F", bound=Callable[..., object])


def optimizer_step(step: F) -> F:
    """An optimizer's `step` with torch's step hooks around it, and neither of them traced.

    The step on zeros calls the optimizer's `_step_on_zeros` instead.
    """
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def step_or_make_state(optimizer: Any, *args: Any, **kwargs: Any) -> object:
        passes_no_closure = args == (None,) or kwargs.get("closure", ...) is None
        if passes_no_closure and _is_on_zeros(optimizer):
            return optimizer._step_on_zeros()
        mark_as_stepped(optimizer)
        is_outermost = type(optimizer).step is untraced_step  # torch hooks a subclass's own step
        return (hooked if is_outermost else step)(optimizer, *args, **kwargs)

    untraced_step = never_traced(step_or_make_state)
    vars(untraced_step)["hooked"] = True  # or torch would wrap it again
    return cast(F, hidden_from_schedulers(untraced_step))


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _is_on_zeros(optimizer: Optimizer) -> bool:
    """The values are read last, since that may wait for the device."""
    if not all(_is_zero_on_host(group.get("lr", 0.0)) for group in optimizer.param_groups):
        return False
    parameters = with_gradients(optimizer)
    if not parameters or any(optimizer.state.get(parameter) for parameter in parameters):
        return False
    grads = [local_tensor(cast(Tensor, parameter.grad)) for parameter in parameters]
    return all(map(_is_fresh, grads)) and not any(not grad.is_meta and grad.any() for grad in grads)


def _is_zero_on_host(rate: Any) -> bool:
    return bool((not isinstance(rate, Tensor) or rate.is_cpu) and rate == 0)


def _is_fresh(grad: Tensor) -> bool:
    """Whether `zeros_like` may have made it. What buffers put in `.grad` is a view, or of another class."""
    return type(grad) in (Tensor, nn.Parameter) and grad.layout is torch.strided and not is_view(grad)
