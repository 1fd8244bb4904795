"""`squares=False` writes the same bits, saves the work, and asks nothing new of a user's back end."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit.kernels import ReferenceBackend, int8_bytes, pack_int8_, sum_int8_, sum_rows_, use_backend
from testing.user_backend import StrictBackend

from .cases import BF16, FP32, assert_same_bits, random

each_kernel = pytest.mark.parametrize("add", [sum_rows_, sum_int8_], ids=["floats", "int8"])


def rows_for(add, length, device="cpu"):
    values = random((3, length), BF16)
    if add is sum_rows_:
        return values.to(device)
    payloads = torch.empty(3, int8_bytes(length), dtype=torch.uint8)
    with use_backend("reference"):
        for payload, row in zip(payloads, values, strict=True):
            pack_int8_(payload, row)
    return payloads.to(device)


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
