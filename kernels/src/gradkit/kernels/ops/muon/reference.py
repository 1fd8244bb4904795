"""Muon's first pass in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import blocks_of
from gradkit.kernels.formats.reference import random_bits
from gradkit.kernels.ops.muon.api import Momenta
from gradkit.kernels.reference.slices import as_dtype, for_storing, indexed_runs


class MuonReference:
    """Not part of `Backend`. It may change in any release."""

    @torch.no_grad()
    def push_momenta(
        self, tensors: Momenta, momentum: float, nesterov: bool, factor: Scalar, skip: Tensor | None
    ) -> None:
        grads, momenta, scales, directions, steps, random_offsets = tensors
        wide = compute_dtype(momenta[0])
        for index, run, (grad, stored, direction) in indexed_runs(grads, momenta, directions):
            own_scales = scales[index][blocks_of(run)] if scales else None
            random = (
                random_bits(random_offsets[index] + run.start, len(grad), steps[index]).mean
                if steps
                else None
            )
            scaled, mean = grad.to(wide) * as_dtype(factor, wide), formats.load_moment(stored, own_scales)
            mean = mean + (scaled - mean) * (1 - momentum)
            ahead = scaled + (mean - scaled) * momentum if nesterov else mean
            formats.write_unless(skip, direction, for_storing(ahead, direction))
            formats.store_moment(stored, own_scales, mean, random, skip)
