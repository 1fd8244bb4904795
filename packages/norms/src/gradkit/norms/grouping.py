"""Named groups of a model's parameters."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch

from gradkit.core import ArgumentError
from gradkit.core.internal import named_parameters
from gradkit.kernels.internal import untraced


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
