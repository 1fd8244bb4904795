"""Adding up gradients that each rank holds only a part of."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradkit.core.ranks.exchanges import any_rank, sum_in_place_
from gradkit.core.ranks.team import Team, world_cache
from gradkit.core.tensors.gradients import V, Values
from gradkit.core.tensors.layout import Layout
from gradkit.core.torch_private import local_tensor
from gradkit.kernels import cast_scale_accumulate_


def sum_copies(
    gradients: Sequence[V],
    team_of: Callable[[Layout], Team | None] = lambda layout: layout.partial,
    *,
    reuse: str = "partial",
    find_missing: bool = False,
) -> list[V]:
    """The gradients, with each partial one replaced by its sum in fp32 or wider, at one collective a team.

    The originals stay as they are. The sums are valid until the next call with the same `reuse`. A gradient
    that no rank has becomes zeros, unless `find_missing` has the hosts agree that it stays None.
    """
    by_team: dict[Team, list[int]] = {}
    for index, gradient in enumerate(gradients):
        if (team := team_of(gradient.layout)) is not None:
            by_team.setdefault(team, []).append(index)
    summed = list(gradients)
    for team in sorted(by_team, key=lambda team: team.ranks):  # one order for all, so no two ranks cross
        members = [gradients[index] for index in by_team[team]]
        present = [member.local is not None or not find_missing for member in members]
        if find_missing:
            present = any_rank(team, present)
        for index, total, exists in zip(by_team[team], _sum_over(team, members, reuse), present, strict=True):
            partial = gradients[index]
            summed[index] = partial._replace(local=total if exists else None, layout=partial.layout.summed)
    return summed


def _sum_over(team: Team, gradients: Sequence[Values], reuse: str) -> list[Tensor]:
    # Dtypes come from the parameters, which every rank has even where it has no gradient. Shapes cannot: a
    # sharded DTensor may get a whole, partial gradient.
    weights = [local_tensor(gradient.owner) for gradient in gradients]
    shapes = [(w if g.local is None else g.local).shape for w, g in zip(weights, gradients, strict=True)]
    double = any(weight.dtype in (torch.float64, torch.complex128) for weight in weights)
    lengths = [_padded_length(shape, weight) for shape, weight in zip(shapes, weights, strict=True)]
    flat = _scratch(
        (reuse, team), sum(lengths), torch.float64 if double else torch.float32, weights[0].device
    )
    totals = list(map(_viewed, flat.split(lengths), shapes, weights))
    copies: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    for (_, local, layout, _), total in zip(gradients, totals, strict=True):
        if local is None:
            total.zero_()
        elif local.layout is torch.strided and not local.is_complex() and local.device == flat.device:
            targets, sources = copies.setdefault(layout.partial_scale, ([], []))
            targets.append(total)
            sources.append(local)
        else:
            total.copy_(local.detach().to(total.dtype).to_dense()).mul_(layout.partial_scale)
    for scale, (targets, sources) in copies.items():
        cast_scale_accumulate_(targets, sources, scale, overwrite=True)
    sum_in_place_(team, flat)
    return [total.to(weight.device) for weight, total in zip(weights, totals, strict=True)]


def _padded_length(shape: torch.Size, weight: Tensor) -> int:
    """How many real numbers a tensor takes, rounded up to keep the next one aligned."""
    return -(-shape.numel() * (1 + weight.is_complex()) // 4) * 4


def _viewed(flat: Tensor, shape: torch.Size, weight: Tensor) -> Tensor:
    elements = torch.view_as_complex(flat.view(-1, 2)) if weight.is_complex() else flat
    return elements[: shape.numel()].view(shape)


def _scratch(key: object, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    cache, key = world_cache(), ("partial sums", key, dtype, device)
    if key not in cache or len(cache[key]) < numel:
        with torch.inference_mode(False):
            cache[key] = torch.zeros(numel, dtype=dtype, device=device)
    scratch: Tensor = cache[key][:numel]
    return scratch
