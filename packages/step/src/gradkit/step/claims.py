"""Which optimizer steps which buffers. A step consumes all their gradients, so two cannot share them out."""

import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.grad_buffers.internal import Buffers, buffers_of

_LAST_TO_STEP = weakref.WeakKeyDictionary[Buffers, "weakref.ref[Optimizer]"]()


def claim(optimizer: Optimizer, found: Sequence[Buffers]) -> None:
    def trained(by: Optimizer, buffers: Buffers) -> set[int]:
        return {id(p) for group in by.param_groups for p in group["params"] if buffers_of(p) is buffers}

    new = [buffers for buffers in found if optimizer not in buffers.optimizers]
    if any(
        trained(optimizer, each).isdisjoint(trained(other, each)) for each in new for other in each.optimizers
    ):
        raise ArgumentError(
            "Another optimizer already steps other parameters of these buffers, and each step "
            "consumes all their gradients. Use one optimizer with a group for each, or "
            "give each its own GradBuffers."
        )
    for buffers in new:
        buffers.weights.adopt()
        buffers.optimizers.add(optimizer)


def check_turn(optimizer: Optimizer, buffers: Buffers) -> None:
    """Refuses a step on finished buffers that the step of another optimizer has just emptied."""
    other = _LAST_TO_STEP.get(buffers, lambda: None)()
    if any(buffers.used):
        _LAST_TO_STEP[buffers] = weakref.ref(optimizer)
    elif other is not None and other is not optimizer:
        raise StateError(
            "Another optimizer has just stepped these buffers, and a step consumes all their gradients. Use "
            "one optimizer with a group for each set of parameters, or give each set its own GradBuffers."
        )
