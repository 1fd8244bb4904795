"""Makes narrow state, and reads it in fp64 by what `formats/definition.py` says the bits mean."""

import torch

from gradkit.kernels.internal import block_count
from testing.adamw import LeanTensors

from .values import FP32

INT16, INT8 = torch.int16, torch.int8


def fresh(weights, master, moment, amsgrad=False):
    def zeros(dtype):
        return [torch.zeros_like(weight, dtype=dtype) for weight in weights]

    def scales(exist):
        return [w.new_zeros(block_count(w.numel()), dtype=FP32) for w in weights] if exist else None

    coded = moment == INT8
    variance = torch.uint8 if coded else moment
    return LeanTensors(
        weights,
        zeros(FP32),
        zeros(moment),
        zeros(variance),
        [weight.new_zeros((), dtype=FP32) for weight in weights],
        master and ([weight.float() for weight in weights] if master == FP32 else zeros(master)),
        zeros(variance) if amsgrad else None,
        random_offsets=[1_000_003 * index + 2**32 - 5_000_050 for index in range(len(weights))],
        scales=[scales(coded), scales(coded), scales(coded and amsgrad)],
    )


def spacing(weight):
    """From a weight's magnitude up to the next one."""
    info = torch.finfo(weight.dtype)
    return info.eps * torch.exp2(weight.double().abs().clamp(min=info.tiny).log2().floor())


def value_of(tensors, index=0):
    weight, master = tensors.weights[index].cpu(), tensors.masters and tensors.masters[index].cpu()
    if master is None or master.dtype == FP32:
        return (weight if master is None else master).double()
    share = master.double() / 2 ** (8 * master.element_size())
    below = torch.nextafter(weight, torch.zeros_like(weight))
    return (weight.double().abs() + share * spacing(torch.where(share < 0, below, weight))).copysign(weight)


def moment_of(tensors, which, index=0):
    """The values, and how far apart the neighbours of each are."""
    stored = (tensors.exp_avgs, tensors.exp_avg_sqs, tensors.max_exp_avg_sqs)[which][index].cpu()
    if stored.is_floating_point():
        return stored.double(), spacing(stored)
    scales = tensors.scales[which][index].cpu().double().repeat_interleave(64)[: len(stored)]
    top, power = (127, 2) if which == 0 else (255, 4)
    at, above = (scales * ((stored.double().abs() + up) / top) ** power for up in (0, 1))
    return at.copysign(stored), torch.where((stored == 4) & (which > 0), above, above - at)  # 4 is the least


def everything(tensors):
    columns = [*(c for c in vars(tensors).values() if c is not tensors.scales), *tensors.scales]
    return [each.clone() for column in columns for each in column or () if isinstance(each, torch.Tensor)]


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.cpu(), other.cpu(), rtol=0, atol=0, equal_nan=True)
