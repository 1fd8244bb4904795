"""Muon's passes in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.formats.definition import BLOCK, block_count
from gradkit.kernels.formats.reference import (
    load_master,
    load_moment,
    random_bits,
    stored_master,
    stored_moment,
    write_unless,
)
from gradkit.kernels.ops.muon.tensors import Descent, Momenta
from gradkit.kernels.reference.slices import as_dtype, for_storing, ranges


class MuonReference:
    """Not part of `Backend`. These may change in any release."""

    @torch.no_grad()
    def push_momenta(
        self, tensors: Momenta, momentum: float, nesterov: bool, factor: Scalar, skip: Tensor | None
    ) -> None:
        wide = compute_dtype(tensors.momenta[0])
        for index, entry in enumerate(zip(tensors.grads, tensors.momenta, tensors.directions, strict=True)):
            for start, stop in ranges(entry[0]):
                grad, stored, direction = (tensor.view(-1)[start:stop] for tensor in entry)
                scales = tensors.scales[index][start // BLOCK : block_count(stop)] if tensors.scales else None
                origin, steps = tensors.origins[index] + start, tensors.steps
                random = random_bits(origin, stop - start, steps[index]).mean if steps else None
                scaled, mean = grad.to(wide) * as_dtype(factor, wide), load_moment(stored, scales)
                mean = mean + (scaled - mean) * (1 - momentum)
                ahead = scaled + (mean - scaled) * momentum if nesterov else mean
                write_unless(skip, [direction], [for_storing(ahead, direction)])
                write_unless(skip, (stored, scales), stored_moment(mean, stored.dtype, random))

    @torch.no_grad()
    def descend(self, tensors: Descent, lr: Scalar, weight_decay: float, skip: Tensor | None) -> None:
        wide, lr = compute_dtype(tensors.weights[0]), as_dtype(lr, torch.float64)
        decay, rate = as_dtype(1 - lr * weight_decay, wide), as_dtype(lr, wide)
        for index, entry in enumerate(zip(tensors.weights, tensors.directions, strict=True)):
            for start, stop in ranges(entry[0]):
                weight, direction = (tensor.view(-1)[start:stop] for tensor in entry)
                master = tensors.masters[index].view(-1)[start:stop] if tensors.masters else None
                origin, steps = tensors.origins[index] + start, tensors.steps
                random = random_bits(origin, stop - start, steps[index]).weight if steps else None
                value = load_master(weight, master) * decay - direction.to(wide) * rate
                write_unless(skip, (weight, master), stored_master(value, weight, master, random))
