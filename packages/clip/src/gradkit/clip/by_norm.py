"""Clipping by a global norm (Pascanu et al., 2013)."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from gradkit.clip.scaling import checked_limit, clip_factor, end_clip_, scale_gradients_, scale_locals_
from gradkit.clip.writing import distinct_locals, parameters_to_clip, separated_gradients
from gradkit.core import ArgumentError
from gradkit.core.internal import (
    CPU,
    Gradient,
    MeshLike,
    Parameters,
    Pipeline,
    blamed,
    check_floating,
    finished_gradients,
    names_blamed_parameters,
    whole_tensor,
)
from gradkit.kernels.internal import untraced
from gradkit.norms.internal import TOTAL, listed_groups, measure


@untraced
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
) -> Tensor:
    """Multiplies the gradients by `min(1, max_norm / (norm + 1e-6))`, and returns their norm before that.

    The other arguments are those of `gradkit.norms.total_norm`.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip_grad_norm_(weight, 1.0), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    limit = checked_limit("max_norm", max_norm)
    return clip_to_threshold_(parameters, lambda _: limit, norm_type, error_if_nonfinite, mesh, pipeline)


@names_blamed_parameters
@torch.no_grad()
def clip_to_threshold_(
    parameters: Parameters,
    threshold: Callable[[Tensor], float | Tensor],
    norm_type: float | str,
    error_if_nonfinite: bool,
    mesh: MeshLike | None,
    pipeline: Pipeline | None,
) -> Tensor:
    groups = {TOTAL: parameters_to_clip(parameters)}
    measured = measure(groups, finished_gradients, norm_type, [TOTAL], mesh, pipeline, error_if_nonfinite)
    # Checked first, so that a refused step does not enter a rule's history.
    norm, tensors = measured.exact[TOTAL], distinct_locals(measured.gradients[TOTAL])
    limit = threshold(norm)
    factor = clip_factor(norm, limit)
    scale_locals_(tensors, factor)
    if isinstance(limit, Tensor) or limit < math.inf:  # with inf, people only ask for the norm
        end_clip_(measured.gradients[TOTAL], factor)
    return measured.norms()[TOTAL]


@untraced
@names_blamed_parameters
@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor | float, foreach: bool | None = None
) -> None:
    """As `clip_grad_norm_`, for a global norm that is already known."""
    limit = checked_limit("max_norm", max_norm)
    if not isinstance(total_norm, Tensor):
        if total_norm < 0:
            raise ArgumentError(f"total_norm is a norm, so it cannot be {total_norm}.")
        total_norm = torch.tensor(total_norm, dtype=torch.float64, device=CPU)
    if total_norm.numel() != 1:
        raise ArgumentError(
            f"total_norm must be one number, not a tensor of shape {tuple(total_norm.shape)}."
        )
    gradients = finished_gradients(parameters_to_clip(parameters))
    check_floating(gradients)
    _clip_(gradients, whole_tensor(total_norm), limit)


@untraced
@names_blamed_parameters
@torch.no_grad()
def clip_grad_norms_(
    groups: Mapping[str, Parameters],
    max_norm: float | Mapping[str, float],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    *,
    names: Iterable[str] | None = None,
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
) -> dict[str, Tensor]:
    """Clips each group by its own norm, with one collective for all. Returns the norms before clipping.

    `max_norm` is one limit for every group, or a limit for each. The rest is as for `grad_norms`.
    """
    listed = listed_groups(groups)
    limits = _limits(listed, max_norm)
    _check_disjoint(listed)
    measured = measure(listed, separated_gradients, norm_type, names, mesh, pipeline, error_if_nonfinite)
    for name, gradients in measured.gradients.items():
        _clip_(gradients, measured.exact[name], limits[name])
    return measured.norms()


def _clip_(gradients: Sequence[Gradient], norm: Tensor, limit: float) -> None:
    factor = clip_factor(norm, limit)
    scale_gradients_(gradients, factor)
    end_clip_(gradients, factor)


def _limits(names: Iterable[str], max_norm: float | Mapping[str, float]) -> dict[str, float]:
    if not isinstance(max_norm, Mapping):
        return dict.fromkeys(names, checked_limit("max_norm", max_norm))
    if missing := [name for name in names if name not in max_norm]:
        raise ArgumentError(f"max_norm has no limit for {missing}. Pass inf to leave a group unclipped.")
    return {name: checked_limit(f"max_norm[{name!r}]", limit) for name, limit in max_norm.items()}


def _check_disjoint(groups: Mapping[str, list[Tensor]]) -> None:
    homes: dict[int, str] = {}
    for name, group in groups.items():
        for index, parameter in enumerate(group):
            if homes.setdefault(id(parameter), name) != name:
                error = ArgumentError(
                    f"It is in both {homes[id(parameter)]!r} and {name!r}, and would be clipped twice. "
                    "Keep it in one group."
                )
                raise blamed(error, index, parameter)
