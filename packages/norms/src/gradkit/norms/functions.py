"""The norm of tensors laid end to end, with each logical element counted once, for all or by group."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import (
    MeshLike,
    Parameters,
    Pipeline,
    distinct_tensors,
    finished_gradients,
    named_parameters,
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
    groups = {TOTAL: distinct_tensors(tensors)}
    measured = measure(groups, values_of_each, norm_type, [TOTAL], mesh, pipeline, error_if_nonfinite)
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


@untraced
def group_parameters(
    model: torch.nn.Module,
    depth: int | None = None,
    *,
    patterns: Mapping[str, str] | Iterable[str] | None = None,
) -> dict[str, list[torch.nn.Parameter]]:
    """Groups for `grad_norms`, either by module or by pattern. Names leave out wrappers such as DDP's.

    Args:
        depth: Group by this many levels of the module's name: 2 gives "blocks.0", "blocks.1", ... The
            default is 1. A parameter of the model itself is a group under its own name.
        patterns: Shell-style patterns for parameter names, or a mapping from group names to them. A parameter
            is in every group that it matches. A group may be empty, as on another pipeline stage.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    >>> list(group_parameters(model)), len(group_parameters(model, patterns={"bias": "*.bias"})["bias"])
    (['0', '1'], 2)
    """
    if depth is not None and (patterns is not None or depth < 1):
        raise ArgumentError("Pass either a depth of 1 or more, or patterns.")
    named = named_parameters(model)
    if patterns is not None:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        by_name = patterns if isinstance(patterns, Mapping) else {pattern: pattern for pattern in patterns}
        return {
            group: [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
            for group, pattern in by_name.items()
        }
    groups: dict[str, list[torch.nn.Parameter]] = {}
    for name, parameter in named.items():
        groups.setdefault(".".join(name.split(".")[:-1][: depth or 1]) or name, []).append(parameter)
    return groups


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
