"""The private names of torch that this package uses."""

from collections.abc import Callable

import torch
from torch import Tensor

NO_BACKWARD = -1


def backward_id() -> int:
    """Tells apart backward passes, and the inner passes that reentrant checkpointing starts."""
    return int(torch._C._current_graph_task_id())


def after_this_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the running pass ends, after the callbacks queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the user's own `backward()` ends, even if called from an inner pass."""

    def at_end() -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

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
    return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
