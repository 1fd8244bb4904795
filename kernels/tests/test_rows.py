"""Sums of rows and their squares. `squares=False` saves that work, and asks nothing new of a back end."""

import functools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit.kernels import ReferenceBackend, int8_bytes, pack_int8_, sum_int8_, sum_rows_, use_backend
from testing.user_backend import StrictBackend

from .values import BF16, FP32, FP64, LENGTHS, assert_same_bits, exact, label, random, sum_error

each_kernel = pytest.mark.parametrize("add", [sum_rows_, sum_int8_], ids=["floats", "int8"])


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("count", "with_own"), [(1, False), (1, True), (2, False), (3, True), (9, False)])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=label)
def test_rows_add_in_order_and_return_the_squares_as_stored(device, dtype, count, with_own, overwrite):
    for length in LENGTHS if (count, dtype) == (2, FP32) else (257,):
        dst = random(length + 1, dtype, device)[1:]
        rows = random((count + 1, length + 5), BF16, device)[:, 3:-2]
        total = sum(row.float() for row in rows[not with_own :]) * 0.3
        expected = (total if overwrite else dst.float() + total).to(dtype)
        squares = sum_rows_(dst, rows[1:], 0.3, own=rows[0] if with_own else None, overwrite=overwrite)
        assert torch.equal(dst, expected)
        assert (squares.dtype, squares.shape, squares.device) == (FP64, (), dst.device)
        assert squares.item() == pytest.approx(
            exact(dst).square().sum().item(), rel=sum_error(device, dtype, 1e-13)
        )


@pytest.mark.parametrize(("value", "expected"), [(1e25, 4e50), (1e-30, 4e-60), (math.inf, math.inf)])
def test_the_squares_of_rows_are_fp64(device, value, expected):
    squares = sum_rows_(torch.zeros(4, device=device), torch.full((1, 4), value, device=device))
    assert squares.item() == pytest.approx(expected, rel=1e-6, abs=0)


def rows_for(add, length, device="cpu"):
    values = random((3, length), BF16)
    if add is sum_rows_:
        return values.to(device)
    payloads = torch.empty(3, int8_bytes(length), dtype=torch.uint8)
    with use_backend("reference"):
        for payload, row in zip(payloads, values, strict=True):
            pack_int8_(payload, row)
    return payloads.to(device)


@pytest.mark.slow_when_interpreted
@each_kernel
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_same_bits_are_written_and_nothing_is_returned(device, add, overwrite):
    for length in (0, 7, 33000):
        own, rows = (every := rows_for(add, length, device))[0], every[1:]
        expected = (dst := random(length, FP32, device)).clone()
        add(expected, rows, 0.3, own=own, overwrite=overwrite)
        assert add(dst, rows, 0.3, own=own, overwrite=overwrite, squares=False) is None
        assert_same_bits(dst, expected)
        assert dst._version == expected._version


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


@each_kernel
@pytest.mark.parametrize("squares", [False, True])
def test_no_fp64_tensor_is_made(device, add, squares):
    dst, rows = random(300, FP32, device), rows_for(add, 300, device)
    with Results() as results:
        add(dst, rows, squares=squares)
    assert (torch.float64 in results.dtypes) == squares


@pytest.mark.slow
@each_kernel
@pytest.mark.parametrize("squares", [False, True])
def test_numba_compiles_no_fp64_arithmetic(add, squares, monkeypatch):
    from gradkit.kernels.cpu import compiling

    monkeypatch.setattr(compiling, "_compiled", {})
    # Code that comes from the disk cannot be read.
    monkeypatch.setattr(compiling, "_through_cache", lambda loop, types: compiling._jit(types)(loop))
    with use_backend("cpu"):
        add(random(300), rows_for(add, 300), squares=squares)
    (loop,) = compiling._compiled.values()
    (code,) = loop.inspect_llvm().values()
    assert ("fpext <16 x float>" in code) == squares


class Overriding(ReferenceBackend):
    def __init__(self):
        self.used = set()

    def sum_rows(self, dst, rows, own, scale, overwrite):
        self.used.add("sum_rows")
        return super().sum_rows(dst, rows, own, scale, overwrite)

    @functools.wraps(ReferenceBackend.sum_int8)  # so `inspect` shows a keyword that it does not take
    def sum_int8(self, dst, rows, own, scale, overwrite):
        self.used.add("sum_int8")
        return super().sum_int8(dst, rows, own, scale, overwrite)


@each_kernel
@pytest.mark.parametrize("kind", [StrictBackend, Overriding])
def test_a_method_with_the_released_signature_is_still_called(add, kind):
    expected, rows = (dst := random(300)).clone(), rows_for(add, 300)
    with use_backend("reference"):
        add(expected, rows)
    with use_backend(kind()) as backend:
        assert add(dst, rows, squares=False) is None
    assert backend.used == {add.__name__.rstrip("_")}
    assert_same_bits(dst, expected)


def test_a_method_of_your_own_may_take_the_keyword():
    wanted = []

    class Saving(ReferenceBackend):
        def sum_rows(self, *arguments, squares=True):
            wanted.append(squares)
            return super().sum_rows(*arguments, squares=squares)

    with use_backend(Saving()):
        results = [sum_rows_(torch.zeros(2), torch.ones(1, 2), squares=each) for each in (True, False)]
    assert (wanted, results) == ([True, False], [2, None])
