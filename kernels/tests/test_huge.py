"""Tensors past 2^31 elements are processed to their end."""

import mmap

import pytest
import torch

from gradkit.kernels import (
    AdamWSettings,
    AdamWTensors,
    adamw_,
    cast_scale_accumulate_,
    int8_bytes,
    pack_int8_,
    scale_,
    sum_int8_,
    sum_of_squares,
    sum_rows_,
)

from .values import BF16, FP32, LONG

LENGTH = 2**31 + 8
MARKS = [0, 2**31 - 1, 2**31, LENGTH - 1]
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow)]
if torch.cuda.is_available():
    DEVICES.append(pytest.param("cuda", marks=pytest.mark.gpu))


def zeros(length, dtype, device):
    """On the CPU, pages that are only read take no memory."""
    if device != "cpu":
        return torch.zeros(length, dtype=dtype, device=device)
    memory = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def marked(device):
    values = zeros(LENGTH, BF16, device)
    values[MARKS] = torch.tensor([1, 2, 3, 4], dtype=BF16, device=device)
    return values


@pytest.mark.parametrize("place", DEVICES)
def test_accumulating_scaling_and_summing(place):
    src, dst = marked(place), zeros(LENGTH, BF16, place)
    cast_scale_accumulate_(dst, src, 2.0)
    scale_(dst, 3.0)
    assert dst[MARKS].tolist() == [6, 12, 18, 24]
    assert sum_of_squares(src).item() == 30
    assert sum_rows_(dst, src[None]).item() == 30 * 49


@pytest.mark.skipif(not LONG, reason="needs 7 GB; set GRADKIT_LONG=1")
@pytest.mark.parametrize("place", DEVICES)
def test_int8(place):
    values, payload = marked(place), zeros(int8_bytes(LENGTH), torch.uint8, place)
    pack_int8_(payload, values)
    sum_int8_(values, payload[None])
    assert values[MARKS].tolist() == pytest.approx([2, 4, 6, 8], rel=0.01)


@pytest.mark.gpu
def test_adamw():
    weight, mean, variance = (zeros(LENGTH, FP32, "cuda") for _ in range(3))
    tensors = AdamWTensors([weight], [marked("cuda")], [mean], [variance], [weight.new_zeros(())])
    adamw_(tensors, AdamWSettings(lr=0.5))
    assert weight[MARKS].tolist() == pytest.approx([-0.5] * 4)
