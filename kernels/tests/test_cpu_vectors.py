"""The CPU loops pad a tensor's last vector with zeros, which must show in no result."""

import math

import pytest
import torch

from gradkit import kernels

vectors = pytest.importorskip("gradkit.kernels.cpu.vectors")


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
