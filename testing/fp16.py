"""Accelerate's fp16, which it turns on only for GPUs."""

import torch

OVERFLOWING_SCALE = 2.0**19  # the first steps of the tests' models overflow, and the later ones do not


def with_fp16_on_cpus(accelerator):
    """Call it before `prepare`."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=OVERFLOWING_SCALE, backoff_factor=0.125)
