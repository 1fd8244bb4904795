"""The arithmetic of power sums: parts of a p-norm that combine without overflow.

A power sum is a pair of fp64 numbers `(scale, total)` in the last dimension of a tensor.

| p | scale | total |
|---|---|---|
| above 0 | any positive number | the sum of `(|x| / scale) ** p` |
| 0 | 1 | how many values are not zero |
| inf, -inf | the largest or smallest `|x|` | 0 if there are no values, else positive |

A NaN or inf among the values always makes the norm NaN or inf. For p of 0 and -inf, where an inf would
go unseen, either one makes it NaN. To count a part `w` times, multiply its total by `w`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def empty_power_sums(shape: tuple[int, ...], p: float, device: torch.device) -> Tensor:
    """Power sums of no values."""
    sums = torch.zeros((*shape, 2), dtype=torch.float64, device=device)
    if p != math.inf:
        sums[..., 0].fill_(math.inf if p == -math.inf else 1.0)
    return sums


def merge_power_sums(sums: Tensor, p: float) -> Tensor:
    """Combines power sums along the first dimension, in an order that depends only on the shape."""
    if len(sums) == 1:
        return sums[0]
    scales, totals = sums.unbind(-1)
    if math.isinf(p):
        return torch.stack([scales.amax(0) if p > 0 else scales.amin(0), totals.sum(0)], -1)
    scales = scales.masked_fill(totals == 0, 0.0)  # the scale of an empty part must not drown a tiny one
    scale = scales.amax(0)
    scale = scale.masked_fill(scale == 0, 1.0)
    return torch.stack([scale, (totals * (scales / scale) ** p).sum(0)], -1)


def norm_from_power_sums(sums: Tensor, p: float) -> Tensor:
    """The fp64 p-norms that power sums stand for. The norm of no values is 0."""
    scale, total = sums.unbind(-1)
    if math.isinf(p):
        return scale.masked_fill(total == 0, 0.0)
    if 0 < p < 1:
        half_root = total ** (0.5 / p)  # the whole root can overflow where a small scale brings it back
        return scale * half_root * half_root
    return total.round() if p == 0 else scale * total ** (1 / p)


def merge_ragged_power_sums(rows: Sequence[Sequence[Tensor]], p: float, device: torch.device) -> Tensor:
    """One power sum for each list of single power sums, of which there may be any number."""
    depth = max(map(len, rows), default=0)
    if depth == 0:
        return empty_power_sums((len(rows),), p, device)
    empty = empty_power_sums((), p, device)
    padded = [row[level] if level < len(row) else empty for level in range(depth) for row in rows]
    return merge_power_sums(torch.stack(padded).view(depth, len(rows), 2), p)
