"""AdamW in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar
from gradkit.kernels.reference.slices import as_dtype, flat_slices


class AdamWReference:
    @torch.no_grad()
    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        masters = tensors.masters or tensors.weights
        peaks = tensors.max_exp_avg_sqs or tensors.exp_avg_sqs
        columns = (tensors.weights, masters, tensors.exp_avgs, tensors.exp_avg_sqs, peaks, tensors.grads)
        wide = masters[0].dtype
        lr = as_dtype(settings.lr, torch.float64)
        decay = as_dtype(1 - lr * settings.weight_decay, wide)
        factor = as_dtype(-factor if settings.maximize else factor, wide)
        for step, *entry in zip(tensors.steps, *columns, strict=True):
            count = step.double().reshape(()) + 1
            step_size = (lr / (1 - settings.beta1**count)).to(wide)
            correction = (1 - settings.beta2**count).rsqrt().to(wide)
            for weight, master, mean, variance, peak, grad in flat_slices(*([tensor] for tensor in entry)):
                scaled = grad.to(wide) * factor
                new_mean = mean + (scaled - mean) * (1 - settings.beta1)
                new_variance = variance * settings.beta2 + scaled * (1 - settings.beta2) * scaled
                new_peak = torch.maximum(peak, new_variance) if tensors.max_exp_avg_sqs else new_variance
                start = torch.where(master.to(weight.dtype) == weight, master, weight.to(wide))
                value = start * decay - step_size * new_mean / (new_peak.sqrt() * correction + settings.eps)
                targets = (mean, variance, peak, master, weight)
                for target, new in zip(
                    targets, (new_mean, new_variance, new_peak, value, value), strict=True
                ):
                    target.copy_(new if skip is None else torch.where(skip, target, new))
