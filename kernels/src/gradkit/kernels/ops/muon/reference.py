"""Muon's passes in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import blocks_of
from gradkit.kernels.formats.reference import random_bits
from gradkit.kernels.ops.muon.api import Descent, Momenta
from gradkit.kernels.reference.slices import as_dtype, for_storing, indexed_runs


class MuonReference:
    """Not part of `Backend`. These may change in any release."""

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

    @torch.no_grad()
    def descend(self, tensors: Descent, lr: Scalar, weight_decay: float, skip: Tensor | None) -> None:
        weights, masters, directions, steps, random_offsets = tensors
        wide, lr = compute_dtype(weights[0]), as_dtype(lr, torch.float64)
        decay, rate = as_dtype(1 - lr * weight_decay, wide), as_dtype(lr, wide)
        for index, run, (weight, direction) in indexed_runs(weights, directions):
            master = masters[index].view(-1)[run] if masters else None
            random_offset = random_offsets[index] + run.start
            random = random_bits(random_offset, len(weight), steps[index]).weight if steps else None
            value = formats.load_master(weight, master) * decay - direction.to(wide) * rate
            formats.store_master(weight, master, value, random, skip)
