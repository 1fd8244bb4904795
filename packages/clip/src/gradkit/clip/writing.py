"""What a clip settles before it writes: that each gradient can be written, and none is written twice."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from gradkit.clip.torch_private import stored_values
from gradkit.core import ArgumentError
from gradkit.core.internal import (
    Gradient,
    Parameters,
    attach_layout,
    blamed,
    check_each,
    check_floating,
    column_of,
    declared_layout,
    distinct_tensors,
    finished_gradients,
    local_tensor,
)
from gradkit.kernels.internal import (
    FLOATS_AND_COMPLEX,
    Column,
    Shared,
    check_writable,
    sharing_memory,
    tensor_list,
)

# torch's warning, word for word, since filters match its start.
_NOTHING_TO_CLIP = "`parameters` is an empty generator, no gradient clipping will occur. "


def parameters_to_clip(parameters: Parameters) -> list[Tensor]:
    return distinct_tensors(parameters, _NOTHING_TO_CLIP)


def writable_locals(gradients: Sequence[Gradient]) -> Column:
    """The stored values of the gradients that are there. The kernel reuses what this reads."""
    try:
        return _writable(
            column_of(gradients) or [stored_values(g.local) for g in gradients if g.local is not None]
        )
    except ArgumentError:
        check_floating(gradients)
        check_each(gradients, lambda local: _writable([stored_values(local)]))
        raise


def distinct_locals(gradients: Sequence[Gradient]) -> Column:
    """For one factor for all: the stored values, once each even where two gradients are the same elements."""
    column = writable_locals(gradients)
    if column.is_apart:
        return column
    repeats = set()
    for index, is_same in _sharing(gradients):
        if not is_same:
            raise _shared(gradients, index)
        repeats.add(index)
    locals_ = (g.local for index, g in enumerate(gradients) if index not in repeats)
    return _writable([stored_values(local) for local in locals_ if local is not None])


def check_apart(gradients: Sequence[Gradient]) -> None:
    """For a factor for each: no two gradients share an element."""
    if not writable_locals(gradients).is_apart:
        for index, _ in _sharing(gradients):
            raise _shared(gradients, index)


def separated_gradients(parameters: Sequence[Tensor]) -> Sequence[Gradient]:
    """As `finished_gradients`, where a `.grad` that shares memory is first replaced by a copy.

    Autograd can hand two parameters views of one tensor, as for `a.view(n) + b.view(n)`.
    """
    gradients = finished_gradients(parameters)
    if writable_locals(gradients).is_apart:
        return gradients
    shared = [index for index, _ in _sharing(gradients)]
    for index in shared:
        owner, local, _, _ = gradients[index]
        if owner.grad is None or local_tensor(owner.grad) is not local:
            raise _shared(gradients, index)  # whoever put it there expects it to stay
    for owner in (gradients[index].owner for index in shared):
        assert owner.grad is not None
        layout, owner.grad = declared_layout(owner.grad), owner.grad.clone()
        if layout is not None:
            attach_layout(owner.grad, layout)
    return finished_gradients(parameters) if shared else gradients


def _writable(tensors: list[Tensor]) -> Column:
    column = tensor_list("gradients", tensors, FLOATS_AND_COMPLEX)
    check_writable("gradients", column)
    return column


def _sharing(gradients: Sequence[Gradient]) -> Iterator[tuple[int, bool]]:
    """Gradients without which the rest are apart, and whether each is exactly the elements of another.

    Tensors with gaps may interleave, as the columns of a matrix do. Those count only if they are the same.
    """
    stored = {i: stored_values(g.local) for i, g in enumerate(gradients) if g.local is not None}
    dropped: set[int] = set()
    for first, second, shared in sharing_memory(stored):
        if shared is not Shared.FIRST and dropped.isdisjoint((first, second)):
            dropped.add(second)
            yield second, shared is Shared.ALL


def _shared(gradients: Sequence[Gradient], index: int) -> ArgumentError:
    error = ArgumentError(
        "Its gradient shares memory with another parameter's, and would be clipped twice. "
        "Give it a clone() of its own first."
    )
    return blamed(error, index, gradients[index].owner)
