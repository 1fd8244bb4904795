"""The norm of all tensors laid end to end, with each logical element counted once."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import (
    MeshLike,
    Parameters,
    Pipeline,
    distinct_tensors,
    finished_gradients,
    names_blamed_parameters,
    values_of_each,
)
from gradkit.kernels.internal import untraced
from gradkit.norms.measurement import TOTAL, measure


@untraced
@names_blamed_parameters
@torch.no_grad()
def total_norm(
    tensors: Parameters,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
) -> Tensor:
    """The global norm of tensors, as a plain 0-d tensor that is bit-identical on all ranks.

    Args:
        norm_type: Any p above 0, or 0, inf or -inf.
        error_if_nonfinite: Raise on all ranks if the norm is NaN or inf. The host then waits for the device.
        foreach: Accepted for torch's sake. The kernels are always fused.
        mesh: All ranks that take part. By default they are inferred from the layouts.
        pipeline: An axis name, mesh or group along which ranks hold different tensors. By default "pp".

    >>> total_norm([torch.tensor([3.0]), torch.tensor([4.0])])
    tensor(5.)
    """
    measured = measure({TOTAL: distinct_tensors(tensors)}, values_of_each, norm_type, [TOTAL], mesh, pipeline)
    if error_if_nonfinite:
        measured.check_finite()
    return measured.norms()[TOTAL]


@untraced
@names_blamed_parameters
@torch.no_grad()
def grad_norm(
    parameters: Parameters,
    norm_type: float | str = 2.0,
    *,
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
) -> Tensor:
    """As `total_norm`, of each parameter's gradient: that in its buffers, else `main_grad`, else `grad`."""
    groups = {TOTAL: distinct_tensors(parameters)}
    return measure(groups, finished_gradients, norm_type, [TOTAL], mesh, pipeline).norms()[TOTAL]


@untraced
@names_blamed_parameters
@torch.no_grad()
def grad_norms(
    groups: Mapping[str, Parameters],
    norm_type: float | str = 2.0,
    *,
    names: Iterable[str] | None = None,
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
) -> dict[str, Tensor]:
    """The gradient norm of each group, from one pass and one collective. Groups may overlap.

    Ranks may have different groups. `names` declares those of all ranks, and saves the exchange that finds
    them out.
    """
    return measure(listed_groups(groups), finished_gradients, norm_type, names, mesh, pipeline).norms()


def listed_groups(groups: Mapping[str, Parameters]) -> dict[str, list[Tensor]]:
    if not isinstance(groups, Mapping | torch.nn.ModuleDict | torch.nn.ParameterDict):
        raise ArgumentError(
            f"Expected a dictionary from names to parameters, not a {type(groups).__name__}. "
            "group_parameters(model) makes one."
        )
    return {
        name: distinct_tensors(group)
        for name, group in groups.items()
        if name is not None and group is not None
    }
