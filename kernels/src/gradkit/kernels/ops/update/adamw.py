"""AdamW, which is a traced rule like any other, and also part of `Backend`, so that users can replace it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.calls import checks
from gradkit.kernels.calls.checks import checked_scalar, tensor_list
from gradkit.kernels.calls.prepared import StepScalars
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.formats.launching import FP32
from gradkit.kernels.ops.update.api import Kernel, PreparedUpdate, UpdateTensors, traced_kernel
from gradkit.kernels.selection import backend_of
from gradkit.kernels.torch_private import untraced
from gradkit.kernels.tracing.formula import Formula

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_LIMITS = {"beta1": 1, "beta2": 1, "eps": math.inf, "weight_decay": math.inf}


def adamw(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    *peak: Tensor,
    step: int,
    lr: Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> tuple[Tensor, ...]:
    """With a `peak`, it is AMSGrad. Runs resume bit for bit only while the operations keep this order."""
    grad = -grad if maximize else grad
    mean = mean + (grad - mean) * (1 - beta1)
    variance = variance * beta2 + grad * (1 - beta2) * grad
    peak = tuple(torch.maximum(each, variance) for each in peak)
    root = (variance, *peak)[-1].sqrt() / math.sqrt(1 - beta2**step)
    change = lr / (1 - beta1**step) * mean / (root + eps)
    return weight * (1 - lr * weight_decay) - change, mean, variance, *peak


ADAMW, AMSGRAD = (Formula(adamw, _MOMENTS[:count], _MOMENTS[1:]) for count in (2, 3))


@untraced
def adamw_(
    tensors: AdamWTensors, settings: AdamWSettings, *, factor: Scalar = 1.0, skip: Tensor | None = None
) -> None:
    """One AdamW step (Loshchilov and Hutter, 2019) on `grads * factor`. The gradients are only read.

    If the 0-d bool tensor `skip` is true, nothing changes, not even the steps. Where a 16-bit weight is no
    longer its master rounded, it was set from outside, and the update starts from the weight.
    """
    weights = tensor_list("weights", tensors.weights)
    if skip is not None:
        is_flag = isinstance(skip, Tensor) and skip.dtype == torch.bool and not skip.dim()
        if not (is_flag and weights.distinct_devices <= {skip.device}):
            raise ArgumentError("skip must be a 0-d bool tensor on the device of the weights.")
        checks.check_tensor("skip", skip, frozenset({torch.bool}))
        checks.check_scalar_memory("skip", skip, weights)
    scalars = StepScalars.of(checked_scalar("factor", factor, weights), skip)
    grads, steps = tensor_list("grads", tensors.grads), tensor_list("steps", tensors.steps, FP32)
    listed = _as_update(tensors)._replace(weights=weights, grads=grads, steps=steps)
    kernel = adamw_kernel(replace(settings, lr=checked_scalar("lr", settings.lr, weights)))
    PreparedUpdate([f"{name}s" for name in _MOMENTS[: len(listed.moments)]], once=True)(
        listed, kernel, scalars
    )


def adamw_kernel(settings: AdamWSettings) -> Kernel:
    """The chosen back end's own, unless the state is lean."""
    numbers: dict[str, Any] = {name: float(getattr(settings, name)) for name in _LIMITS}
    for name, limit in _LIMITS.items():
        if not 0 <= numbers[name] < limit:
            raise ArgumentError(f"{name} must be at least 0 and below {limit}, not {numbers[name]}.")
    settings = AdamWSettings(settings.lr, **numbers, maximize=bool(settings.maximize))

    def launch(tensors: UpdateTensors, factor: Scalar, skip: Tensor | None) -> None:
        weights, grads, masters, (means, variances, *peaks), steps, _, random_offsets = tensors
        if random_offsets:
            traced_kernel(AMSGRAD if peaks else ADAMW, vars(settings))(tensors, factor, skip)
        else:
            whole = AdamWTensors(weights, grads, means, variances, steps or (), masters, *peaks)
            backend_of(weights[0], grads[0]).adamw(whole, settings, factor, skip)

    return launch


class TracedAdamW:
    """`Backend.adamw`, for a back end that has `traced_update`."""

    traced_update: Any

    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        formula = ADAMW if tensors.max_exp_avg_sqs is None else AMSGRAD
        program, numbers = formula.bound(vars(settings), compute_dtype(tensors.weights[0]), factor)
        self.traced_update(_as_update(tensors), program, numbers, skip)


def _as_update(tensors: AdamWTensors) -> UpdateTensors:
    peaks = [] if tensors.max_exp_avg_sqs is None else [tensors.max_exp_avg_sqs]
    moments = [tensors.exp_avgs, tensors.exp_avg_sqs, *peaks]
    return UpdateTensors(tensors.weights, tensors.grads, tensors.masters, moments, tensors.steps)
