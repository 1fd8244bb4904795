"""Large outputs take another path on the CPU: past the cache, and in an interleaved order."""

import pytest
import torch

from gradkit import kernels

cpu = pytest.importorskip("gradkit.kernels.cpu.arguments")

GUARD = 64


def each_kernel(first, second, payload):
    yield lambda out: kernels.cast_scale_accumulate_(out, first, 0.3, overwrite=True)
    yield lambda out: kernels.cast_scale_accumulate_(out, out, 0.3, overwrite=True)
    yield lambda out: kernels.add_cast_(out, first, second, 0.3)
    for overwrite in (False, True):
        yield lambda out, o=overwrite: kernels.sum_rows_(out, second[None], 0.3, own=second, overwrite=o)
        yield lambda out, o=overwrite: kernels.sum_int8_(out, payload[None], 0.3, overwrite=o)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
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
