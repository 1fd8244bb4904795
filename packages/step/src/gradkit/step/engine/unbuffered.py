"""Gradients that are in no buffers: `.grad` or `main_grad`, which may still be partial or tied."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.core.internal import (
    REPLICATED,
    Gradient,
    Layout,
    Team,
    finished_gradients,
    is_dtensor,
    layout_of,
    layouts_of,
    local_tensor,
    placed_like,
    sum_copies,
)


def complete_gradients(parameters: Sequence[Tensor]) -> list[Gradient]:
    """Each parameter's gradient, placed as it is, with partial and tied ones summed once."""
    gradients = finished_gradients(parameters)
    if set(layouts_of(gradients)) <= {REPLICATED}:
        return list(gradients)
    gradients = sum_copies(list(map(_placed, gradients)), reuse="step, partial", find_missing=True)
    return sum_copies(gradients, _unsummed_copies, reuse="step, tied", find_missing=True)


def discard_gradient(parameter: Tensor) -> None:
    parameter.grad = None
    main_grad = getattr(parameter, "main_grad", None)
    if main_grad is not None:
        main_grad.zero_()  # whoever put it there adds to it


def _placed(gradient: Gradient) -> Gradient:
    owner, grad = gradient.owner, gradient.owner.grad
    if grad is None or not is_dtensor(grad):
        return gradient
    placed = placed_like(owner, grad, keep_partial=True)
    return gradient if placed is grad else Gradient(owner, local_tensor(placed), layout_of(placed, owner))


def _unsummed_copies(layout: Layout) -> Team | None:
    summed_already = layout.tied and layout.summed_over and layout.tied <= layout.summed_over
    return None if summed_already else layout.tied
