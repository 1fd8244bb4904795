"""The AdamW update: one pass that scales the gradient, updates, and writes the model's weight."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.checks import check_aligned, check_writable, checked_scalar, tensor_list
from gradkit.kernels.column import Column
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.launches import launches
from gradkit.kernels.selection import backend_of
from gradkit.kernels.torch_private import add_to_each_

_STATE = ("exp_avgs", "exp_avg_sqs", "masters", "max_exp_avg_sqs")


def adamw_(
    tensors: AdamWTensors, settings: AdamWSettings, *, factor: Scalar = 1.0, skip: Tensor | None = None
) -> None:
    """One AdamW step (Loshchilov and Hutter, 2019) on `grads * factor`. The gradients are only read.

    If the 0-d bool tensor `skip` is true, nothing changes, not even the steps. Where a 16-bit weight is no
    longer its master rounded, it was set from outside, and the update starts from the weight.
    """
    written = {
        name: tensor_list(name, column)
        for name in ("weights", *_STATE)
        if (column := getattr(tensors, name)) is not None
    }
    columns = {**written, "grads": tensor_list("grads", tensors.grads)}
    weights, steps = columns["weights"], tensor_list("steps", tensors.steps, frozenset({torch.float32}))
    check_aligned(columns)
    for name, column in written.items():
        check_writable(name, column)
    _check_state_dtypes(written)
    _check_settings(settings)
    _check_device_scalars(weights, steps, skip)
    settings = replace(settings, lr=checked_scalar("lr", settings.lr, weights))
    factor = checked_scalar("factor", factor, weights)
    if not weights:
        return

    for launch in launches(list(columns.values()), len(written)):
        named = dict(zip(columns, launch.columns, strict=True))
        batch = AdamWTensors(**named, steps=[steps[index] for index in launch.entries])
        backend_of(batch.weights[0]).adamw(batch, settings, factor, skip)
    add_to_each_(steps, 1.0 if skip is None else (~skip).float())


def _check_settings(settings: AdamWSettings) -> None:
    for name, limit in (("beta1", 1), ("beta2", 1), ("eps", math.inf), ("weight_decay", math.inf)):
        if not 0 <= getattr(settings, name) < limit:
            raise ArgumentError(
                f"{name} must be at least 0 and below {limit}, not {getattr(settings, name)}."
            )


def _check_state_dtypes(written: dict[str, Column]) -> None:
    weights = written["weights"]
    if {dtype.itemsize == 2 for dtype in weights.dtypes} - {"masters" in written}:
        raise DtypeError(
            "16-bit weights need masters, and wider ones take none. Make one call for each kind."
        )
    for name in filter(written.__contains__, _STATE):
        if (written[name].dtypes != {torch.float32} or torch.float64 in weights.dtypes) and any(
            state.dtype != compute_dtype(weight) for state, weight in zip(written[name], weights, strict=True)
        ):
            raise DtypeError(f"{name} must be float32, or float64 for float64 weights.")


def _check_device_scalars(weights: Column, steps: Column, skip: Tensor | None) -> None:
    devices = weights.devices
    if steps.devices != devices or set(map(Tensor.numel, steps)) - {1}:
        raise ArgumentError("steps must hold one 0-d tensor for each weight, on that weight's device.")
    if skip is None:
        return
    if not isinstance(skip, Tensor) or skip.dtype != torch.bool or skip.dim() or set(devices) - {skip.device}:
        raise ArgumentError("skip must be a 0-d bool tensor on the device of the weights.")
