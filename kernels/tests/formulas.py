"""The table of kernels that write a sum of products, each with its formula."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradkit.kernels import add_cast_, cast_scale_accumulate_, scale_, sum_rows_

from .values import FLOATS, FP32, FP64, LONG, exact, label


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


def stepwise(case, tensors, scalar):
    """The result that the back ends promise to the bit: each operation rounded to the arithmetic's dtype."""
    wide = FP64 if FP64 in case.dtypes else FP32
    return case.formula(*(tensor.cpu().to(wide) for tensor in tensors), scalar).to(case.dtypes[0])


def assert_rounded_from_fp64(result, case, operands, scalar):
    """The error is at most one rounding to the result's dtype, and one for each operation before it."""
    expected = case.formula(*operands, scalar)
    magnitude = case.formula(*(operand.abs() for operand in operands), abs(scalar))
    stored, wide = torch.finfo(result.dtype), torch.finfo(FP64 if FP64 in case.dtypes else FP32)
    allowed = (expected.abs() + stored.tiny) * stored.eps / 2 + magnitude * 3 * wide.eps
    assert ((exact(result) - expected).abs() <= allowed).all()
