"""AdamW in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import blocks_of
from gradkit.kernels.formats.reference import random_bits
from gradkit.kernels.ops.adamw.api import LeanTensors
from gradkit.kernels.reference.slices import as_dtype, runs_of


class AdamWReference:
    @torch.no_grad()
    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        lean, wide = LeanTensors.of(tensors), compute_dtype(tensors.weights[0])
        lr = as_dtype(settings.lr, torch.float64)
        decay = as_dtype(1 - lr * settings.weight_decay, wide)
        factor = as_dtype(-factor if settings.maximize else factor, wide)
        columns = [tensors.weights, tensors.grads, tensors.exp_avgs, tensors.exp_avg_sqs]
        columns += filter(None, [tensors.max_exp_avg_sqs])
        for index, (step, random_offset) in enumerate(zip(tensors.steps, lean.random_offsets, strict=True)):
            count = step.double().reshape(()) + 1
            step_size = (lr / (1 - settings.beta1**count)).to(wide)
            correction = (1 - settings.beta2**count).rsqrt().to(wide)
            for run in runs_of(tensors.weights[index]):
                weight, grad, *moments = (column[index].view(-1)[run] for column in columns)
                master = tensors.masters[index].view(-1)[run] if tensors.masters else None
                scales = [column[index][blocks_of(run)] if column else None for column in lean.scales]
                for_mean = for_variance = for_weight = None
                if tensors is lean:
                    for_mean, for_variance, for_weight = random_bits(
                        random_offset + run.start, len(grad), step
                    )

                mean, variance, *peaks = map(formats.load_moment, moments, scales)
                scaled = grad.to(wide) * factor
                mean = mean + (scaled - mean) * (1 - settings.beta1)
                variance = variance * settings.beta2 + scaled * (1 - settings.beta2) * scaled
                peak = torch.maximum(peaks[0], variance) if peaks else variance
                change = step_size * mean / (peak.sqrt() * correction + settings.eps)
                value = formats.load_master(weight, master) * decay - change

                updates = (mean, for_mean), (variance, for_variance), (peak, for_variance)
                for moment, scale, (new, random) in zip(moments, scales, updates, strict=False):
                    formats.store_moment(moment, scale, new, random, skip)
                formats.store_master(weight, master, value, for_weight, skip)

    lean_adamw = adamw  # for narrow state, which is not part of `Backend`
