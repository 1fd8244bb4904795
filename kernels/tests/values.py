"""The dtypes, lengths, layouts and values that all tests use, and how results are compared."""

import os

import pytest
import torch

from gradkit.kernels import backend_for

LONG = os.environ.get("GRADKIT_LONG") == "1"

BF16, FP16, FP32, FP64 = FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Either side of a vector, an int8 block and frame, a Triton block and a Numba span.
LENGTHS = [0, 1, 7, 255, 257, 1024, 4099, 32769]

# Each makes a 12 x 35 view of the given 2,000 elements.
LAYOUTS = {
    "contiguous": lambda flat: flat[:420].view(12, 35),
    "offset": lambda flat: flat[3:423].view(12, 35),
    "transposed": lambda flat: flat[:420].view(35, 12).t(),
    "gaps": lambda flat: flat[1:1261:3].view(12, 35),
    "columns": lambda flat: flat[:600].view(12, 50)[:, 5:40],
    "negated": lambda flat: flat[:420].view(12, 35)._neg_view(),
}


def label(value):
    return str(value).removeprefix("torch.")


def slow_except(quick, values):
    """The values of a parameter, of which only those in `quick` run in `make test`."""
    marks = [() if value in quick else pytest.mark.slow for value in values]
    rows = [value if type(value) is tuple else (value,) for value in values]
    return [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=True)]


def random(shape, dtype=FP32, device="cpu"):
    """Values of both signs over several orders of magnitude, the same on every device."""
    return (torch.randn(shape, dtype=FP64) * torch.randn(shape, dtype=FP64).exp()).to(dtype).to(device)


def exact(tensor):
    return tensor.detach().to("cpu", FP64, copy=True).resolve_neg()


# The bound in docs/kernels.md: six roundings in fp32, and room for those in fp64.
TRITON_SUM_ERROR = 6.001 * 2**-24


def sum_error(device, dtype, otherwise):
    """The relative error allowed to a sum of magnitudes or squares on the back end in use."""
    return TRITON_SUM_ERROR if backend_for(device).name == "triton" and dtype != FP64 else otherwise


def assert_same_bits(result, expected):
    """Tells 0 from -0, but not one NaN from another."""
    result, expected = result.detach().cpu(), expected.detach().cpu()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.signbit() | result.isnan(), expected.signbit() | expected.isnan())
