"""The gradients that a step works on."""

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
    local_tensor,
    placed_like,
    store_of,
    sum_copies,
)


def complete_gradients(parameters: Sequence[Tensor]) -> list[Gradient]:
    """Each parameter's gradient, with partial and tied ones summed once: by its buffers, or else here."""
    gradients = finished_gradients(parameters)
    spread = (index for index, gradient in enumerate(gradients) if gradient.layout is not REPLICATED)
    loose = [index for index in spread if store_of(parameters[index]) is None]
    summed = [_placed(gradients[index]) for index in loose]
    summed = sum_copies(summed, reuse="step, partial", find_missing=True)
    summed = sum_copies(summed, _unsummed_copies, reuse="step, tied", find_missing=True)
    for index, gradient in zip(loose, summed, strict=True):
        gradients[index] = gradient
    return gradients


def discard_loose_gradient(parameter: Tensor) -> None:
    """Forgets a gradient that is in no buffers."""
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
