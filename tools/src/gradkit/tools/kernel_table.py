"""Every kernel, with a small call of it by which a back end is compared with the reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import BLOCK, compact_zeros
from gradkit.step import FusedAdamW, Muon

LENGTH = 70_001  # several blocks of every back end, and a ragged end

Random = Callable[[torch.dtype], Tensor]
Check = Callable[[Random], list[Tensor]]  # returns what the kernel wrote, and what it must only read


def accumulate(random: Random) -> list[Tensor]:
    total, payload, source = random(torch.float32), random(torch.bfloat16), random(torch.bfloat16)
    kernels.cast_scale_accumulate_(total, source, 0.3)
    kernels.cast_scale_accumulate_(payload, total, total.new_tensor(0.7), overwrite=True)
    return [total, payload, source]


def compact_sums(random: Random) -> list[Tensor]:
    """Each kernel that writes or reads them."""
    payload, source = random(torch.bfloat16), random(torch.bfloat16) * random(torch.bfloat16).mul(6).exp()
    total, weight = compact_like(source), random(torch.float32)
    for overwrite in (True, False):
        kernels.cast_scale_accumulate_(total, source, 0.3, overwrite=overwrite)
    kernels.scale_(total, 0.7)
    kernels.add_cast_(payload, total, source, 0.3)
    packed = source.new_empty((1, kernels.int8_bytes(LENGTH)), dtype=torch.uint8)
    kernels.pack_int8_(packed[0], total)
    squares = [kernels.sum_int8_(total, packed), kernels.sum_rows_(total, source[None])]
    mean, variance, step = torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(())
    kernels.adamw_(
        kernels.AdamWTensors([weight], [total], [mean], [variance], [step]), kernels.AdamWSettings()
    )
    return [total.clone(), payload, packed, *squares, kernels.sum_of_squares(total), mean, source]


def compact_like(vector: Tensor) -> Tensor:
    return compact_zeros(len(vector) + -len(vector) % BLOCK, vector.device, {len(vector)})[: len(vector)]


def add_cast(random: Random) -> list[Tensor]:
    tensors = [random(torch.bfloat16), random(torch.float32), random(torch.bfloat16)]
    kernels.add_cast_(tensors[0], tensors[1], tensors[2], 0.3)
    return tensors


def scale(random: Random) -> list[Tensor]:
    values = [random(torch.float32), random(torch.bfloat16)]
    kernels.scale_(values, values[0].new_tensor(0.3))
    return values


def norms(random: Random) -> list[Tensor]:
    groups = [[random(torch.float32), random(torch.float32)], [random(torch.float32)]]
    found = [kernels.norm_from_power_sums(kernels.power_sums(groups, p), p) for p in (1.0, 2.0, torch.inf)]
    return [*found, *groups[0]]


def sum_rows(random: Random) -> list[Tensor]:
    return _sums(kernels.sum_rows_, torch.stack([random(torch.bfloat16) for _ in range(3)]), random)


def int8(random: Random) -> list[Tensor]:
    values, residual = random(torch.float32), random(torch.float32)
    rows = values.new_empty((3, kernels.int8_bytes(LENGTH)), dtype=torch.uint8)
    for row, factor, owed in zip(rows, (1.0, 0.25, 2.0), (None, residual, None), strict=True):
        kernels.pack_int8_(row, values, factor, residual=owed)
    return [*_sums(kernels.sum_int8_, rows, random), values, residual]


def _sums(add: Callable[..., Tensor], rows: Tensor, random: Random) -> list[Tensor]:
    fresh, total = random(torch.float32), random(torch.float32)
    squares = add(fresh, rows[1:], 0.5, own=rows[0], overwrite=True), add(total, rows, 0.3)
    return [fresh, total, *squares, rows]


def adamw(random: Random) -> list[Tensor]:
    master, mean, variance = random(torch.float32), random(torch.float32), random(torch.float32).abs()
    weight, grad, step = master.bfloat16(), random(torch.float32), master.new_zeros(())
    weight[::2] = 0.5  # as if set from outside
    tensors = kernels.AdamWTensors([weight], [grad], [mean], [variance], [step], [master])
    for skip in (False, True, False):
        settings = kernels.AdamWSettings(lr=0.1, beta1=0.8, beta2=0.9, eps=0.1, weight_decay=0.1)
        kernels.adamw_(tensors, settings, factor=master.new_tensor(0.5), skip=step.new_tensor(skip).bool())
    return [master, mean, variance, grad, step, weight == master.bfloat16()]


def lean_adamw(random: Random) -> list[Tensor]:
    """A last bit may round the other way on another back end, so these are means over the elements."""
    weight, start = random(torch.bfloat16), random(torch.float32)
    optimizer = FusedAdamW([weight], lr=0.01, eps=0.5, master_dtype=torch.int8, moment_dtype=torch.int8)
    first = weight.float()
    for _ in range(2):
        weight.grad = (start + random(torch.float32)).bfloat16()
        optimizer.step()
    return [((weight - first) * start).mean(), (weight - first).abs().mean()]


def muon(random: Random) -> list[Tensor]:
    weight = random(torch.float32)[:-1].view(20, -1)
    optimizer = Muon([weight], lr=0.1, ns_steps=1, matmul_dtype=torch.float32)
    for _ in range(2):
        weight.grad = random(torch.float32)[:-1].view_as(weight)
        optimizer.step()
    return [weight, optimizer.state[weight]["momentum_buffer"]]


KERNELS: dict[str, Check] = {
    "accumulate": accumulate,
    "compact sums": compact_sums,
    "add and cast": add_cast,
    "scale": scale,
    "norms": norms,
    "sum of rows": sum_rows,
    "int8 pack and unpack": int8,
    "AdamW": adamw,
    "AdamW on 8-bit state": lean_adamw,
    "Muon": muon,
}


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
