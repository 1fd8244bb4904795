"""The table of kernels that write a sum of products, and what the tests of all kernels share."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradkit.kernels import add_cast_, backend_for, cast_scale_accumulate_, scale_, sum_rows_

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


@dataclass(frozen=True)
class Case:
    """`run(*columns, scalar)` must leave `formula(*tensors, scalar)` in each tensor of the first column."""

    name: str
    run: Callable
    formula: Callable
    dtypes: tuple

    def __str__(self):
        return "-".join(map(label, (self.name, *self.dtypes)))


def _overwrite(dst, src, scale):
    cast_scale_accumulate_(dst, src, scale, overwrite=True)


def _sum_rows(overwrite):
    def run(dst, own, first, second, scale):
        for target, mine, *received in zip(dst, own, first, second, strict=True):
            sum_rows_(target, torch.stack(received), float(scale), own=mine, overwrite=overwrite)

    return run


_PAIRS = list(itertools.product(FLOATS, repeat=2))
# Any two columns of these meet in every pairing. All 64 take long to compile.
_TRIPLES = [(FLOATS[i], FLOATS[j], FLOATS[(i + j) % 4]) for i in range(4) for j in range(4)]
if LONG:
    _TRIPLES = list(itertools.product(FLOATS, repeat=3))

ELEMENTWISE = [
    *(Case("add", cast_scale_accumulate_, lambda dst, src, k: dst + src * k, pair) for pair in _PAIRS),
    *(Case("overwrite", _overwrite, lambda dst, src, k: src * k, pair) for pair in _PAIRS),
    *(Case("add_cast", add_cast_, lambda dst, a, b, k: (a + b) * k, triple) for triple in _TRIPLES),
    *(Case("scale", scale_, lambda dst, k: dst * k, (dtype,)) for dtype in FLOATS),
]
ROWS = [
    Case(name, _sum_rows(overwrite), formula, (wide, wire, wire, wire))
    for name, overwrite, formula in [
        ("add_rows", False, lambda dst, a, b, c, k: dst + (a + b + c) * k),
        ("overwrite_rows", True, lambda dst, a, b, c, k: (a + b + c) * k),
    ]
    for wide, wire in _PAIRS
]
CASES = ELEMENTWISE + ROWS

# One case a kernel, for the tests that vary something else.
TYPICAL = [
    case
    for case in ELEMENTWISE
    if str(case)
    in (
        "add-float32-bfloat16",
        "overwrite-bfloat16-float32",
        "add_cast-bfloat16-float32-float32",
        "scale-float16",
    )
]


def random(shape, dtype=FP32, device="cpu"):
    """Values of both signs over several orders of magnitude, the same on every device."""
    return (torch.randn(shape, dtype=FP64) * torch.randn(shape, dtype=FP64).exp()).to(dtype).to(device)


def exact(tensor):
    return tensor.detach().to("cpu", FP64, copy=True).resolve_neg()


def stepwise(case, tensors, scalar):
    """The result that the back ends promise to the bit: each operation rounded to the arithmetic's dtype."""
    wide = FP64 if FP64 in case.dtypes else FP32
    return case.formula(*(tensor.cpu().to(wide) for tensor in tensors), scalar).to(case.dtypes[0])


# The bound in docs/kernels.md: six roundings in fp32, and room for those in fp64.
TRITON_SUM_ERROR = 6.001 * 2**-24


def sum_error(device, dtype, otherwise):
    """The relative error allowed to a sum of magnitudes or squares on the back end in use."""
    return TRITON_SUM_ERROR if backend_for(device).name == "triton" and dtype != FP64 else otherwise


def assert_rounded_from_fp64(result, case, operands, scalar):
    """The error is at most one rounding to the result's dtype, and one for each operation before it."""
    expected = case.formula(*operands, scalar)
    magnitude = case.formula(*(operand.abs() for operand in operands), abs(scalar))
    stored, wide = torch.finfo(result.dtype), torch.finfo(FP64 if FP64 in case.dtypes else FP32)
    allowed = (expected.abs() + stored.tiny) * stored.eps / 2 + magnitude * 3 * wide.eps
    assert ((exact(result) - expected).abs() <= allowed).all()


def assert_same_bits(result, expected):
    """Tells 0 from -0, but not one NaN from another."""
    result, expected = result.detach().cpu(), expected.detach().cpu()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.signbit() | result.isnan(), expected.signbit() | expected.isnan())
