"""`scale_` by factors that fp32 cannot hold."""

import pytest
import torch

from gradkit.kernels import scale_, use_backend

from .cases import BF16, FP32, FP64, assert_same_bits


@pytest.mark.parametrize("dtype", [FP32, BF16, FP64])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_factor_below_fp32s_range_keeps_its_precision(device, dtype, as_tensor):
    values = torch.tensor([3e38, -1e36, 7e33, 0.0], dtype=dtype)
    for factor in (2.0**-126, 1.1e-38, -1.7e-42, 1.3e-60, 0.0):
        ours, reference = values.to(device, copy=True), values.clone()
        scale_(ours, torch.tensor(factor, dtype=FP64, device=device) if as_tensor else factor)
        with use_backend("reference"):
            scale_(reference, factor)
        assert_same_bits(ours, reference)
        expected = values.double() * factor
        torch.testing.assert_close(ours.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=0)
