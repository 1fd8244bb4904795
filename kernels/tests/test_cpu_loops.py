"""The CPU loops' own paths: large outputs go past the cache, and a last vector is padded with zeros."""

import math

import pytest
import torch

from gradkit import kernels

from .values import BF16, FP16, FP32, slow_except

cpu = pytest.importorskip("gradkit.kernels.cpu.launch")
vectors = pytest.importorskip("gradkit.kernels.cpu.vectors")

GUARD = 64


def each_kernel(first, second, payload):
    yield lambda out: kernels.cast_scale_accumulate_(out, first, 0.3, overwrite=True)
    yield lambda out: kernels.cast_scale_accumulate_(out, out, 0.3, overwrite=True)
    yield lambda out: kernels.add_cast_(out, first, second, 0.3)
    for overwrite in (False, True):
        yield lambda out, o=overwrite: kernels.sum_rows_(out, second[None], 0.3, own=second, overwrite=o)
        yield lambda out, o=overwrite: kernels.sum_int8_(out, payload[None], 0.3, overwrite=o)


@pytest.mark.parametrize("dtype", slow_except([FP32], [FP32, BF16, FP16]), ids=str)
@pytest.mark.parametrize("offset", [0, 1], ids=["on a cache line", "off it"])
def test_large_outputs_match_the_reference_bit_for_bit(dtype, offset):
    torch.manual_seed(0)
    numel = cpu.STREAMING_BYTES // dtype.itemsize + 777
    first, before = torch.randn(numel), torch.randn(numel + 2 * GUARD).to(dtype)
    payload = torch.empty(kernels.int8_bytes(numel), dtype=torch.uint8)
    kernels.pack_int8_(payload, first)
    for kernel in each_kernel(first, torch.randn(numel).bfloat16(), payload):
        found, expected = before.clone(), before.clone()
        squares = kernel(found[GUARD + offset :][:numel])
        with kernels.use_backend("reference"):
            expected_squares = kernel(expected[GUARD + offset :][:numel])
        assert torch.equal(found, expected)
        torch.testing.assert_close(squares, expected_squares, rtol=1e-12, atol=0)


def results(values, scale):
    payload = torch.empty(kernels.int8_bytes(len(values)), dtype=torch.uint8)
    residual, summed, unpacked = (torch.zeros_like(values) for _ in range(3))
    squares = kernels.sum_rows_(summed, values[None], scale, overwrite=True)
    kernels.pack_int8_(payload, values, scale, residual=residual)
    unpacked_squares = kernels.sum_int8_(unpacked, payload[None], scale, overwrite=True)
    return [summed, squares, payload[:1024], payload[1024:].view(torch.float32), residual, unpacked_squares]


@pytest.mark.parametrize("scale", [0.3, math.inf])
def test_every_length_of_a_last_vector_matches_the_reference(scale):
    for length in range(1, 2 * vectors.LANES + 2):
        values = torch.arange(1.0, length + 1)
        with kernels.use_backend("reference"):
            expected = results(values, scale)
        torch.testing.assert_close(results(values, scale), expected, rtol=1e-12, atol=0, equal_nan=True)
