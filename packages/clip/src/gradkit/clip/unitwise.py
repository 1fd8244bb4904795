"""Adaptive gradient clipping: each unit against the norm of its weights (Brock et al., 2021)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradkit.clip.scaling import checked_limit, end_clip_
from gradkit.clip.torch_private import stored_indices, stored_values
from gradkit.clip.writing import check_apart, parameters_to_clip, separated_gradients
from gradkit.core import ArgumentError, DtypeError
from gradkit.core.internal import (
    REPLICATED,
    Cut,
    Gradient,
    Layout,
    Parameters,
    Team,
    Values,
    blamed,
    boxes_of,
    check_each,
    check_floating,
    is_dtensor,
    layout_of,
    local_tensor,
    names_blamed_parameters,
    store_of,
    sum_copies,
    sum_in_place_,
)
from gradkit.kernels.internal import SLICE_ELEMENTS, check_dense, slices, untraced


@untraced
@names_blamed_parameters
@torch.no_grad()
def clip_grad_unitwise_(parameters: Parameters, clipping: float = 0.01, eps: float = 1e-3) -> None:
    """AGC: limits each unit's gradient norm to `clipping * max(weight norm, eps)`.

    A unit is one index of the first dimension, as a row of a linear layer or a filter of a convolution. A
    vector or scalar is one unit. The paper leaves out the final classifier.
    """
    limits = checked_limit("clipping", clipping), checked_limit("eps", eps)
    gradients = separated_gradients(parameters_to_clip(parameters))
    clip_units_(gradients, *limits)
    end_clip_(gradients)


@torch.no_grad()
def clip_units_(gradients: Sequence[Gradient], clipping: float, eps: float) -> None:
    _check(gradients)
    gradients = list(filter(_is_needed, gradients))
    summed = sum_copies(gradients)
    weights = [Values(g.owner, local_tensor(g.owner), _weight_layout(g)) for g in gradients]
    squares = _global_unit_squares([*summed, *weights])
    for index, gradient in enumerate(gradients):
        norms, limits = squares[index].sqrt(), clipping * squares[len(summed) + index].sqrt().clamp(min=eps)
        _scale_units_(gradient, torch.where(norms > limits, limits / norms, 1.0))


def _check(gradients: Sequence[Gradient]) -> None:
    check_floating(gradients)
    check_apart(gradients)
    weights = [Values(g.owner, local_tensor(g.owner), g.layout) for g in gradients if g.local is not None]
    check_each(weights, lambda weight: check_dense("Its weight", stored_values(weight)))
    for index, gradient in enumerate(gradients):
        if (error := _refusal(gradient)) is not None:
            raise blamed(error, index, gradient.owner)


def _refusal(gradient: Gradient) -> ArgumentError | None:
    owner, local, layout, _ = gradient
    weights = _weight_layout(gradient)
    if owner.dim() > 1 and any(cut.dim is None for cut in weights.cuts):
        return ArgumentError(
            "It is sharded along an unknown dimension, so its units are unknown. "
            "Name it: set_layout(..., sharded={axis: dimension})."
        )
    if is_dtensor(owner) and (weights.partial or weights.cuts != _cuts_by_dimension(layout)):
        return ArgumentError(
            "Its weights are partial, or sharded otherwise than its gradient. Redistribute the gradient to "
            "the parameter's placements, which must be Shard or Replicate."
        )
    if local is not None and local.layout not in (torch.strided, torch.sparse_coo):
        return DtypeError(f"Its gradient is {local.layout}. Make it dense or COO.")
    return None


def _cuts_by_dimension(layout: Layout) -> tuple[Cut, ...]:
    return tuple(cut for cut in layout.cuts if cut.dim is not None)


def _weight_layout(gradient: Gradient) -> Layout:
    layout = layout_of(gradient.owner)
    if layout is REPLICATED and store_of(gradient.owner) is None:
        return gradient.layout  # set on the gradient alone, it says how the weights are cut too
    return layout


def _is_needed(gradient: Gradient) -> bool:
    """A missing gradient still counts if other ranks may wait for this one's share. Integers have none."""
    owner, local, layout, _ = gradient
    shared = bool(layout.partial or _teams_within_units(layout, owner))
    return local is not None or (shared and (owner.is_floating_point() or owner.is_complex()))


def _global_unit_squares(shares: Sequence[Values]) -> list[Tensor]:
    """Each unit's sum of squares over all ranks that hold some of it."""
    squares = list(map(_unit_squares, shares))
    sums: dict[tuple[int, Team], list[Tensor]] = {}
    for share, vector in zip(shares, squares, strict=True):
        for axis, team in enumerate(_teams_within_units(share.layout, share.owner)):
            sums.setdefault((axis, team), []).append(vector)
    # All ranks must finish one of a tensor's axes before its next. Within one, a global order keeps ranks
    # with several teams from waiting for each other in a ring.
    for (_, team), vectors in sorted(sums.items(), key=lambda item: (item[0][0], item[0][1].ranks)):
        flat = torch.cat([vector.to(vectors[0].device) for vector in vectors])
        sum_in_place_(team, flat)
        for vector, total in zip(vectors, flat.split([len(vector) for vector in vectors]), strict=True):
            vector.copy_(total)
    return squares


def _teams_within_units(layout: Layout, owner: Tensor) -> list[Team]:
    return [cut.team for cut in layout.cuts if cut.dim != 0 or owner.dim() < 2]


def _unit_squares(share: Values) -> Tensor:
    whole = local_tensor(share.owner)
    squares = torch.zeros(len(whole) if whole.dim() > 1 else 1, dtype=torch.float64, device=whole.device)
    wide = torch.complex128 if whole.is_complex() else torch.float64
    if share.local is not None and share.local.is_sparse:
        merged = share.local.to(wide).coalesce()
        entries = merged.values().abs().square()
        by_entry = entries.flatten(1).sum(1) if entries.dim() > 1 else entries
        squares.index_add_(0, _sparse_units(merged), by_entry)
    for units, values in _dense_runs(share):
        norms = torch.linalg.vector_norm(values.flatten(1), dim=1, dtype=wide)
        squares[units] += norms.square().to(whole.device)
    return squares


def _scale_units_(gradient: Gradient, factors: Tensor) -> None:
    if gradient.local is None:
        return
    factors = factors.to(gradient.local.device)  # in fp64, since a huge gradient's is below fp32's range
    runs: list[tuple[slice | Tensor, Tensor]] = list(_dense_runs(gradient))
    if gradient.local.is_sparse:
        runs.append((_sparse_units(gradient.local), stored_values(gradient.local)))
    for units, values in runs:
        values.mul_(factors[units].view(-1, *[1] * (values.dim() - 1)))


def _dense_runs(share: Values) -> Iterator[tuple[slice, Tensor]]:
    """Views of bounded size, each with the units that its first dimension runs over."""
    if share.local is None or share.local.is_sparse:
        return
    for offsets, values in boxes_of(share.local, local_tensor(share.owner), share.start):
        first, values = (offsets[0], values) if values.dim() > 1 else (0, values.reshape(1, -1))
        count = max(1, SLICE_ELEMENTS // values[0].numel())
        for index, rows in enumerate(values.split(count)):
            start = first + index * count
            runs = [rows] if len(rows) > 1 else [piece[None] for piece in slices(rows[0])]
            for run in runs:
                yield slice(start, start + len(rows)), run


def _sparse_units(tensor: Tensor) -> Tensor:
    rows = stored_indices(tensor)[0]
    return rows if tensor.dim() > 1 else torch.zeros_like(rows)
