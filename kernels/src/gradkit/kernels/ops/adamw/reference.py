"""AdamW in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.formats.definition import BLOCK, block_count
from gradkit.kernels.formats.reference import (
    load_master,
    load_moment,
    random_bits,
    stored_master,
    stored_moment,
    write_unless,
)
from gradkit.kernels.ops.adamw.tensors import LeanTensors
from gradkit.kernels.reference.slices import as_dtype, ranges


class AdamWReference:
    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        _adamw(tensors, settings, factor, skip)

    def lean_adamw(
        self, tensors: LeanTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        """The same on narrow state. It is not part of `Backend`, and may change in any release."""
        _adamw(tensors, settings, factor, skip)


@torch.no_grad()
def _adamw(tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None) -> None:
    lean, wide = LeanTensors.of(tensors), compute_dtype(tensors.weights[0])
    lr = as_dtype(settings.lr, torch.float64)
    decay = as_dtype(1 - lr * settings.weight_decay, wide)
    factor = as_dtype(-factor if settings.maximize else factor, wide)
    columns = [tensors.exp_avgs, tensors.exp_avg_sqs, *filter(None, [tensors.max_exp_avg_sqs])]
    for index, (step, origin) in enumerate(zip(tensors.steps, lean.origins, strict=True)):
        count = step.double().reshape(()) + 1
        step_size = (lr / (1 - settings.beta1**count)).to(wide)
        correction = (1 - settings.beta2**count).rsqrt().to(wide)
        for start, stop in ranges(tensors.weights[index]):
            run, blocks = slice(start, stop), slice(start // BLOCK, block_count(stop))
            weight, grad, *moments = (
                c[index].view(-1)[run] for c in (tensors.weights, tensors.grads, *columns)
            )
            master = tensors.masters[index].view(-1)[run] if tensors.masters else None
            scales = [column[index][blocks] if column else None for column in lean.scales]
            randoms: Sequence[Tensor | None] = (
                random_bits(origin + start, stop - start, step) if tensors is lean else [None] * 3
            )

            mean, variance, *peaks = map(load_moment, moments, scales)
            scaled = grad.to(wide) * factor
            mean = mean + (scaled - mean) * (1 - settings.beta1)
            variance = variance * settings.beta2 + scaled * (1 - settings.beta2) * scaled
            peak = torch.maximum(peaks[0], variance) if peaks else variance
            change = step_size * mean / (peak.sqrt() * correction + settings.eps)
            value = load_master(weight, master) * decay - change

            updates = zip(moments, scales, (mean, variance, peak), (*randoms[:2], randoms[1]), strict=False)
            for moment, scale, new, random in updates:
                write_unless(skip, (moment, scale), stored_moment(new, moment.dtype, random))
            write_unless(skip, (weight, master), stored_master(value, weight, master, randoms[2]))
