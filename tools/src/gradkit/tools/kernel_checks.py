"""A small call of each kernel, for comparing a back end with the reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradkit import kernels

LENGTH = 70_001  # several blocks of every back end, and a ragged end

Random = Callable[[torch.dtype], Tensor]
Check = Callable[[Random], list[Tensor]]  # returns what the kernel wrote


def accumulate(random: Random) -> list[Tensor]:
    total = random(torch.float32)
    kernels.cast_scale_accumulate_(total, random(torch.bfloat16), 0.3)
    return [total]


def add_cast(random: Random) -> list[Tensor]:
    payload = random(torch.bfloat16)
    kernels.add_cast_(payload, random(torch.float32), random(torch.bfloat16))
    return [payload]


def scale(random: Random) -> list[Tensor]:
    values = random(torch.float32)
    kernels.scale_(values, values.new_tensor(0.3))
    return [values]


def norms(random: Random) -> list[Tensor]:
    values = random(torch.float32)
    return [kernels.norm_from_power_sums(kernels.power_sums([[values]], p), p) for p in (2.0, torch.inf)]


def sum_rows(random: Random) -> list[Tensor]:
    total, row = random(torch.float32), random(torch.bfloat16)
    return [kernels.sum_rows_(total, row[None], 0.5, own=random(torch.bfloat16), overwrite=True), total]


def int8(random: Random) -> list[Tensor]:
    values, residual = random(torch.float32), random(torch.float32)
    payload = values.new_empty(kernels.int8_bytes(LENGTH), dtype=torch.uint8)
    kernels.pack_int8_(payload, values, residual=residual)
    return [kernels.sum_int8_(values, payload[None], overwrite=True), values, residual]


def adamw(random: Random) -> list[Tensor]:
    master, mean, variance = random(torch.float32), random(torch.float32), random(torch.float32).abs()
    steps = [master.new_zeros(())]
    tensors = kernels.AdamWTensors(
        [master.bfloat16()], [random(torch.float32)], [mean], [variance], steps, [master]
    )
    kernels.adamw_(tensors, kernels.AdamWSettings(lr=0.1), factor=master.new_tensor(0.5))
    return [master, mean, variance, *steps, tensors.weights[0] == master.bfloat16()]


def disagreement(check: Check, device: torch.device) -> str | None:
    """What is wrong with the back end in use, if anything."""

    def run() -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return check(lambda dtype: torch.randn(LENGTH, generator=generator).to(device, dtype))

    with kernels.use_backend("reference"):
        expected = run()
    try:
        torch.testing.assert_close(run(), expected, rtol=1e-5, atol=1e-6)
    except Exception as error:  # a kernel that does not compile is a finding too
        return f"FAILED. {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None
