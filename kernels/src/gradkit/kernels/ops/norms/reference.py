"""Power sums in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.kernels.ops.norms.pairs import merge_power_sums
from gradkit.kernels.reference.slices import flat_slices


class NormsReference:
    @torch.no_grad()
    def power_sums(self, groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
        parts = [torch.stack([_power_sum(values, p) for (values,) in flat_slices(group)]) for group in groups]
        return torch.stack([merge_power_sums(sums, p) for sums in parts])


def _power_sum(values: Tensor, p: float) -> Tensor:
    magnitudes = values.double().abs()
    largest = magnitudes.amax()
    one, finite = torch.ones_like(largest), largest.isfinite()
    if p == math.inf:
        return torch.stack([largest, one])
    if p == -math.inf:
        return torch.stack([magnitudes.amin().where(finite, math.nan), one])
    if p == 0:
        return torch.stack([one, (magnitudes != 0).sum().double().where(finite, math.nan)])
    fits_unscaled = p in (1, 2) and values.dtype != torch.float64
    scale = one if fits_unscaled else largest.where(finite & (largest > 0), one)
    return torch.stack([scale, ((magnitudes / scale) ** p).sum()])
